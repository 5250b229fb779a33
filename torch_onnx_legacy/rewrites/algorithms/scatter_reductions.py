"""Scattering in which the elements that meet in one place are combined.

ScatterElements adds and multiplies from opset 16, and takes extremes from 18. Before that, the elements are sorted by
their places, and each run of equal places is reduced on its own: no sum is ever subtracted from another, so a huge
or infinite element affects only its own place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.accumulation import accumulate, extreme, product, total
from torch_onnx_legacy.rewrites.algorithms.coordinates import flat_positions, lined_up, true_positions
from torch_onnx_legacy.rewrites.algorithms.stable_sort import run_bounds, sort_indices, starts_run
from torch_onnx_legacy.tensors.dtypes import compute_dtype, limits


class _Reduction(NamedTuple):
    attribute: str
    since: int
    op_type: str
    neutral: Callable[[torch.dtype], float]


_REDUCTIONS = {
    "sum": _Reduction("add", 16, "Add", lambda dtype: 0),
    "prod": _Reduction("mul", 16, "Mul", lambda dtype: 1),
    "amax": _Reduction("max", 18, "Max", lambda dtype: limits(dtype)[0]),
    "amin": _Reduction("min", 18, "Min", lambda dtype: limits(dtype)[1]),
}
# Round by round, the elements that lie this far apart in a run are combined. Only runs longer than that take part,
# so a round can afford windows of four times that many elements, and still read only a few times the input.
_STRIDES = (1, 4, 64, 16384)


def scatter_along(
    g: Builder, x: Value, axis: int, index: Value, source: Value, how: str | None = None, include_self: bool = True
) -> Value:
    """`torch.scatter_reduce`, or with no `how` a plain scatter.

    `index` is not negative. It has the shape of `source`, or is a vector that places whole slices along `axis`.
    """
    if source.numel == 0:
        return x
    index = g.cast(index, torch.int64)
    if how is None:
        return _scatter(g, x, axis, index, source)
    dtype = x.dtype
    x, source = (g.cast(value, torch.int64 if dtype == torch.bool else compute_dtype(dtype)) for value in (x, source))
    if how == "mean":
        return g.cast(_mean(g, x, axis, index, source, include_self), dtype)
    if not include_self:
        x = _scatter(g, x, axis, index, g.full(source.shape, _REDUCTIONS[how].neutral(x.dtype), x.dtype))
    combine = _natively if g.opset >= _REDUCTIONS[how].since else _by_sorting
    return g.cast(combine(g, x, axis, index, source, how), dtype)


def tally(g: Builder, index: Value, size: Size) -> Value:
    """How often each number below `size` occurs in a vector."""
    zeros = g.full([size], 0, torch.int64)
    if index.numel == 0 or g.opset >= _REDUCTIONS["sum"].since:
        return scatter_along(g, zeros, 0, index, g.full(index.shape, 1, torch.int64), "sum")
    places = sort_indices(g, index)[0]
    starts, ends = run_bounds(g, starts_run(g, places))
    return _scatter(g, zeros, 0, g.op("Gather", places, starts), ends - starts)


def _scatter(g: Builder, x: Value, axis: int, index: Value, source: Value, reduction: str | None = None) -> Value:
    if index.rank < source.rank:
        index = g.expand(lined_up(g, index, source.rank, axis), source.shape)
    if reduction is None and x.const is not None and index.const is not None and source.const is not None:
        return g.constant(x.const.scatter(axis, index.const, source.const))
    return g.op("ScatterElements", x, index, source, axis_i=axis, reduction_s=reduction)


def _mean(g: Builder, x: Value, axis: int, index: Value, source: Value, include_self: bool) -> Value:
    if index.rank == 1:
        counts = lined_up(g, tally(g, index, x.shape[axis]), x.rank, axis)
    else:
        counts = g.reshape(tally(g, g.flatten(flat_positions(g, x.shape, axis, index)), x.numel), x.shape)
    counts = g.cast(counts + 1 if include_self else g.op("Max", counts, 1), x.dtype)
    sums = scatter_along(g, x, axis, index, source, "sum", include_self)
    return sums / counts if x.is_floating else g.floor_divide(sums, counts)


def _natively(g: Builder, x: Value, axis: int, index: Value, source: Value, how: str) -> Value:
    result = _scatter(g, x, axis, index, source, _REDUCTIONS[how].attribute)
    if how in ("sum", "prod") or not (g.may_be_nan(x) or g.may_be_nan(source)):
        return result
    old, new = (g.cast(g.op("IsNaN", value), x.dtype) for value in (x, source))  # ONNX Runtime drops NaN.
    return g.op("Where", _scatter(g, old, axis, index, new, "add") > 0, math.nan, result)


def _by_sorting(g: Builder, x: Value, axis: int, index: Value, source: Value, how: str) -> Value:
    if index.rank > 1:
        positions = flat_positions(g, x.shape, axis, index)
        return g.reshape(_by_sorting(g, g.flatten(x), 0, g.flatten(positions), g.flatten(source), how), x.shape)
    x, source = g.move_axis(x, axis, 0), g.move_axis(source, axis, 0)
    places, order = sort_indices(g, index)
    starts, ends = run_bounds(g, starts_run(g, places))
    targets = g.op("Gather", places, starts)
    blank = g.full([x.shape[0] if places.const is None else int(places.const[-1]) + 1], 0, torch.int64)
    own_start, own_end = (g.op("Gather", _scatter(g, blank, 0, targets, bound), places) for bound in (starts, ends))
    totals = g.op("Gather", _reduce_runs(g, g.op("Gather", source, order), own_start, own_end, how), starts)
    merged = g.op(_REDUCTIONS[how].op_type, g.op("Gather", x, targets), totals)
    return g.move_axis(_scatter(g, x, 0, targets, g.assume_shape(merged, totals.shape)), 0, axis)


def _reduce_runs(g: Builder, rows: Value, own_start: Value, own_end: Value, how: str) -> Value:
    """`rows`, in which the first of each run has become the result for the whole run."""
    count = rows.shape[0]
    neutral = g.full([1, *rows.shape[1:]], _REDUCTIONS[how].neutral(rows.dtype), rows.dtype)
    rows, positions = g.concat([rows, neutral], 0), g.arange(count)
    depth, remaining = positions - own_start, own_end - positions
    for stride, reach in zip(_STRIDES, (*_STRIDES[1:], None)):
        if dims.at_least(stride, count):
            break
        width = dims.ceil_divide(count, stride)
        if reach is None or dims.at_least(reach, count):
            is_head = depth < 1
        else:
            is_head, width = g.op("Mod", depth, reach) < 1, reach // stride
        heads = true_positions(g, is_head & (remaining > stride))
        if heads.numel == 0:
            break
        offsets = g.scale(g.arange(width), stride)
        is_inside = offsets < g.unsqueeze(g.op("Gather", remaining, heads), [1])
        windows = g.op("Gather", rows, g.op("Where", is_inside, g.unsqueeze(heads, [1]) + offsets, count))
        rows = _scatter(g, rows, 0, heads, g.cast(_reduced(g, windows, how), rows.dtype))
    return rows


def _reduced(g: Builder, windows: Value, how: str) -> Value:
    if how == "prod":
        return accumulate(g, windows, None, lambda x: product(g, x, [1]))
    if how == "sum":
        return total(g, windows, [1])
    return extreme(g, windows, [1], op_type=f"Reduce{_REDUCTIONS[how].op_type}")
