PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint runtimes clean

demo: $(VENV)/.ready
	$(BIN)/python -m tools.demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n auto -rfEs

# Old ONNX Runtime and OpenCV releases, for the tests of targets: in .runtimes, or $TORCH_ONNX_LEGACY_RUNTIMES.
runtimes:
	$(PYTHON) tools/install_runtimes.py

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy torch_onnx_legacy symbolics

$(VENV)/.ready: pyproject.toml setup.py tools/install_torch.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/install_torch.py
	$(BIN)/python -m pip install --quiet --editable ".[test,lint]"
	touch $@

clean:
	rm -rf $(VENV) .runtimes build dist *.egg-info
