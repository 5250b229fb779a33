"""Operators that reshape, repeat or cut a tensor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.shape_inference import reshaped
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering import before_opset_9
from torch_onnx_legacy.lowering.substitutes.table import instead_of, ints

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext

_MOST_COPIES = 64


@instead_of("Identity")
def _identity(g: "GraphContext", x: Value) -> Value | None:
    """A node of its own, which an output needs for its name."""
    if g.has("Reshape"):
        return g.unfolded("Reshape", x, g.tensor(list(x.shape) if dims.is_static(x.shape) else [0] * x.rank))
    if g.has("Mul") and x.dtype == torch.float32:
        return g.unfolded("Mul", x, g.constant(1, x.dtype))
    return g.unfolded("Concat", x, axis=0) if x.rank and g.has("Concat") else None


@instead_of("Flatten")
def _flatten(g: "GraphContext", x: Value, axis: int = 1) -> Value:
    return g.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@instead_of("Squeeze")
def _squeeze(g: "GraphContext", x: Value, axes: Any = None) -> Value | None:
    if axes is None:
        return None
    dropped = {axis % x.rank for axis in g.require_constant(ints(g, axes))}
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@instead_of("Unsqueeze")
def _unsqueeze(g: "GraphContext", x: Value, axes: Any) -> Value:
    shape, added = list(x.shape), g.require_constant(ints(g, axes))
    for axis in sorted(axis % (x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


@instead_of("Reshape")
def _reshape(g: "GraphContext", x: Value, shape: Value, allowzero: int = 0) -> Value | None:
    target = reshaped(x.shape, [x.shape[i] if s == 0 and not allowzero else s for i, s in enumerate(ints(g, shape))])
    if [size for size in x.shape if size != 1] == [size for size in target if size != 1]:
        dropped, added = ([axis for axis, size in enumerate(sizes) if size == 1] for sizes in (x.shape, target))
        return g.unsqueeze(g.squeeze(x, dropped), added)
    for axis in range(x.rank + 1):
        if target == (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])):
            return g.op("Flatten", x, axis_i=axis)
    return None


@instead_of("Transpose")
def _transpose(g: "GraphContext", x: Value, perm: Sequence[int] = ()) -> Value | None:
    order = perm or range(x.rank)[::-1]
    moved = [axis for axis in order if x.shape[axis] != 1]
    return g.reshape(x, [x.shape[axis] for axis in order]) if moved == sorted(moved) else None


@instead_of("Expand")
def _expand_by_product(g: "GraphContext", x: Value, shape: Value) -> Value:
    """One axis at a time, so that the constants stay small."""
    sizes = ints(g, shape)
    x = g.unsqueeze(x, range(len(sizes) - x.rank))
    for axis, size in enumerate(sizes, x.rank - len(sizes)):
        if size != 1 and size != x.shape[axis]:
            ones = g.full([size, *[1] * (x.rank - axis - 1)], 1, x.dtype)
            x = g.unfolded("And" if x.dtype == torch.bool else "Mul", x, ones)
    return x


@instead_of("Expand")
def _expand_by_tile(g: "GraphContext", x: Value, shape: Value) -> Value | None:
    target = dims.broadcast_shapes(x.shape, ints(g, shape))
    x = g.unsqueeze(x, range(len(target) - x.rank))
    if any(own not in (1, size) for own, size in zip(x.shape, target)):
        return None
    return g.unfolded("Tile", x, g.tensor([size if own == 1 else 1 for own, size in zip(x.shape, target)]))


@instead_of("ConstantOfShape")
def _constant_by_expand(g: "GraphContext", shape: Value, value: torch.Tensor | None = None) -> Value | None:
    return before_opset_9.constant_of_shape(g, shape, value) if g.has("Expand") else None


@instead_of("ConstantOfShape")
def _constant_by_tile(g: "GraphContext", shape: Value, value: torch.Tensor | None = None) -> Value:
    element = torch.zeros(1) if value is None else value
    return g.op("Tile", g.constant(element.reshape([1] * int(shape.shape[0]))), shape)


@instead_of("Tile")
def _tile_by_concat(g: "GraphContext", x: Value, repeats: Value) -> Value | None:
    counts = ints(g, repeats)
    if not all(isinstance(count, int) and 0 < count <= _MOST_COPIES for count in counts):
        return None
    for axis, count in enumerate(counts):
        x = g.concat([x] * count, axis)
    return x


@instead_of("Tile")
def _tile_by_expand(g: "GraphContext", x: Value, repeats: Value) -> Value:
    pairs = list(zip(ints(g, repeats), x.shape))
    copies = g.expand(g.unsqueeze(x, range(0, 2 * x.rank, 2)), [size for pair in pairs for size in pair])
    return g.reshape(copies, [count * size for count, size in pairs])


@instead_of("Range")
def _range(g: "GraphContext", start: Value, end: Value, step: Value) -> Value | None:
    if start.is_floating or step.const is None or step.const.item() != 1:
        return None
    ones = g.full([dims.maximum(g.as_size(end) - g.as_size(start), 0)], 1, start.dtype)
    return g.op("CumSum", ones, g.constant(0), exclusive_i=1) + start


@instead_of("Split")
def _split(g: "GraphContext", x: Value, split: Any = None, axis: int = 0, **_: Any) -> list[Value] | None:
    sizes = ints(g, split)
    return sizes and [g.narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@instead_of("Slice")
def _slice(g: "GraphContext", x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    starts, ends, axes, steps = (ints(g, operand) for operand in (starts, ends, axes, steps))
    for axis, start, end, step in zip(axes or range(x.rank), starts, ends, steps or [1] * len(starts)):
        x = g.op("Gather", x, g.slice_positions(x.shape[axis], start, end, step), axis_i=axis % x.rank)
    return x


@instead_of("Pad")
def _pad(g: "GraphContext", x: Value, pads: Any, value: Any = None, mode: str = "constant") -> Value | None:
    amounts, element = ints(g, pads), g.tensor(0 if value is None else value, x.dtype)
    if mode == "wrap" or any(dims.at_least(-1, amount) for amount in amounts):
        return None
    for axis, (before, after) in enumerate(zip(amounts, amounts[x.rank :])):
        x = x if before == after == 0 else g.pad_axis(x, axis, before, after, mode, element)
    return x


@instead_of("DepthToSpace")
def _depth_to_space(g: "GraphContext", x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = x.shape, [blocksize] * 2
    depth = channels // blocksize**2
    split, order = ([depth, *block], [0, 1, 4, 2, 5, 3]) if mode == "CRD" else ([*block, depth], [0, 3, 4, 1, 5, 2])
    blocks = g.transpose(g.reshape(x, [batch, *split, height, width]), order)
    return g.reshape(blocks, [batch, depth, height * blocksize, width * blocksize])
