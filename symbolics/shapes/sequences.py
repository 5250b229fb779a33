"""Lists of tensors whose length is known only at run time, such as one that a scripted loop appends to."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Origin, python_type
from torch_onnx_legacy.lowering import control_flow
from torch_onnx_legacy.lowering.subgraph_types import common_sizes
from torch_onnx_legacy.lowering.tensor_lists import (
    CARRIED_SINCE,
    Flat,
    Held,
    Pieces,
    TensorList,
    empty_sequence,
    renamed,
    require_sequences,
    sequence_node,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, refuse, symbolic


def _plain(g: GraphContext, item: Any) -> Value:
    if isinstance(item, SCALAR_TYPES):
        return g.tensor(item, torch.float64 if python_type(item) is float else None)
    if not isinstance(item, Value):
        refuse("A list whose length or index depends on the inputs cannot hold complex or quantized tensors.")
    return item


def _held(g: GraphContext, tensors: list[Value]) -> Held:
    sequence = sequence_node(g, "SequenceConstruct", tensors, tensors[0].dtype, tensors[0].rank)
    shapes: list[Any] = [x.shape for x in tensors]
    return Held((sequence,), tensors[0].rank, functools.reduce(common_sizes, shapes))


@symbolic("sequence::of")
def stored(g: GraphContext, items: Any, dtype: torch.dtype, rank: int) -> TensorList:
    require_sequences(g)
    is_flat = g.opset < CARRIED_SINCE or not rank  # An empty sequence cannot be stacked, as a list of numbers can.
    if isinstance(items, (Flat, Held)):
        return items
    if is_flat:
        result: TensorList = Flat((g.full([0], 0, dtype), g.full([0, rank + 1], 0, torch.int64)), rank, None)
    else:
        result = Held((empty_sequence(g, dtype, rank),), rank, None) if not items else _as_sequence(g, items)
    if isinstance(items, Pieces) and is_flat:
        return extend(g, result, items, 0, items.length, 1)
    return functools.reduce(functools.partial(insert, g), items, result) if is_flat else result


def _as_sequence(g: GraphContext, items: list[Any] | Pieces) -> Held:
    if isinstance(items, list):
        return _held(g, [_plain(g, item) for item in items])
    [x], axis, sizes = items.parts, items.axis, []
    if items.each is not None:
        sizes = [g.clip(g.tensor(x.shape[axis]) - g.scale(g.arange(items.length), items.each), 0, items.each)]
    sequence = sequence_node(g, "SplitToSequence", [x, *sizes], x.dtype, items.rank, axis_i=axis, keepdims_i=len(sizes))
    return Held((sequence,), items.rank, items.sizes)


def _changeable(g: GraphContext, items: TensorList) -> TensorList:
    return stored(g, items, items.dtype, items.rank)


@symbolic("sequence::pieces")
@parse_args("none", "i", "none", "none")
def pieces(g: GraphContext, x: Any, dim: int, each: Size | None, fewest: Size) -> Pieces:
    axis = axis_of(_plain(g, x).rank, dim)
    sizes = (*x.shape[:axis], *([] if each is None else [None]), *x.shape[axis + 1 :])
    count = x.shape[axis] if each is None else dims.ceil_divide(x.shape[axis], dims.maximum(each, 1))
    return Pieces((x,), len(sizes), sizes, axis, each, dims.maximum(count, fewest))


@symbolic("sequence::split")
@parse_args("none", "i", "none")
def split(g: GraphContext, x: Any, dim: int, sizes: TensorList) -> TensorList:
    """In a loop, since SplitToSequence's result could not enter a block at every opset."""
    axis = axis_of(_plain(g, x).rank, dim)

    def trip(index: Size, items: TensorList, start: Size) -> list[Any]:
        size = _natural(g, at(g, sizes, index))
        return [True, insert(g, items, g.narrow(x, axis, start, size)), start + size]

    return control_flow.loop(g, length(g, sizes), True, [stored(g, [], x.dtype, x.rank), 0], trip, Origin.DATA)[0]


