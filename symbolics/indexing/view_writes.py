"""Writes through views, such as `x[:, 1] = y`, as operators that return a copy of `x` with that part replaced."""

from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms.coordinates import along
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic


@symbolic("alias::assign")
def assign(g: GraphContext, target: Any, result: Value, may_resize: bool) -> Value:
    """An in-place operator's result has its target's dtype, and its shape too unless it is an `out=` argument."""
    target = g.tensor(target)
    result = g.cast(result, target.dtype)
    return result if may_resize or result.rank != target.rank else g.assume_shape(result, target.shape)


@symbolic("alias::positions")
def positions(g: GraphContext, x: Value) -> Value:
    return g.reshape(g.arange(x.numel), x.shape)


@symbolic("alias::put")
def put(g: GraphContext, x: Value, where: Value, new: Value) -> Value:
    flat = (g.flatten(value) for value in (x, where, g.cast(new, x.dtype)))
    return g.reshape(g.op("ScatterElements", *flat), x.shape)


@symbolic("alias::strided")
def strided(
    g: GraphContext, owner: Value, layout: list[int] | None, sizes: list[Size], strides: list[Size], offset: Size
) -> Value:
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    if layout is None or (0 not in sizes and dims.is_static((last, owner.numel)) and dims.at_least(last, owner.numel)):
        refuse("as_strided reads memory that belongs to no tensor of the model. Call it on a .clone().")
    reads = g.tensor(offset)
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        dims.assume_at_least(size, 0)
        reads = reads + g.scale(along(g, sizes, axis), stride)
    return g.op("Gather", g.flatten(g.transpose(owner, layout)), reads)


@symbolic("alias::places")
def places(g: GraphContext, owner: Value, layout: list[int]) -> Value:
    """Each element's place in memory."""
    stored = [owner.shape[axis] for axis in layout]
    return g.transpose(g.reshape(g.arange(owner.numel), stored), [layout.index(axis) for axis in range(owner.rank)])


@symbolic("alias::first")
def first_element(g: GraphContext, x: Value) -> Size:
    return g.as_size(g.reduce("ReduceSum", g.slice(g.flatten(x), 0, 0, 1)))  # The sum is 0 if there is none.


@symbolic("alias::retype")
def retype(g: GraphContext, x: Value, new: Value, view_name: str) -> Value:
    refuse(f"It writes through a view of another dtype, made by {view_name}. Build a new tensor instead.")


@symbolic("alias::unknown_write")
def unknown_write(g: GraphContext, name: str, args: list[Any]) -> Value:
    refuse("It writes to its arguments and has no form that returns new tensors instead. Call one that does.")


symbolic("alias::resized")(lambda g, new, old: new)


@symbolic("alias::ambiguous")
def ambiguous(g: GraphContext, x: Any) -> Value:
    refuse(
        "It writes in place to a tensor that, for some inputs, is also one that is read later under another name or "
        "from a list. Compute a new tensor here, as with `x = x + 1`, or write to a clone()."
    )


def fit(g: GraphContext, value: Value, shape: dims.Shape) -> Value:
    """The right side of an assignment, which may have spare leading axes of one, broadcast to `shape`."""
    return g.expand(g.squeeze(value, range(value.rank - len(shape))), shape)


@symbolic("aten::copy")
def copy(g: GraphContext, x: Value, source: Value, non_blocking: bool = False) -> Value:
    return fit(g, g.cast(source, x.dtype), x.shape)


@symbolic("aten::select_scatter")
def select_scatter(g: GraphContext, x: Value, source: Value, dim: int, index: Size) -> Value:
    return _splice(g, x, g.unsqueeze(g.cast(source, x.dtype), [dim]), dim, g.wrap_index(index, x.shape[dim]))


@symbolic("alias::narrow_scatter")
def narrow_scatter(g: GraphContext, x: Value, source: Value, dim: int, start: Size | Value) -> Value:
    first = g.as_size(start) if isinstance(start, Value) else start
    return _splice(g, x, source, dim, g.wrap_index(first, x.shape[dim]))


@symbolic("aten::slice_scatter")
def slice_scatter(
    g: GraphContext,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    source, size = g.cast(source, x.dtype), x.shape[dim]
    if step == 1:
        first = 0 if start is None else g.wrap_index(start, size)
        return _splice(g, x, source, dim, dims.minimum(dims.maximum(first, 0), size))
    # Each position along the axis reads either its old element or, further on in one joined tensor, its new one.
    old = g.arange(size)
    if g.options.permits("ScatterElements") and g.options.permits("Scatter"):
        reads = g.op("ScatterElements", old, g.slice(old, 0, start, end, step), g.arange(source.shape[dim]) + size)
    else:
        offsets = old - (0 if start is None else dims.maximum(g.wrap_index(start, size), 0))
        turns = offsets / step
        is_new = (offsets > -1) & (turns < source.shape[dim]) & g.op("Equal", turns * step, offsets)
        reads = g.op("Where", is_new, turns + size, old)
    return g.op("Gather", g.concat([x, source], dim), reads, axis_i=dim % x.rank)


def _splice(g: GraphContext, x: Value, piece: Value, dim: int, start: Size) -> Value:
    end = start + piece.shape[dim]
    before, after = g.narrow(x, dim, 0, start), g.narrow(x, dim, end, x.shape[dim] - end)
    return g.assume_shape(g.concat([before, piece, after], dim), x.shape)
