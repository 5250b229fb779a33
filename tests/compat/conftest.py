import pytest

import torch_onnx_legacy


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
