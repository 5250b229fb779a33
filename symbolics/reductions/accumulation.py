"""What reductions and cumulative operators share: the accumulator's dtype, the reduced axes, and a prefix scan."""

from collections.abc import Callable, Sequence

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.symbolic_helper import GraphContext, Value
from torch_onnx_legacy.tensors.dtypes import compute_dtype

_LONGEST_AXIS = 2**32


def accumulate(g: GraphContext, x: Value, dtype: torch.dtype | None, compute: Callable[[Value], Value]) -> Value:
    """`compute(x)` in PyTorch's types: integers and bools add up in int64, and half precision in float32."""
    dtype = dtype or (x.dtype if x.is_floating else torch.int64)
    return g.cast(
        compute(g.cast(g.cast(x, dtype), torch.int64 if dtype == torch.bool else compute_dtype(dtype))), dtype
    )


def reduced_axes(x: Value, axes: Sequence[int] | None) -> list[int]:
    """To most of PyTorch's reductions, an empty list means all axes too."""
    return sorted({axis_of(x.rank, axis) for axis in axes or range(x.rank)}) if x.rank else []


def reduced_count(x: Value, axes: Sequence[int] | None) -> Size:
    return dims.product(x.shape[axis] for axis in reduced_axes(x, axes))


def bits_for(size: Size) -> int:
    """How many binary digits `size` can have, and so how many steps a method needs that halves or doubles."""
    return int(max(min(dims.bounds(size)[1], _LONGEST_AXIS - 1), 0)).bit_length()


def scan(g: GraphContext, x: Value, dim: int, combine: Callable[[Value, Value], Value]) -> Value:
    """The running result of an associative `combine`. Each step doubles the span that an element covers."""
    axis, shape = axis_of(x.rank, dim), x.shape
    for step in range(bits_for(shape[axis] - 1) if shape else 0):
        span = 2**step
        earlier, later = g.slice(x, axis, None, -span), g.slice(x, axis, span, None)
        x = g.assume_shape(g.concat([g.slice(x, axis, None, span), combine(earlier, later)], axis), shape)
    return x