@symbolic("sequence::length")
def length(g: GraphContext, items: TensorList) -> Size:
    if isinstance(items, Pieces):
        return items.length
    if isinstance(items, Flat):
        return items.parts[1].shape[0]
    count = g.as_size(g.assume_shape(sequence_node(g, "SequenceLength", items.parts, torch.int64, 0), []))
    dims.assume_at_least(count, 0)
    return count


def _natural(g: GraphContext, element: Value) -> Size:
    size = g.as_size(element)
    dims.assume_at_least(size, 0)
    return size


def _shape_at(g: GraphContext, items: Flat, index: Size) -> list[Size]:
    table = items.parts[1]
    return [
        _natural(g, g.gather(g.gather(table, 0, index), 0, 1 + axis)) if size is None else size
        for axis, size in enumerate(items.shape)
    ]


def _total(g: GraphContext, items: Flat, column: int, end: Size | None = None) -> Size:
    """The sum of a column of the table, down to the row `end`. The added 0 keeps the sum from being of nothing."""
    counts = g.concat([g.constant([0]), g.slice(g.gather(items.parts[1], 1, column), 0, 0, end)], 0)
    return _natural(g, g.plain("ReduceSum", counts, keepdims=0))


def _offset(g: GraphContext, items: Flat, index: Size) -> Size:
    """Where the tensor at an index that is not negative starts."""
    return _total(g, items, 0, index) if None in items.shape else index * dims.product(items.shape)  # type: ignore[arg-type]


@symbolic("sequence::at")
def at(g: GraphContext, items: Any, index: Size) -> Value:
    if isinstance(items, list):
        tensors = [_plain(g, item) for item in items]
        if isinstance(index, int):
            return tensors[index]
        if len({x.shape for x in tensors}) == 1 and (g.opset < CARRIED_SINCE or not tensors[0].rank):
            return g.gather(g.stack(tensors, 0), 0, index)
        items = _held(g, tensors)
    if isinstance(items, Held):
        return g.assume_shape(sequence_node(g, "SequenceAt", [*items.parts, index], items.dtype, 0), items.shape)
    if isinstance(items, Pieces) and items.each is None:
        return g.gather(items.parts[0], items.axis, index)
    index = _from_front(g, items, index)
    if isinstance(items, Pieces):
        return g.slice(items.parts[0], items.axis, index * items.each, (index + 1) * items.each)  # type: ignore[operator]
    shape = _shape_at(g, items, index)
    return g.reshape(g.narrow(items.parts[0], 0, _offset(g, items, index), dims.product(shape)), shape)


def _from_front(g: GraphContext, items: TensorList, index: Size) -> Size:
    index = g.wrap_index(index, length(g, items))
    dims.assume_at_least(index, 0)
    return index


@symbolic("sequence::insert", "sequence::put_back")
def insert(g: GraphContext, items: TensorList, item: Any, index: Size | None = None) -> TensorList:
    items, x = _changeable(g, items), g.cast(_plain(g, item), items.dtype)
    sizes = x.shape if items.sizes is None else common_sizes(items.sizes, x.shape)
    if isinstance(items, Held):
        inputs = [*items.parts, x, *([] if index is None else [index])]
        return Held((sequence_node(g, "SequenceInsert", inputs, x.dtype, x.rank),), x.rank, sizes)
    assert isinstance(items, Flat)
    new = g.reshape(x, [x.numel]), g.unsqueeze(g.tensor([x.numel, *x.shape], torch.int64), [0])
    if index is None:
        return Flat(tuple(g.concat(pair, 0) for pair in zip(items.parts, new)), x.rank, sizes)
    triples = zip(items.parts, new, (_offset(g, items, index), index))
    parts = (g.concat([g.slice(old, 0, 0, cut), piece, g.slice(old, 0, cut)], 0) for old, piece, cut in triples)
    return Flat(tuple(parts), x.rank, sizes)


