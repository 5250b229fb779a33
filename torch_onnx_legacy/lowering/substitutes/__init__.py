"""Operators written in other operators, for a file that must not have them or a runtime that lacks their kernel."""

from torch_onnx_legacy.lowering.substitutes import activations, arithmetic, layers, layout, quantized, selection  # noqa: F401
from torch_onnx_legacy.lowering.substitutes.table import substitute

__all__ = ["substitute"]
