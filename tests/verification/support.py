"""Operators whose symbolics are wrong on purpose."""

import torch_onnx_legacy
from tests.custom_operators import define


def faulty(symbolic, kernel=lambda x: x * 2):
    """An operator that computes `kernel` and exports as `symbolic`, and its name."""
    operator, name = define("(Tensor x) -> Tensor", kernel)
    torch_onnx_legacy.symbolic(name)(symbolic)
    return operator, name
