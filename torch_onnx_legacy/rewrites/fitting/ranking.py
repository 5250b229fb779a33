"""Fits `ArgMax`, `TopK` and what they index, by maxima and comparisons in float32."""

import math
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.fitting.judging import is_stored, result_shapes
from torch_onnx_legacy.rewrites.fitting.logic import is_positive
from torch_onnx_legacy.rewrites.fitting.ranges import sign_of
from torch_onnx_legacy.rewrites.fitting.views import as_numbers, counts_to, fitting, from_numbers, sizes, view

_MOST_PAIRS = 1 << 24
_MOST_ROUNDS = 32


def _can_rank(g: Builder, x: Value, axis: int) -> bool:
    return x.dtype == torch.float32 and not g.may_be_infinite(x) and sizes(x)[axis] <= counts_to(g)


def _finds_peaks(g: Builder, x: Value, axis: int) -> bool:
    """It is no way to stay on an NPU: RKNN may round a maximum and not its element, which then differ."""
    return _can_rank(g, x, axis) and not g.fitting.shuns_cpu


def _places(g: Builder, x: Value, axis: int) -> Value:
    return g.constant(torch.arange(sizes(x)[axis]).reshape([-1] + [1] * (x.rank - 1 - axis % x.rank)), torch.float32)


def _first(g: Builder, flags: Value, axis: int) -> Value:
    """The place of the first 1."""
    size = sizes(flags)[axis]
    return size - g.reduce("ReduceMax", flags * (size - _places(g, flags, axis)), [axis], True)


@fitting("ArgMax")
def _arg_max(g: Builder, x: Value, axis: int = 0, select_last_index: int = 0, *, node: NodeSpec, **_: int) -> Any:
    if select_last_index or not _finds_peaks(g, x, axis):
        return None
    first = _first(g, 1 - is_positive(g, g.reduce("ReduceMax", x, [axis], True) - x), axis)
    return from_numbers(g, view(g, first, result_shapes(g, node)[0]), torch.int64, sizes(x)[axis])


@fitting("TopK")
def _top_k(g: Builder, x: Value, k: Any, axis: int = -1, largest: int = 1, **_: int) -> list[Value] | None:
    """One maximum after the other. Those that are taken sink to the least element, and no longer count as peaks."""
    count = g.require_constant(k)
    if (
        not _finds_peaks(g, x, axis)
        or not 0 < (count := count[0] if isinstance(count, list) else count) <= _MOST_ROUNDS
    ):
        return None
    rest, free, peaks, places = x if largest else -x, None, [], []
    least = g.reduce("ReduceMin", rest, [axis], True)
    for _round in range(count):
        peaks.append(g.reduce("ReduceMax", rest, [axis], True))
        is_peak = 1 - is_positive(g, peaks[-1] - rest)
        places.append(_first(g, is_peak if free is None else is_peak * free, axis))
        others = _differs(g, places[-1], _places(g, x, axis))
        rest, free = rest * others + least * (1 - others), others if free is None else free * others
    values = g.concat(peaks, axis)
    return [values if largest else -values, from_numbers(g, g.concat(places, axis), torch.int64, sizes(x)[axis])]


def _differs(g: Builder, a: Value, b: Value) -> Value:
    """Of whole numbers."""
    return g.clip(g.op("Abs", a - b), 0, 1)


@fitting("GatherElements")
def _gather_elements(g: Builder, x: Value, indices: Value, axis: int = 0) -> Value | None:
    """Each index is compared with every place."""
    axis %= x.rank
    is_whole = all(x.shape[other] == indices.shape[other] for other in range(x.rank) if other != axis)
    if not is_whole or not _can_rank(g, x, axis) or indices.numel * sizes(x)[axis] > _MOST_PAIRS:
        return None
    table, places = g.unsqueeze(x, [axis]), _from_start(g, as_numbers(g, indices), sizes(x)[axis])
    picks = 1 - _differs(g, g.unsqueeze(places, [axis + 1]), _places(g, table, axis + 1))
    return g.reduce("ReduceSum", picks * table, [axis + 1])


@fitting("Gather")
def _look_up(g: Builder, x: Value, indices: Value, axis: int = 0, *, node: NodeSpec) -> Value | None:
    """The same as a product. It is no way to stay on an NPU, unless the graph has computed the indices in floats."""
    shape, axis, is_computed = sizes(x), axis % x.rank, indices in g.fitting.twins
    if is_stored(indices) or (g.fitting.shuns_cpu and not is_computed):
        return None
    if not _can_rank(g, x, axis) or indices.numel * shape[axis] > _MOST_PAIRS:
        return None
    column = view(g, as_numbers(g, indices), (1, 1, int(indices.numel), 1))
    picks = 1 - _differs(g, _from_start(g, column, shape[axis]), g.constant(torch.arange(shape[axis]), torch.float32))
    table = view(g, x, (1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    return view(g, g.op("MatMul", picks, table), result_shapes(g, node)[0])


def _from_start(g: Builder, indices: Value, size: int) -> Value:
    """A negative index counts from the end."""
    return indices if sign_of(indices) >= 0 else indices + g.clip(-indices, 0, 1) * size