@symbolic("sequence::erase")
def erase(g: GraphContext, items: TensorList, index: Size) -> TensorList:
    if isinstance(items := _changeable(g, items), Held):
        sequence = sequence_node(g, "SequenceErase", [*items.parts, index], items.dtype, items.rank)
        return Held((sequence,), items.rank, items.sizes)
    assert isinstance(items, Flat)
    index = _from_front(g, items, index)
    spans = (_offset(g, items, index), _offset(g, items, index + 1)), (index, index + 1)
    parts = (g.concat([g.slice(old, 0, 0, a), g.slice(old, 0, b)], 0) for old, (a, b) in zip(items.parts, spans))
    return Flat(tuple(parts), items.rank, items.sizes)


@symbolic("sequence::extend")
def extend(g: GraphContext, items: TensorList, others: TensorList, first: Size, count: Size, step: int) -> TensorList:
    def trip(index: Size, longer: TensorList) -> list[Any]:
        return [True, insert(g, longer, at(g, others, first + index * step))]

    return control_flow.loop(g, count, True, [_changeable(g, items)], trip, Origin.DATA)[0]


@symbolic("sequence::stack")
@parse_args("none", "i")
def stack(g: GraphContext, items: TensorList, dim: int) -> Value:
    axis = axis_of(items.rank + 1, dim)
    if isinstance(items, Pieces) and items.each is None:
        return g.move_axis(items.parts[0], items.axis, axis)
    if isinstance(items := _changeable(g, items), Flat):
        return g.move_axis(g.reshape(items.parts[0], [length(g, items), *_shape_at(g, items, 0)]), 0, axis)
    result = sequence_node(g, "ConcatFromSequence", items.parts, items.dtype, 0, axis_i=axis, new_axis_i=1)
    return g.assume_shape(result, [*items.shape[:axis], None, *items.shape[axis:]])


@symbolic("sequence::cat")
@parse_args("none", "i")
def cat(g: GraphContext, items: TensorList, dim: int) -> Value:
    axis = axis_of(items.rank, dim)
    if isinstance(items, Pieces) and items.each is not None and axis == items.axis:
        return items.parts[0]
    if isinstance(items := _changeable(g, items), Held):
        result = sequence_node(g, "ConcatFromSequence", items.parts, items.dtype, 0, axis_i=axis)
        return g.assume_shape(result, [*items.shape[:axis], None, *items.shape[axis + 1 :]])
    assert isinstance(items, Flat)
    if items.shape[axis] is not None:
        return g.flatten(stack(g, items, axis), axis, axis + 1)
    shape = _shape_at(g, items, 0)
    if all(size == 1 for size in shape[:axis]):
        return g.reshape(items.parts[0], [*shape[:axis], _total(g, items, 1 + axis), *shape[axis + 1 :]])

    def trip(index: Size, joined: Value) -> list[Any]:
        return [True, g.concat([joined, at(g, items, index)], axis)]

    nothing = g.full([*shape[:axis], 0, *shape[axis + 1 :]], 0, items.dtype)
    return control_flow.loop(g, length(g, items), True, [nothing], trip, Origin.DATA)[0]


@symbolic("sequence::output")
def output(g: GraphContext, items: TensorList) -> Value:
    """The list as an ONNX sequence, with the shape that its tensors have in common."""
    if isinstance(items, Held):
        sequence = renamed(g, items.parts[0])
    elif isinstance(items, Pieces):
        [sequence] = _as_sequence(g, items).parts
    elif not (varying := [axis for axis, size in enumerate(items.shape) if size is None]):
        sequence = sequence_node(g, "SplitToSequence", [stack(g, items, 0)], items.dtype, items.rank, keepdims_i=0)
    elif len(varying) == 1:
        inputs = [cat(g, items, varying[0]), g.gather(items.parts[1], 1, 1 + varying[0])]
        sequence = sequence_node(g, "SplitToSequence", inputs, items.dtype, items.rank, axis_i=varying[0])
    else:
        refuse("An output is a list whose tensors differ along several axes.", since=CARRIED_SINCE)
    sequence._shape = tuple(g.store.symbol().dim() if size is None else size for size in items.shape)
    return sequence
