"""Tensors that the file holds in several parts: complex ones and quantized ones.

An operator with such an argument is looked up under another name: `aten::mul` as `complex::mul` or as
`quantized_tensor::mul`. So a symbolic for plain tensors never meets one.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Shape, Size
from torch_onnx_legacy.builder.values import Origin, Value

COMPLEX, QUANTIZED = "complex", "quantized_tensor"
QUANTIZED_DTYPES = {torch.uint8: torch.quint8, torch.int8: torch.qint8, torch.int32: torch.qint32}
INTEGER_DTYPES = {quantized: plain for plain, quantized in QUANTIZED_DTYPES.items()}


class Compound:
    """Has the shape of its first part."""

    @property
    def parts(self) -> tuple[Value, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def has_rank(self) -> bool:
        return self.parts[0].has_rank

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    @property
    def rank(self) -> int:
        return self.parts[0].rank

    @property
    def numel(self) -> Size:
        return self.parts[0].numel

    @property
    def origin(self) -> Origin:
        return max(part.origin for part in self.parts)


@dataclasses.dataclass(frozen=True)
class Complex(Compound):
    """Both parts have the same dtype and shape."""

    real: Value
    imag: Value

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.real, self.imag

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()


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
