"""Sorting, and the statistics that are read from a sorted tensor."""

import functools
import math
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.rewrites.algorithms.accumulation import scan
from torch_onnx_legacy.rewrites.algorithms.coordinates import along, gather_elements, with_axis
from torch_onnx_legacy.rewrites.algorithms.stable_sort import first_in_order, starts_run
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic

Pair = tuple[Value, Value]


@symbolic("aten::sort")
def sort(g: GraphContext, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    """Always stable. Opset 9 needs a static size along `dim`."""
    if not x.rank:
        return x, g.constant(0)
    axis = axis_of(x.rank, dim)
    return first_in_order(g, x, axis, x.shape[axis], descending)


@symbolic("aten::argsort")
def argsort(g: GraphContext, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Value:
    """Always stable. Opset 9 needs a static size along `dim`."""
    return sort(g, x, dim, descending)[1]


symbolic("aten::msort")(lambda g, x: sort(g, x, 0)[0])


@symbolic("aten::topk")
@parse_args("v", "none", "i", "b")
def topk(g: GraphContext, x: Value, k: Size, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Pair:
    """Opset 9 needs a constant `k`."""
    dims.assume_at_least(k, 0)
    return first_in_order(g, x, axis_of(x.rank, dim), k, largest) if x.rank else sort(g, x)


def _pick(g: GraphContext, ordered: Pair, axis: int, place: Value, keepdim: bool) -> Pair:
    """The value and the index at `place`, which has the size 1 along `axis`."""
    values, indices = (g.squeeze(gather_elements(g, x, axis, place), [] if keepdim else [axis]) for x in ordered)
    return values, indices


@symbolic("aten::kthvalue")
@parse_args("v", "none", "i", "b")
def kthvalue(g: GraphContext, x: Value, k: Size, dim: int = -1, keepdim: bool = False) -> Pair:
    if not x.rank:
        return sort(g, x)
    dims.assume_at_least(k, 1)
    values, indices = (
        g.gather(part, dim, g.tensor([k - 1]) if keepdim else k - 1) for part in topk(g, x, k, dim, False)
    )
    return values, indices


def _count_numbers(g: GraphContext, x: Value, axis: int) -> Value:
    """How many elements along `axis` are not NaN. They sort before the others."""
    return g.call("aten::sum", ~g.op("IsNaN", x), [axis], True)


@parse_args("v", "i", "b")
def _median(g: GraphContext, x: Value, dim: int, keepdim: bool = False, *, skips_nan: bool) -> Pair:
    if not x.rank:
        return sort(g, x)
    axis = axis_of(x.rank, dim)
    middle = (x.shape[axis] - 1) // 2
    if not (x.is_floating if skips_nan else g.may_be_nan(x)):
        return kthvalue(g, x, middle + 1, axis, keepdim)
    count = _count_numbers(g, x, axis)
    if skips_nan:
        place = g.op("Where", count > 0, (count - 1) / 2, middle)
    else:
        place = g.op("Where", count < x.shape[axis], count, middle)
    return _pick(g, sort(g, x, axis), axis, place, keepdim)


def _median_of_all(g: GraphContext, x: Value, *, skips_nan: bool) -> Value:
    line = g.flatten(x)
    # The median of nothing is NaN, which as an integer is the least one.
    nothing = math.nan if x.is_floating else torch.iinfo(x.dtype).min * (x.dtype.itemsize >= 4)
    line = g.concat([line, g.full([dims.maximum(1 - line.numel, 0)], nothing, x.dtype)], 0)
    return _median(g, line, 0, skips_nan=skips_nan)[0]


@parse_args("v", "none", "i", "b")
def _quantile(
    g: GraphContext,
    x: Value,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str,
    skips_nan: bool,
) -> Value:
    q, lines = g.tensor(q, x.dtype), g.flatten(x) if dim is None else g.move_axis(with_axis(g, x), dim, -1)
    last = lines.rank - 1
    is_clean = not skips_nan and not g.may_be_nan(x)
    count = g.full([*lines.shape[:-1], 1], lines.shape[-1], torch.int64) if is_clean else _count_numbers(g, lines, last)
    ranks = with_axis(g, q) * g.op("Relu", g.cast(count - 1, x.dtype))
    if not skips_nan and not is_clean:
        ranks = g.op("Where", count < lines.shape[last], lines.shape[last] - 1, ranks)
    ordered = sort(g, lines)[0]

    def read(rounding: str) -> Value:
        return gather_elements(g, ordered, last, g.cast(g.op(rounding, ranks), torch.int64))

    if interpolation in ("linear", "midpoint"):
        below, above = read("Floor"), read("Ceil")
        weight = ranks - g.op("Floor", ranks) if interpolation == "linear" else g.constant(0.5, x.dtype)
        result = g.op("Where", weight < 0.5, below + weight * (above - below), above - (above - below) * (1 - weight))
    else:
        result = read({"lower": "Floor", "higher": "Ceil", "nearest": "Round"}[interpolation])
    result = g.move_axis(result, -1, 0)
    if keepdim and x.rank:
        result = g.unsqueeze(result, range(1, x.rank + 1) if dim is None else [axis_of(x.rank, dim) + 1])
    return result if q.rank else g.squeeze(result, [0])


for _prefix in ("", "nan"):
    symbolic(f"aten::{_prefix}median.dim")(functools.partial(_median, skips_nan=bool(_prefix)))
    symbolic(f"aten::{_prefix}median.default")(functools.partial(_median_of_all, skips_nan=bool(_prefix)))
    symbolic(f"aten::{_prefix}quantile")(functools.partial(_quantile, skips_nan=bool(_prefix)))


@symbolic("aten::mode")
@parse_args("v", "i", "b")
def mode(g: GraphContext, x: Value, dim: int = -1, keepdim: bool = False) -> Pair:
    if not x.rank:
        return sort(g, x)
    axis, ordered = axis_of(x.rank, dim), sort(g, x, dim)
    positions = along(g, x.shape, axis)
    starts = g.op("Where", starts_run(g, ordered[0], axis), positions, 0)
    lengths = positions - scan(g, starts, axis, functools.partial(g.op, "Max"))
    return _pick(g, ordered, axis, g.op("ArgMax", lengths, axis_i=axis), keepdim)
