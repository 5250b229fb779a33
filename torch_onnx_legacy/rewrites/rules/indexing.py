"""Rules for the operators that pick or place elements by a condition or by indices."""

import math
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.algorithms.stable_sort import first_in_order
from torch_onnx_legacy.rewrites.operands import is_fixed
from torch_onnx_legacy.rewrites.table import When, rule

_MOST_SLICES = 64


@rule("Where", When.BEFORE_WIDENING)
def _where_of_bools(g: Builder, condition: Value, a: Value, b: Value) -> Value | None:
    return (condition & a) | (~condition & b) if a.dtype == torch.bool else None


@rule("Where")
def _where_by_product(g: Builder, condition: Value, a: Value, b: Value) -> Value | None:
    """Only where neither side can hold an infinity or a NaN, which times 0 would spoil the other."""
    if a.is_floating and not all(x.const is not None and bool(x.const.isfinite().all()) for x in (a, b)):
        return None
    chosen = g.cast(condition, a.dtype)
    return chosen * a + (1 - chosen) * b


@rule("Where")
def _where_by_elements(g: Builder, condition: Value, a: Value, b: Value) -> Value | None:
    if not g.has("GatherElements"):
        return None
    picks, a, b = g.broadcast(g.cast(condition, torch.int32), a, b)
    return g.squeeze(g.op("GatherElements", g.stack([b, a], 0), g.unsqueeze(picks, [0]), axis_i=0), [0])


@rule("Where", When.ALWAYS, opsets=(7, 8))
@rule("Where")
def _where_by_gather(g: Builder, condition: Value, a: Value, b: Value) -> Value | None:
    """Picked by Gather, since a product with the condition would turn an infinity on the other side into NaN."""
    if a.dtype == torch.bool:
        return None
    shape = dims.broadcast_shapes(condition.shape, a.shape, b.shape)
    first, second = (g.reshape(g.arange(x.numel), x.shape) for x in (b, a))
    picks = first + g.cast(condition, torch.int64) * (second + b.numel - first)
    both = g.concat([g.reshape(x, [x.numel]) for x in (b, a)], 0)
    return g.assume_shape(g.op("Gather", both, picks), shape)


