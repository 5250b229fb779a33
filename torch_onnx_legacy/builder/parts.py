"""Tensors that the file holds in several parts, and the algebra of complex ones."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from torch_onnx_legacy.builder.dims import Shape, Size, product
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.tensors.dtypes import complex_dtype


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
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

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
        return complex_dtype(self.real.dtype)


Operand: TypeAlias = Value | Complex
"""A real operand stays real as long as it can, which saves the arithmetic on its zeros."""


def as_complex(g: NodeBuilder, x: Operand) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, g.full(x.shape, 0, x.dtype))


def each(function: Callable[[Value], Value], x: Any) -> Any:
    return Complex(function(x.real), function(x.imag)) if isinstance(x, Complex) else function(x)


def conjugate(x: Any) -> Any:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def times(a: Operand, b: Operand, product: Callable[[Value, Value], Value] = Value.__mul__) -> Any:
    """Any bilinear `product` of real tensors, extended to complex ones."""
    if not isinstance(a, Complex):
        return each(lambda part: product(a, part), b)
    if not isinstance(b, Complex):
        return each(lambda part: product(part, b), a)
    return Complex(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))
