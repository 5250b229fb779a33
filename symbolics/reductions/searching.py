"""Looking values up in a sorted tensor."""

from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.rewrites.algorithms.accumulation import bits_for
from torch_onnx_legacy.rewrites.algorithms.coordinates import gather_elements
from torch_onnx_legacy.rewrites.algorithms.stable_sort import first_in_order
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, symbolic

_FEW = 16  # Comparing with this many values costs less than a search among them.


def _reader(g: GraphContext, ordered: Value) -> Callable[[Value], Value]:
    """Reads `ordered` along its last axis, where one place beyond the end is readable too."""
    padded = g.concat([ordered, g.full([*ordered.shape[:-1], 1], 0, ordered.dtype)], -1)
    if ordered.rank == 1:
        return lambda places: g.op("Gather", padded, places)
    return lambda places: gather_elements(g, padded, ordered.rank - 1, places)


def _bisect(g: GraphContext, ordered: Value, shape: dims.Shape, lies_after: Callable[[Value], Value]) -> Value:
    """A binary search for each element of a tensor of `shape`."""
    read, size = _reader(g, ordered), ordered.shape[-1]
    low, high = g.full(shape, 0, torch.int64), g.tensor(size)
    for _ in range(bits_for(size)):
        middle = (low + high) / 2
        goes_on = lies_after(read(middle)) & (middle < high)
        low, high = g.op("Where", goes_on, middle + 1, low), g.op("Where", goes_on, high, middle)
    return low


@symbolic("aten::searchsorted", promote=common(0, 1))
def searchsorted(
    g: GraphContext,
    ordered: Value,
    x: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """Takes log2(n) passes to search n sorted values, and 32 if n is dynamic."""
    if sorter is not None:
        ordered = gather_elements(g, ordered, ordered.rank - 1, sorter)
    # The negations send NaN to the end.
    places = _bisect(g, ordered, x.shape, lambda met: ~(met > x) if right or side == "right" else ~(met >= x))
    return g.cast(places, torch.int32 if out_int32 else None)


@symbolic("aten::bucketize", promote=common(0, 1))
def bucketize(g: GraphContext, x: Value, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    """Takes log2(n) passes to search n sorted values, and 32 if n is dynamic."""
    return searchsorted(g, boundaries, x, out_int32=out_int32, right=right)


@symbolic("aten::isin", promote=common(0, 1))
def isin(g: GraphContext, x: Value, wanted: Value, *, assume_unique: Any = False, invert: bool = False) -> Value:
    wanted = g.flatten(wanted)
    if dims.at_least(_FEW, wanted.numel):
        found = g.call("aten::any", g.op("Equal", g.unsqueeze(x, [-1]), wanted), [-1])
    else:
        ordered = first_in_order(g, wanted, 0, wanted.numel)[0]
        places = _bisect(g, ordered, x.shape, lambda met: met < x)
        found = g.op("Equal", _reader(g, ordered)(places), x) & (places < wanted.numel)
    return ~found if invert else found
