"""Writing elements by tensors of indices and by masks."""

import math
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import axis_of
from torch_onnx_legacy.rewrites.algorithms.coordinates import true_positions, with_axis
from torch_onnx_legacy.rewrites.algorithms.scatter_reductions import scatter_along
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic

from .gather import MASK_DTYPES, Selection
from .view_writes import fit


@symbolic("aten::scatter_reduce")
@parse_args("v", "i", "v")
def scatter_reduce(
    g: GraphContext, x: Value, dim: int, index: Value, source: Any, how: str | None, *, include_self: bool = True
) -> Value:
    """Slower below opset 16 (18 for "amax" and "amin"), where it sorts. At opset 9 `index` needs a static shape."""
    if index.numel == 0:
        return x
    axis, target, index = axis_of(x.rank, dim), with_axis(g, x), with_axis(g, index)
    source = g.tensor(source, x.dtype)
    for other, size in enumerate(index.shape if source.rank else ()):
        source = g.narrow(source, other, 0, size)
    if how is None and not source.rank and not dims.is_static(index.shape):  # One Shape, for any number of axes.
        source = g.assume_shape(g.op("Expand", source, g.op("Shape", index)), index.shape)
    source = g.expand(source, index.shape)
    if how is not None:
        index = _as_slices(g, target, axis, index)
    return g.reshape(scatter_along(g, target, axis, index, source, how, include_self), x.shape)


def _as_slices(g: GraphContext, x: Value, axis: int, index: Value) -> Value:
    """The vector that was expanded into `index`, if it places whole slices of `x`. It is far cheaper to sort."""
    vector = index.producer.inputs[0] if index.producer and index.producer.op_type == "Expand" else None
    if vector is None:
        return index
    shape = (1,) * (index.rank - vector.rank) + vector.shape
    others = [other for other in range(x.rank) if other != axis]
    if shape[axis] != index.shape[axis] or any(shape[i] != 1 or index.shape[i] != x.shape[i] for i in others):
        return index
    return g.flatten(vector)


@symbolic("aten::scatter")
def scatter(g: GraphContext, x: Value, dim: int, index: Value, source: Any, *, reduce: str | None = None) -> Value:
    return scatter_reduce(g, x, dim, index, source, reduce and {"add": "sum", "multiply": "prod"}[reduce])


@symbolic("aten::scatter_add")
def scatter_add(g: GraphContext, x: Value, dim: int, index: Value, source: Value) -> Value:
    """Slower below opset 16, where it sorts. At opset 9 `index` needs a static shape."""
    return scatter_reduce(g, x, dim, index, source, "sum")


@symbolic("aten::index_reduce")
@parse_args("v", "i", "v")
def index_reduce(
    g: GraphContext, x: Value, dim: int, index: Value, source: Value, how: str | None, *, include_self: bool = True
) -> Value:
    """Slower below opset 16 (18 for "amax" and "amin"), where it sorts. At opset 9 `index` needs a static shape."""
    target, index, source = (with_axis(g, value) for value in (x, index, source))
    return g.reshape(scatter_along(g, target, axis_of(x.rank, dim), index, source, how, include_self), x.shape)


@symbolic("aten::index_add")
def index_add(g: GraphContext, x: Value, dim: int, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    """Slower below opset 16, where it sorts. At opset 9 `index` needs a static shape."""
    if alpha != 1:
        factor = g.tensor(alpha, x.dtype)
        source = source & factor if x.dtype == torch.bool else source * factor
    return index_reduce(g, x, dim, index, source, "sum")


@symbolic("aten::index_copy")
def index_copy(g: GraphContext, x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_reduce(g, x, dim, index, source, None)


@symbolic("aten::index_fill")
@parse_args("v", "i", "v")
def index_fill(g: GraphContext, x: Value, dim: int, index: Value, fill: Any) -> Value:
    indices = [None] * axis_of(x.rank, dim) + [index]
    return g.reshape(index_put(g, with_axis(g, x), indices, g.tensor(fill, x.dtype)), x.shape)


@symbolic("aten::index_put", "aten::_index_put_impl", "aten::_unsafe_index_put")
@parse_args("v", "none", "v", "b")
def index_put(
    g: GraphContext, x: Value, indices: list[Any], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    """`accumulate=True` is slower below opset 16, where it sorts, and at opset 9 the indices need static shapes."""
    values = g.cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in MASK_DTYPES and values.numel == 1:
        (axis, mask), value = given[0], g.reshape(values, [])
        mask = g.unsqueeze(g.cast(mask, torch.bool), range(mask.rank, x.rank - axis))
        if accumulate:
            value = x | value if x.dtype == torch.bool else x + value
        return g.assume_shape(g.op("Where", mask, value, x), x.shape)
    selection = Selection(g, x, indices)
    merged, axis, index = selection.merged, selection.axis, selection.index
    values = fit(g, values, selection.shape_with(*index.shape))
    values = g.flatten(values, axis, axis + index.rank - 1) if index.rank else g.unsqueeze(values, [axis])
    index = g.flatten(g.wrap_index(index, merged.shape[axis]))
    return selection.restore(scatter_along(g, merged, axis, index, values, "sum" if accumulate else None))


@symbolic("aten::put")
def put(g: GraphContext, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    return g.reshape(index_put(g, g.flatten(x), [g.flatten(index)], g.flatten(source), accumulate), x.shape)


@symbolic("aten::masked_scatter")
def masked_scatter(g: GraphContext, x: Value, mask: Value, source: Value) -> Value:
    x, mask = g.broadcast(x, mask)
    places = true_positions(g, mask)
    taken = g.narrow(g.flatten(source), 0, 0, places.numel)
    return g.reshape(scatter_along(g, g.flatten(x), 0, places, taken), x.shape)


@symbolic("aten::segment_reduce")
def segment_reduce(
    g: GraphContext,
    x: Value,
    how: str,
    *,
    lengths: Value | None = None,
    indices: Value | None = None,
    offsets: Value | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Value:
    """Has the limits of `searchsorted` and `scatter_reduce`."""
    axis = axis_of(x.rank, axis)
    if offsets is None:
        assert lengths is not None
        offsets = g.pad(g.call("aten::cumsum", lengths, axis), [0] * axis + [1], [0] * (axis + 1))
    count = offsets.shape[axis] - 1
    # The first and the last place take what lies outside all segments.
    places = g.call("aten::searchsorted", offsets, g.expand(g.arange(x.shape[axis]), x.shape[: axis + 1]), right=True)
    trailing = range(axis + 1, x.rank)
    places = g.expand(g.unsqueeze(places, trailing), x.shape) if axis else places
    start = {"max": -math.inf, "min": math.inf, "prod": 1}.get(how, 0) if initial is None else initial
    blank = g.full([*x.shape[:axis], count + 2, *x.shape[axis + 1 :]], start, x.dtype)
    combined = scatter_along(g, blank, axis, places, x, {"max": "amax", "min": "amin", "mean": "sum"}.get(how, how))
    result = g.narrow(combined, axis, 1, count)
    if how != "mean":
        return result
    sizes = g.call("aten::diff", offsets, 1, axis)
    return result / g.unsqueeze(g.cast(sizes if initial is None else g.op("Max", sizes, 1), x.dtype), trailing)
