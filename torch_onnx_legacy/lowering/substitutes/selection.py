"""Operators that pick or place elements by a condition or by indices."""

from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering import before_opset_9
from torch_onnx_legacy.lowering.substitutes.table import instead_of

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext

_MOST_SLICES = 64


@instead_of("Where")
def _where_by_product(g: "GraphContext", condition: Value, a: Value, b: Value) -> Value | None:
    """Only where neither side can hold an infinity or a NaN, which times 0 would spoil the other."""
    if a.is_floating and not all(x.const is not None and bool(x.const.isfinite().all()) for x in (a, b)):
        return None
    chosen = g.cast(condition, a.dtype)
    return chosen * a + (1 - chosen) * b


@instead_of("Where")
def _where_by_elements(g: "GraphContext", condition: Value, a: Value, b: Value) -> Value | None:
    if not g.has("GatherElements"):
        return None
    picks, a, b = g.broadcast(g.cast(condition, torch.int32), a, b)
    return g.squeeze(g.op("GatherElements", g.stack([b, a], 0), g.unsqueeze(picks, [0]), axis_i=0), [0])


instead_of("Where")(before_opset_9.where)


@instead_of("Gather")
def _gather(g: "GraphContext", x: Value, indices: Value, axis: int = 0) -> Value | None:
    axis %= x.rank
    if indices.const is None or not 0 < indices.const.numel() <= _MOST_SLICES:
        return None
    starts = indices.const.flatten().tolist()
    joined = g.concat([g.narrow(x, axis, g.wrap_index(start, x.shape[axis]), 1) for start in starts], axis)
    return g.reshape(joined, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@instead_of("ScatterElements")
def _scatter_slices(
    g: "GraphContext", x: Value, indices: Value, updates: Value, axis: int = 0, **reduction: Any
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


@instead_of("ScatterElements")
def _scatter_elements(
    g: "GraphContext", x: Value, indices: Value, updates: Value, axis: int = 0, **reduction: Any
) -> Value | None:
    if reduction or indices.const is None or not dims.is_static(x.shape):
        return None
    places = torch.arange(int(x.numel)).reshape([int(size) for size in x.shape])
    written = places.gather(axis, indices.const.long() % places.shape[axis]).flatten()
    both = g.concat([g.flatten(x), g.flatten(updates)], 0)
    return g.reshape(g.op("Gather", both, _reads(g, places.numel(), written)), x.shape)


def _reads(g: "GraphContext", size: int, written: torch.Tensor) -> Value:
    """Of two writes to one place the later wins."""
    return g.constant(torch.arange(size).scatter_reduce(0, written.long(), torch.arange(len(written)) + size, "amax"))