@rule("Trilu", When.BEFORE_WIDENING)
def _trilu(g: Builder, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    rows, columns = g.unsqueeze(g.arange(x.shape[-2]), [1]), g.arange(x.shape[-1])
    diagonal = g.cast(0 if k is None else k, torch.int64)
    kept = columns > rows + (diagonal - 1) if upper else columns < rows + (diagonal + 1)
    return g.assume_shape(x & kept if x.dtype == torch.bool else g.op("Where", kept, x, 0), x.shape)


@rule("Gather", When.OTHER_VERSION)
def _gather_of_any_version(g: Builder, x: Value, index: Value, axis: int) -> Value:
    if x.has_rank and index.const is not None and isinstance(size := x.shape[axis], int):  # Some tools need that.
        index = g.constant(index.const + size * (index.const < 0), index.dtype) if (index.const < 0).any() else index
    return g.gather(x, axis, index) if x.has_rank or g.opset < 11 else g.op("Gather", x, index, axis_i=axis)


@rule("Gather")
def _gather_by_slices(g: Builder, x: Value, indices: Value, axis: int = 0) -> Value | None:
    axis %= x.rank
    if indices.const is None or not 0 < indices.const.numel() <= _MOST_SLICES:
        return None
    starts = indices.const.flatten().tolist()
    joined = g.concat([g.narrow(x, axis, g.wrap_index(start, x.shape[axis]), 1) for start in starts], axis)
    return g.reshape(joined, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@rule("Gather", fault="single-index-gather")
def _gather_of_one_index(g: Builder, x: Value, indices: Value, axis: int = 0) -> Value | None:
    if is_fixed(indices) and (is_fixed(x) or (indices.const is not None and not indices.rank)):
        return None
    if (result := _gather_by_slices(g, x, indices, axis)) is None:
        refuse("The target's Gather takes only one index, which must be fixed.")
    return result


@rule("ScatterElements", When.BEFORE_WIDENING)
def _scatter_before_opset_11(g: Builder, x: Value, indices: Value, updates: Value, axis: int = 0, **more: Any) -> Any:
    if g.opset >= 11 or more:
        return None
    return g.op("Scatter", x, g.wrap_index(indices, x.shape[axis]), updates, axis_i=axis % x.rank)


@rule("ScatterElements")
def _scatter_slices(
    g: Builder, x: Value, indices: Value, updates: Value, axis: int = 0, **reduction: Any
) -> Value | None:
    """Fixed indices that place whole slices: each place reads its old slice or, further on, its new one."""
    axis %= x.rank
    is_expanded = indices.producer is not None and indices.producer.op_type == "Expand"
    fixed = indices.producer.inputs[0].const if is_expanded else indices.const  # type: ignore[union-attr]
    size, count, others = x.shape[axis], indices.shape[axis], [other for other in range(x.rank) if other != axis]
    if reduction or fixed is None or not isinstance(size, int) or any(indices.shape[i] != x.shape[i] for i in others):
        return None
    rows = fixed.reshape((1,) * (x.rank - fixed.dim()) + fixed.shape).movedim(axis, -1)
    first = rows.flatten()[: rows.shape[-1]]
    if not rows.numel() or len(first) != count or not bool((rows == first).all()):
        return None
    return g.op("Gather", g.concat([x, updates], axis), _reads(g, size, first % size), axis_i=axis)


@rule("ScatterElements")
def _scatter_elements(
    g: Builder, x: Value, indices: Value, updates: Value, axis: int = 0, **reduction: Any
) -> Value | None:
    if reduction or indices.const is None or not dims.is_static(x.shape):
        return None
    places = torch.arange(int(x.numel)).reshape([int(size) for size in x.shape])
    written = places.gather(axis, indices.const.long() % places.shape[axis]).flatten()
    both = g.concat([g.flatten(x), g.flatten(updates)], 0)
    return g.reshape(g.op("Gather", both, _reads(g, places.numel(), written)), x.shape)


def _reads(g: Builder, size: int, written: torch.Tensor) -> Value:
    """Of two writes to one place the later wins."""
    return g.constant(torch.arange(size).scatter_reduce(0, written.long(), torch.arange(len(written)) + size, "amax"))


@rule("ScatterElements Scatter", fault="scatter-index-count")
def _scatter_with_room(
    g: Builder, x: Value, indices: Value, updates: Value, axis: int = 0, *, node: NodeSpec
) -> Value | None:
    axis %= x.rank
    size, count = x.shape[axis], indices.shape[axis]
    if dims.at_least(size, count):
        return None
    room = g.full([count if other == axis else n for other, n in enumerate(x.shape)], 0, x.dtype)
    result = g.plain(node.op_type, g.concat([x, room], axis), g.wrap_index(indices, size), updates, axis=axis)
    return g.narrow(result, axis, 0, size)


@rule("TopK", fault="top-k-of-nan")
def _top_k_with_nan(g: Builder, x: Value, *k: Value, axis: int = -1, node: NodeSpec, **_: int) -> Any:
    if g.opset < 11 or not x.is_floating:
        return None
    keys = g.op("Where", g.op("IsNaN", x), math.inf, g.op("Min", x, torch.finfo(x.dtype).max))
    indices = g.write(node._replace(inputs=(keys, *k)))[1]
    return g.op("GatherElements", x, indices, axis_i=axis), indices


@rule("TopK", When.OTHER_VERSION)
def _top_k_of_any_version(g: Builder, x: Value, k: Any, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    if not x.is_floating and g.opset < 11:
        return first_in_order(g, x, axis % x.rank, g.as_size(g.tensor(k)), bool(largest))
    return g.top_k(x, g.as_size(g.tensor(k)), axis, bool(largest))


@rule("OneHot", When.OTHER_VERSION)
@rule("OneHot")
def _one_hot(g: Builder, indices: Value, depth: Value, values: Value, axis: int = -1, *, node: NodeSpec) -> Value:
    """Never the operator itself, for which runtimes have only a few combinations of dtypes."""
    count, axis, indices = (
        g.as_size(g.cast(depth, torch.int64)),
        axis % (indices.rank + 1),
        g.cast(indices, torch.int64),
    )
    indices = g.wrap_index(indices, count) if (node.opset or g.opset) >= 11 else indices
    is_hot = g.op("Equal", g.unsqueeze(indices, [axis]), g.along(g.arange(count), axis, indices.rank + 1))
    return g.op("Where", is_hot, g.gather(values, 0, 1), g.gather(values, 0, 0))
