import torch  # First, since a build from conda-forge needs its own C++ library.

# isort: split
import onnxruntime
import pytest

import torch_onnx_legacy

pytest_plugins = ["pytester", "tests.skips"]
pytest.register_assert_rewrite("tests.harness")
torch.set_num_threads(1)
onnxruntime.set_default_logger_severity(4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def register():
    """Registers a foreign symbolic until the test ends."""
    done = []

    def add(name, function, opset=9):
        torch_onnx_legacy.register_custom_op_symbolic(name, function, opset)
        done.append((name, opset))

    yield add
    for name, opset in done:
        torch_onnx_legacy.unregister_custom_op_symbolic(name, opset)
