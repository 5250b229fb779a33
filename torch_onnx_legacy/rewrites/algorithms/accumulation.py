"""What reductions and cumulative operators share: the accumulator's dtype, the reduced axes, and a prefix scan."""

import math
from collections.abc import Callable, Sequence

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.tensors.dtypes import compute_dtype

_LONGEST_AXIS = 2**32


def accumulate(g: Builder, x: Value, dtype: torch.dtype | None, compute: Callable[[Value], Value]) -> Value:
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


def scan(g: Builder, x: Value, dim: int, combine: Callable[[Value, Value], Value]) -> Value:
    """The running result of an associative `combine`. Each step doubles the span that an element covers."""
    axis, shape = axis_of(x.rank, dim), x.shape
    for step in range(bits_for(shape[axis] - 1) if shape else 0):
        span = 2**step
        earlier, later = g.slice(x, axis, None, -span), g.slice(x, axis, span, None)
        x = g.assume_shape(g.concat([g.slice(x, axis, None, span), combine(earlier, later)], axis), shape)
    return x


def total(g: Builder, x: Value, axes: Sequence[int] | None = None) -> Value:
    return accumulate(g, x, None, lambda x: g.reduce("ReduceSum", x, axes))


def running_sum(g: Builder, x: Value, axis: int) -> Value:
    """The axis is int32, since the first kernel of CumSum takes no other."""
    return g.op("CumSum", x, g.constant(axis_of(x.rank, axis), torch.int32)) if x.rank else x


def product(g: Builder, x: Value, axes: list[int] | None, keepdim: bool = False) -> Value:
    """Along one axis, or along all."""
    if x.is_floating or not x.rank:
        return g.reduce("ReduceProd", x, axes, keepdim)
    # ONNX Runtime's ReduceProd goes through float64.
    line, axis = (x, axis_of(x.rank, axes[0])) if axes else (g.flatten(x), 0)
    line = g.concat([line, g.full([1 if i == axis else n for i, n in enumerate(line.shape)], 1, x.dtype)], axis)
    result = g.gather(scan(g, line, axis, lambda a, b: a * b), axis, -1)
    return g.unsqueeze(result, reduced_axes(x, axes)) if keepdim else result


def nan_flags(g: Builder, x: Value) -> Value:
    return g.cast(g.op("IsNaN", x), torch.float32)


def has_nan(g: Builder, x: Value, axes: list[int] | None, keepdim: bool) -> Value:
    """NaN wins every PyTorch comparison of this kind. ONNX Runtime keeps or drops it by its position."""
    return g.reduce("ReduceMax", nan_flags(g, x), axes, keepdim) > 0


def extreme(g: Builder, x: Value, axes: list[int] | None = None, keepdim: bool = False, *, op_type: str) -> Value:
    found = g.reduce(op_type, x, axes or None, keepdim)
    if not g.may_be_nan(x) or not x.rank:
        return found
    return g.op("Where", has_nan(g, x, axes or None, keepdim), math.nan, found)
