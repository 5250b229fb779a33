PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test,lint
CLIENTS ?= .clients
RELEASES ?= .releases
OLD_RELEASES := 2.1 2.4 2.8
TORCH_RELEASES ?= $(OLD_RELEASES) newest
BIN := $(VENV)/bin

.PHONY: demo test test-releases lint runtimes toolchains clients clean

demo: $(VENV)/.ready
	$(BIN)/python -m tools.demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n auto -rfEs $(TESTS) $(PYTEST_FLAGS)

# The tests on each release of PyTorch, each in an environment of its own. An old one gets those that it can run.
test-releases: $(TORCH_RELEASES:%=test-torch-%)

test-torch-%:
	$(PYTHON) tools/install/old_pytorch.py $* $(RELEASES)/$*
	TORCH_VERSION=$* $(MAKE) test VENV=$(RELEASES)/$* EXTRAS=test $(if $(filter $*,$(OLD_RELEASES)),TESTS=tests/releases)
	$(RELEASES)/$*/bin/python -c "import torch; print('Passed on torch', torch.__version__)"

# Old ONNX Runtime releases and the small tool chains, for the tests: in .runtimes, or $TORCH_ONNX_LEGACY_RUNTIMES.
runtimes:
	$(PYTHON) tools/install/runtimes.py

# Those and the large tool chains, and the tests of targets on all of them.
toolchains: $(VENV)/.ready
	$(BIN)/python tools/install/runtimes.py all
	$(BIN)/python -m pytest -n auto -rfEs -m "" tests/rewrites/fitting tests/rewrites/test_old_runtimes.py $(PYTEST_FLAGS)

# Ultralytics', Brevitas' and Optimum's own export code under patch_torch(), in an environment of its own.
clients: $(CLIENTS)/.ready
	$(CLIENTS)/bin/python -m tools.sweeps.clients

$(CLIENTS)/.ready: tools/sweeps/clients.txt
	test -x $(CLIENTS)/bin/python || $(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip install --quiet --requirement tools/sweeps/clients.txt
	touch $@

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy torch_onnx_legacy symbolics
	$(BIN)/lint-imports

$(VENV)/.ready: pyproject.toml setup.py tools/install/pytorch.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/install/pytorch.py
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

clean:
	rm -rf $(VENV) .venv-ci $(CLIENTS) $(RELEASES) .runtimes build dist *.egg-info
