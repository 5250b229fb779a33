"""Tensors that the file holds in several parts: complex ones and quantized ones.

An operator with such an argument is looked up under another name: `aten::mul` as `complex::mul` or as
`quantized_tensor::mul`. So a symbolic for plain tensors never meets one.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from torch_onnx_legacy.builder.parts import Complex, Compound
from torch_onnx_legacy.builder.values import Value

COMPLEX, QUANTIZED = "complex", "quantized_tensor"
QUANTIZED_DTYPES = {torch.uint8: torch.quint8, torch.int8: torch.qint8, torch.int32: torch.qint32}
INTEGER_DTYPES = {quantized: plain for plain, quantized in QUANTIZED_DTYPES.items()}


@dataclasses.dataclass(frozen=True)
class Quantized(Compound):
    """Stands for `(integers - zero_point) * scale`. Those two are scalars, or vectors along `axis`."""

    integers: Value
    scale: Value
    zero_point: Value
    axis: int | None = None

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.integers, self.scale, self.zero_point

    @property
    def dtype(self) -> torch.dtype:
        return QUANTIZED_DTYPES[self.integers.dtype]


def kind_of(args: Iterable[Any]) -> str | None:
    """`COMPLEX` or `QUANTIZED`, if one of the arguments is."""
    for arg in args:
        if type(arg) is Value or type(arg) is int:
            continue
        if isinstance(arg, (Complex, complex)) or (isinstance(arg, torch.dtype) and arg.is_complex):
            return COMPLEX
        if isinstance(arg, Quantized):
            return QUANTIZED
        if isinstance(arg, list) and (kind := kind_of(arg)):
            return kind
    return None
