"""Rules for the operators that gather and scatter by coordinates, or combine the elements that meet in one place."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.coordinates import flat_positions
from torch_onnx_legacy.rewrites.algorithms.scatter_reductions import scatter_along
from torch_onnx_legacy.rewrites.operands import with_shortcuts
from torch_onnx_legacy.rewrites.table import When, rule

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
_SINCE = {"none": 0, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}


def _offsets(g: Builder, indices: Value, sizes: Sequence[Size]) -> Value:
    """For coordinates along the last axis of `indices`, their places in a flattened tensor of these sizes."""
    terms = [
        g.scale(g.wrap_index(g.gather(indices, -1, axis), size), dims.product(sizes[axis + 1 :]))
        for axis, size in enumerate(sizes)
    ]
    return functools.reduce(operator.add, terms) if terms else g.full(indices.shape[:-1], 0, torch.int64)


@rule("GatherElements")
def _gather_elements(g: Builder, x: Value, indices: Value, axis: int = 0) -> Value:
    axis %= x.rank
    return g.op("Gather", g.flatten(x), flat_positions(g, x.shape, axis, g.wrap_index(indices, x.shape[axis])))


@rule("GatherND", When.OTHER_VERSION)
def _gather_nd_of_any_version(g: Builder, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    if batch_dims and g.opset < 12:
        return _gather_nd(g, x, indices, batch_dims)
    return g.op("GatherND", x, g.cast(indices, torch.int64), batch_dims_i=batch_dims or None)


@rule("GatherND")
def _gather_nd(g: Builder, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    g, end = with_shortcuts(g), batch_dims + int(indices.shape[-1])
    batch, sizes = x.shape[:batch_dims], x.shape[batch_dims:end]
    places = _offsets(g, indices, sizes)
    if batch_dims:
        firsts = g.scale(g.arange(dims.product(batch)), dims.product(sizes))
        places = places + g.reshape(firsts, [*batch, *[1] * (places.rank - batch_dims)])
    return g.op("Gather", g.reshape(x, [dims.product(x.shape[:end]), *x.shape[end:]]), places)


@rule("ScatterND", When.OTHER_VERSION)
def _scatter_nd_of_any_version(g: Builder, x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    if g.opset < _SINCE[reduction] or (indices.has_rank and indices.shape[-1] == 0):
        return _scatter_nd(g, x, indices, updates, reduction)
    reduction_s = None if reduction == "none" else reduction
    return g.op("ScatterND", x, g.cast(indices, torch.int64), updates, reduction_s=reduction_s)


@rule("ScatterND")
def _scatter_nd(g: Builder, x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    g, end = with_shortcuts(g), int(indices.shape[-1])
    places = _offsets(g, indices, x.shape[:end])
    rows = g.reshape(x, [dims.product(x.shape[:end]), *x.shape[end:]])
    updates = g.reshape(updates, [places.numel, *x.shape[end:]])
    result = scatter_along(g, rows, 0, g.reshape(places, [places.numel]), updates, _REDUCTIONS[reduction])
    return g.reshape(result, x.shape)


@rule("Scatter ScatterElements", When.OTHER_VERSION)
def _scatter_of_any_version(
    g: Builder, x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none"
) -> Value | None:
    if reduction == "none":
        return g.op("ScatterElements", x, indices, updates, axis_i=axis % x.rank if x.has_rank else axis)
    if g.opset >= _SINCE[reduction]:
        return None
    return scatter_along(g, x, axis % x.rank, g.wrap_index(indices, x.shape[axis]), updates, _REDUCTIONS[reduction])


@rule("TensorScatter")
def _update_cache(
    g: Builder, cache: Value, update: Value, starts: Any = None, axis: int = -2, mode: str = "linear"
) -> Value:
    axis %= cache.rank
    places = g.along(g.arange(update.shape[axis]), axis, cache.rank)
    places = places if starts is None else places + g.along(starts, 0, cache.rank)
    places = g.op("Mod", places, cache.shape[axis]) if mode == "circular" else places
    return g.op("ScatterElements", cache, g.expand(places, update.shape), update, axis_i=axis)


@rule("ScatterND", fault="scatter-rank")
def _with_a_stated_rank(g: Builder, x: Value, *others: Value, **attributes: Any) -> Value | None:
    if not x.has_rank or x.producer is None:
        return None
    same = g.assume_shape(g.plain("Reshape", x, g.constant([0] * x.rank, torch.int64)), x.shape)
    return g.plain("ScatterND", same, *others, **attributes)
