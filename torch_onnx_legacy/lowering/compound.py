"""Tensors that the file holds in several parts: complex, quantized and sparse ones, and narrow floats.

An operator with such an argument is looked up under another name: `aten::mul` as `complex::mul` or as
`quantized_tensor::mul`. So a symbolic for plain tensors never meets one.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Shape
from torch_onnx_legacy.builder.parts import Complex, Compound
from torch_onnx_legacy.builder.values import Value

COMPLEX, QUANTIZED, SPARSE = "complex", "quantized_tensor", "sparse"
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


@dataclasses.dataclass(frozen=True)
class Sparse(Compound):
    """`indices` has a row for each axis, and a column for each of `values`."""

    values: Value
    indices: Value
    sizes: Shape
    is_coalesced: bool

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.values, self.indices

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def shape(self) -> Shape:
        return self.sizes


@dataclasses.dataclass(frozen=True)
class NarrowFloat(Compound):
    """Numbers of a format that the opset cannot compute in, held in float32: see `narrow_floats.py`."""

    wide: Value
    format: torch.dtype

    @property
    def parts(self) -> tuple[Value, ...]:
        return (self.wide,)

    @property
    def dtype(self) -> torch.dtype:
        return self.format


def kind_of(args: Iterable[Any]) -> str | None:
    """`COMPLEX`, `QUANTIZED` or `SPARSE`, if one of the arguments is."""
    for arg in args:
        if type(arg) is Value or type(arg) is int:
            continue
        if isinstance(arg, (Complex, complex)) or (isinstance(arg, torch.dtype) and arg.is_complex):
            return COMPLEX
        if isinstance(arg, Quantized):
            return QUANTIZED
        if isinstance(arg, Sparse):
            return SPARSE
        if isinstance(arg, list) and (kind := kind_of(arg)):
            return kind
    return None
