"""Sums, products and extremes along axes."""

import functools
import math
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import axis_of
from torch_onnx_legacy.rewrites.algorithms.accumulation import (
    accumulate,
    extreme,
    has_nan,
    nan_flags,
    product,
    reduced_axes,
    reduced_count,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, parse_args, symbolic

Axes = list[int] | None


@symbolic("aten::sum")
@parse_args("v", "is", "b")
def sum_(
    g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return accumulate(g, x, dtype, lambda x: g.reduce("ReduceSum", x, axes or None, keepdim))


@symbolic("aten::sum_to_size")
def sum_to_size(g: GraphContext, x: Value, shape: list[dims.Size]) -> Value:
    extra = x.rank - len(shape)
    axes = [*range(extra)] + [
        axis
        for axis, size in enumerate(shape, extra)
        if size != x.shape[axis] and g.decide(size, 1, "sums along an axis if the size asked for is 1")
    ]
    return g.squeeze(sum_(g, x, axes, True), range(extra)) if axes or not shape else x


@symbolic("aten::mean")
@parse_args("v", "is", "b")
def mean(
    g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    count = reduced_count(x, axes)
    if dims.at_least(count, 1) or (g.options.assume_finite and count != 0):
        return accumulate(g, x, dtype, lambda x: g.reduce("ReduceMean", x, axes or None, keepdim))
    # The mean of nothing is NaN, where ReduceMean gives 0.
    return accumulate(g, x, dtype, lambda x: sum_(g, x, axes, keepdim) / count)


@symbolic("aten::nansum")
def nansum(
    g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return sum_(g, g.op("Where", g.op("IsNaN", x), 0, x) if x.is_floating else x, axes, keepdim, dtype=dtype)


@symbolic("aten::nanmean")
def nanmean(
    g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    count = sum_(g, ~g.op("IsNaN", x), axes, keepdim)
    return accumulate(g, x, dtype, lambda x: nansum(g, x, axes, keepdim) / g.cast(count, x.dtype))


@symbolic("aten::count_nonzero")
def count_nonzero(g: GraphContext, x: Value, axes: Axes = None) -> Value:
    return sum_(g, g.cast(x, torch.bool), axes)


@symbolic("aten::prod")
@parse_args("v", "is", "b")
def prod(
    g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    """On integers it is exact, and takes about 160 nodes along a dynamic axis."""

    return accumulate(g, x, dtype, lambda x: product(g, x, axes, keepdim))


@symbolic("aten::logsumexp", promote=floating(0))
@parse_args("v", "is", "b")
def logsumexp(g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    def shifted(x: Value) -> Value:
        if not g.may_be_infinite(x) and dims.at_least(reduced_count(x, axes), 1):
            return g.reduce("ReduceLogSumExp", x, axes or None, keepdim)  # ONNX Runtime's underflows beside -inf.
        largest = g.reduce("ReduceMax", x, axes or None, True)
        shift = g.op("Where", g.op("Abs", largest) < math.inf, largest, 0)
        result = g.op("Log", sum_(g, g.op("Exp", x - shift), axes, True)) + shift
        return result if keepdim else g.squeeze(result, reduced_axes(x, axes))

    return accumulate(g, x, None, shifted)


_extreme = parse_args("v", "is", "b")(extreme)
amax = symbolic("aten::amax", "aten::max.default")(functools.partial(_extreme, op_type="ReduceMax"))
amin = symbolic("aten::amin", "aten::min.default")(functools.partial(_extreme, op_type="ReduceMin"))


@symbolic("aten::aminmax", "aten::_aminmax")
def aminmax(g: GraphContext, x: Value, dim: Any = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(g, x, dim, keepdim), amax(g, x, dim, keepdim)


@parse_args("v", "i", "b")
def _position(g: GraphContext, x: Value, dim: int | None = None, keepdim: bool = False, *, op_type: str) -> Value:
    if dim is None or not x.rank:
        return g.unsqueeze(_position(g, g.flatten(x), 0, op_type=op_type), range(x.rank * keepdim))
    along = {"axis_i": axis_of(x.rank, dim), "keepdims_i": keepdim}
    found = g.op(op_type, x, **along)
    if not g.may_be_nan(x):
        return found
    return g.op("Where", has_nan(g, x, [dim], keepdim), g.op("ArgMax", nan_flags(g, x), **along), found)


def _extreme_and_position(
    which: str, g: GraphContext, x: Value, dim: int, keepdim: bool = False
) -> tuple[Value, Value]:
    return g.call(f"aten::a{which}", x, [dim], keepdim), g.call(f"aten::arg{which}", x, dim, keepdim)


for _which in ("max", "min"):
    symbolic(f"aten::arg{_which}")(functools.partial(_position, op_type=f"Arg{_which.capitalize()}"))
    symbolic(f"aten::{_which}.dim")(functools.partial(_extreme_and_position, _which))


@symbolic("aten::any")
@parse_args("v", "is", "b")
def any_(g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    found = g.reduce("ReduceSum", g.cast(g.cast(x, torch.bool), torch.int64), axes, keepdim) > 0
    return g.cast(found, torch.uint8 if x.dtype == torch.uint8 else None)


@symbolic("aten::all")
def all_(g: GraphContext, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return g.cast(~any_(g, ~g.cast(x, torch.bool), axes, keepdim), torch.uint8 if x.dtype == torch.uint8 else None)
