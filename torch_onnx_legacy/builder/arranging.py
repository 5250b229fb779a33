"""The builder's methods that add, drop, move and repeat axes, and join tensors, in the form that the opset takes."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size, axis_of
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.reshaping import reshape
from torch_onnx_legacy.builder.values import Origin, Value


def unsqueeze(g: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    """`axes` are the new axes' places in the result."""
    if not axes:
        return x
    added = sorted(axis_of(x.rank + len(axes), axis) for axis in axes)
    if x.producer and x.producer.op_type == "Unsqueeze" and (inner := x.producer.inputs[0]) is not None:
        kept = [axis for axis in range(x.rank + len(added)) if axis not in added]
        earlier = x.producer.attributes.get("axes") or g.require_constant(x.producer.inputs[1])
        x, added = inner, sorted(added + [kept[axis] for axis in earlier])
    if len(added) > 1 and x.origin is Origin.DATA and _prefers_reshape(g, x):
        sizes = iter(x.shape)  # OpenCV refuses several axes at once, and ncnn misplaces them.
        return g.op("Reshape", x, [1 if axis in added else next(sizes) for axis in range(x.rank + len(added))])
    return g.versioned("Unsqueeze", x, {"axes_i": added})


def _prefers_reshape(g: NodeBuilder, x: Value) -> bool:
    return g.takes_shortcuts and g.has("Reshape") and dims.is_static(x.shape) and 0 not in x.shape


def squeeze(g: NodeBuilder, x: Value, axes: Sequence[int]) -> Value:
    """Each of `axes` must have the size 1."""
    return g.versioned("Squeeze", x, {"axes_i": sorted(axis_of(x.rank, a) for a in axes)}) if axes else x


def transpose(g: NodeBuilder, x: Value, order: Sequence[int]) -> Value:
    order = [axis_of(x.rank, axis) for axis in order]
    if x.producer and x.producer.op_type == "Transpose" and (inner := x.producer.inputs[0]) is not None:
        earlier = x.producer.attributes.get("perm") or range(x.rank)[::-1]
        x, order = inner, [earlier[axis] for axis in order]
    return x if order == sorted(order) else g.op("Transpose", x, perm_i=order)


def swap_axes(g: NodeBuilder, x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return transpose(g, x, order)


def move_axis(g: NodeBuilder, x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    if order:
        order.insert(axis_of(x.rank, destination), order.pop(source))
    return transpose(g, x, order)


def flatten(g: NodeBuilder, x: Value, start: int = 0, end: int = -1) -> Value:
    """Merge the axes from `start` to `end`, both included."""
    start, end = axis_of(x.rank, start), axis_of(x.rank, end)
    if x.rank > 2 and (start, end) in ((1, x.rank - 1), (0, x.rank - 2)):
        return g.op("Flatten", x, axis_i=start or x.rank - 1)
    return reshape(g, x, [*x.shape[:start], dims.product(x.shape[start : end + 1]), *x.shape[end + 1 :]])


def expand(g: NodeBuilder, x: Value, shape: Sequence[Size]) -> Value:
    """`x` broadcast to exactly `shape`."""
    shape = tuple(shape)
    for size in shape:
        dims.assume_at_least(size, 0)
    have = (1,) * (len(shape) - x.rank) + x.shape
    if have == shape:
        return unsqueeze(g, x, range(len(shape) - x.rank))
    if 0 in shape:  # ONNX Runtime's optimizer drops an Expand from 1 to 0.
        return full(g, shape, 0, x.dtype)
    if x.const is not None and x.const.numel() == 1 and not dims.is_static(shape):
        return full(g, shape, x.const.item(), x.dtype)
    spelled = [1 if isinstance(size, Dim) and size == own else size for size, own in zip(shape, have)]
    return g.assume_shape(g.op("Expand", x, spelled), shape)


def broadcast(g: NodeBuilder, *values: Value) -> list[Value]:
    shape = dims.broadcast_shapes(*(value.shape for value in values))
    return [expand(g, value, shape) for value in values]


def full(g: NodeBuilder, shape: Sequence[Size], fill: Any, dtype: torch.dtype) -> Value:
    """`fill` is a number or a 0-d tensor."""
    element = g.tensor(fill, dtype)
    if element.const is None:
        return expand(g, element, shape)
    if dims.is_static(shape):
        return g.constant(element.const.expand([int(size) for size in shape]))
    if dtype == torch.bfloat16:
        return g.cast(full(g, shape, g.cast(element, torch.float32), torch.float32), dtype)
    return g.op("ConstantOfShape", list(shape), value_t=element.const.reshape(1))


def concat(g: NodeBuilder, values: Sequence[Value], axis: int) -> Value:
    axis = axis_of(values[0].rank, axis)
    values = [value for value in values if value.shape[axis] != 0] or values[:1]
    return values[0] if len(values) == 1 else g.op("Concat", *values, axis_i=axis)


def stack(g: NodeBuilder, values: Sequence[Value], axis: int) -> Value:
    return concat(g, [unsqueeze(g, value, [axis]) for value in values], axis)


def along(g: NodeBuilder, vector: Value, axis: int | None, rank: int) -> Value:
    """A vector shaped to broadcast along `axis` of a tensor of this rank."""
    return vector if axis is None else unsqueeze(g, vector, range(1, rank - axis))
