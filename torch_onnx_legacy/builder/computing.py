"""The builder's methods for ranges, reductions, bounds and arithmetic, in the form that the opset takes."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.arranging import full, swap_axes, unsqueeze
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.reshaping import reshape
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.tensors.dtypes import limits


def arange(g: NodeBuilder, count: Size) -> Value:
    """The int64 vector from 0 to `count` - 1."""
    if isinstance(count, int):
        return g.constant(torch.arange(max(count, 0)))
    if g.has("Range") or (g.has("CumSum") and g.has("ConstantOfShape")):
        result = g.op("Range", 0, count, 1)
    else:
        result = reshape(g, g.op("NonZero", full(g, [dims.maximum(count, 0)], True, torch.bool)), [-1])
    return g.assume_shape(result, [count if count in g.store.holders else dims.maximum(count, 0)])


def reduce(g: NodeBuilder, op_type: str, x: Value, axes: Sequence[int] | None = None, keepdim: bool = False) -> Value:
    """A `Reduce*` node. None stands for all axes, and an empty list for none."""
    chosen = sorted({axis_of(x.rank, axis) for axis in (range(x.rank) if axes is None else axes)}) if x.rank else []
    if not chosen:
        return (
            reduce(g, op_type, unsqueeze(g, x, [0]), [0])
            if op_type.startswith("ReduceL") or op_type == "ReduceSumSquare"
            else x
        )
    return g.versioned(op_type, x, {"axes_i": chosen}, keepdims_i=keepdim)


def clip(g: NodeBuilder, x: Value, low: Any = None, high: Any = None) -> Value:
    """The bounds are numbers or 0-d tensors."""
    bounds = [None if bound is None else g.tensor(bound, x.dtype) for bound in (low, high)]
    if x.is_floating and all(bound is None or bound.const is not None for bound in bounds):
        if None in bounds and g.may_be_infinite(x):  # Without a bound, Clip stops at the largest finite number.
            bounds = [g.constant(end, x.dtype) if b is None else b for b, end in zip(bounds, limits(x.dtype))]
        return g.versioned("Clip", x, dict(zip(("min_f", "max_f"), bounds)))
    x = x if bounds[0] is None else g.op("Max", x, bounds[0])
    return x if bounds[1] is None else g.op("Min", x, bounds[1])


def top_k(g: NodeBuilder, x: Value, k: Size, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """Sorted values and their indices. Of equal values, the one with the lower index comes first.

    Below opset 11, `x` must be floating, and NaN comes first in either direction.
    """
    axis = axis_of(x.rank, axis)
    if g.opset >= 11:
        return g.op("TopK", x, [k], axis_i=axis, largest_i=largest, outputs=2)
    if not largest:
        values, indices = top_k(g, -x, k, axis)
        return -values, indices
    return g.versioned("TopK", x, {"k_i": [k] if g.opset >= 10 else k}, axis_i=axis, outputs=2)


def softmax(g: NodeBuilder, op_type: str, x: Value, axis: int) -> Value:
    """`Softmax` or `LogSoftmax` along one axis. Until opset 13 they flatten from their axis onward."""
    if g.opset >= 13:
        return g.op(op_type, x, axis_i=axis_of(x.rank, axis))
    return swap_axes(g, g.op(op_type, swap_axes(g, x, axis, -1), axis_i=x.rank - 1), axis, -1)


def floor_divide(g: NodeBuilder, a: Value, b: Any) -> Value:
    """Python's `//` on integer tensors. ONNX's `Div` truncates."""
    b = g.tensor(b, a.dtype)
    quotient = a / b
    if not a.dtype.is_signed:
        return quotient
    rest = a - quotient * b
    inexact = (
        rest < 0
        if b.const is not None and bool((b.const > 0).all())
        else ((rest < 0) ^ (b < 0)) & g.tensor(rest, torch.bool)
    )
    return quotient - g.cast(inexact, a.dtype)


def scale(g: NodeBuilder, x: Value, factor: Any) -> Value:
    """`x * factor`, without a node for a factor of 1."""
    return x if isinstance(factor, (int, float)) and factor == 1 else x * g.tensor(factor, x.dtype)
