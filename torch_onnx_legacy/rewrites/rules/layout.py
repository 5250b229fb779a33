"""Rules for the operators that reshape, repeat, cut or pad a tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.shape_inference import reshaped
from torch_onnx_legacy.builder.values import NodeSpec, Value, known_ints
from torch_onnx_legacy.rewrites.operands import fixed_ints, ints
from torch_onnx_legacy.rewrites.table import When, rule

_MOST_COPIES = 64


@rule("Identity")
def _identity(g: Builder, x: Value) -> Value | None:
    """A node of its own, which an output needs for its name."""
    if g.has("Reshape"):
        return g.unfolded("Reshape", x, g.tensor(list(x.shape) if dims.is_static(x.shape) else [0] * x.rank))
    if g.has("Mul") and x.dtype == torch.float32:
        return g.unfolded("Mul", x, g.constant(1, x.dtype))
    return g.unfolded("Concat", x, axis=0) if x.rank and g.has("Concat") else None


@rule("Flatten", When.BEFORE_WIDENING, opsets=(7, 8))
@rule("Flatten")
def _flatten(g: Builder, x: Value, axis: int = 1) -> Value:
    return g.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


rule("Identity", When.OTHER_VERSION)(lambda g, x: x)
rule("Size", When.OTHER_VERSION)(lambda g, x: g.tensor(x.numel))
rule("Transpose", When.OTHER_VERSION)(lambda g, x, perm=(): g.transpose(x, perm or range(x.rank)[::-1]))
rule("Concat", When.OTHER_VERSION)(lambda g, *parts, axis=1: g.concat(parts, axis))


@rule("Shape", When.OTHER_VERSION)
def _shape_of_any_version(g: Builder, x: Value, start: int = 0, end: int | None = None) -> Value:
    return g.tensor(list(x.shape[start:end]), torch.int64) if x.has_rank else g.slice(g.op("Shape", x), 0, start, end)


@rule("Squeeze Unsqueeze", When.OTHER_VERSION)
def _axes_of_any_version(g: Builder, x: Value, axes: Any = None, *, node: NodeSpec) -> Value:
    if not (chosen := g.require_constant(fixed_ints(axes))) and node.op_type == "Squeeze":
        if not x.has_rank or not all(isinstance(size, int) or dims.at_least(size, 2) for size in x.shape):
            return g.op("Squeeze", x)
        chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
    if not x.has_rank and (g.opset >= 11 or min(chosen) >= 0):
        return g.versioned(node.op_type, x, {"axes_i": chosen})
    return (g.squeeze if node.op_type == "Squeeze" else g.unsqueeze)(x, chosen)


@rule("Reshape", When.OTHER_VERSION)
def _reshape_of_any_version(g: Builder, x: Value, shape: Any, allowzero: int = 0) -> Value | None:
    sizes = known_ints(shape) if isinstance(shape, Value) else shape
    if allowzero and sizes is None and not _has_minus_one(shape):
        return None if g.opset >= 14 else _reshape_with_zeros(g, x, shape)
    if allowzero and sizes is not None and (not dims.is_static(sizes) or 0 in sizes):
        return g.reshape(x, sizes)
    if sizes is None or not x.has_rank:
        return g.op("Reshape", x, shape)
    # A 0 copies the axis, and needs no nodes that compute its size.
    spelled = [
        0 if isinstance(size, dims.Dim) and x.shape[axis:][:1] == (size,) else size for axis, size in enumerate(sizes)
    ]
    target = reshaped(x.shape, [x.shape[axis] if size == 0 else size for axis, size in enumerate(spelled)])
    return x if target == x.shape else g.op("Reshape", x, g.tensor(spelled, torch.int64))


def _has_minus_one(shape: Value) -> bool:
    """Then it may not hold a 0 too, and `allowzero` changes nothing."""
    pieces = shape.producer.inputs if shape.producer and shape.producer.op_type == "Concat" else ()
    return any(-1 in (known_ints(piece) or ()) for piece in pieces)


def _reshape_with_zeros(g: Builder, x: Value, shape: Value) -> Value:
    """For a shape that may hold a -1 or zeros. Those axes get the size 1 beside a spare empty one, and then expand."""
    is_zero = g.cast(g.op("Equal", shape, 0), torch.int64)
    spare = 1 - 2 * g.cast(g.cast(g.reduce("ReduceSum", is_zero, [0], True), torch.bool), torch.int64)
    wider = g.op("Reshape", x, g.op("Concat", shape + is_zero, spare, axis_i=0))
    return g.op("Reshape", g.op("Expand", wider, g.op("Concat", 1 - is_zero, [1], axis_i=0)), shape)


@rule("ConstantOfShape", When.OTHER_VERSION)
def _constant_of_known_shape(g: Builder, shape: Value, value: torch.Tensor | None = None) -> Value | None:
    element = torch.zeros(()) if value is None else value.reshape(())
    return None if (sizes := known_ints(shape)) is None else g.full(sizes, g.constant(element), element.dtype)


@rule("Expand", When.OTHER_VERSION)
def _expand_to_known_shape(g: Builder, x: Value, shape: Value) -> Value | None:
    if (sizes := known_ints(shape)) is None:
        return None
    is_needless = len(sizes) <= x.rank and all(size in (1, own) for size, own in zip(sizes[::-1], x.shape[::-1]))
    return x if is_needless else None


@rule("Squeeze")
def _squeeze(g: Builder, x: Value, axes: Any = None) -> Value | None:
    if axes is None:
        return None
    dropped = {axis % x.rank for axis in g.require_constant(ints(g, axes))}
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@rule("Unsqueeze")
def _unsqueeze(g: Builder, x: Value, axes: Any) -> Value:
    shape, added = list(x.shape), g.require_constant(ints(g, axes))
    for axis in sorted(axis % (x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


@rule("Reshape")
def _reshape(g: Builder, x: Value, shape: Value, allowzero: int = 0) -> Value | None:
    target = reshaped(x.shape, [x.shape[i] if s == 0 and not allowzero else s for i, s in enumerate(ints(g, shape))])
    if [size for size in x.shape if size != 1] == [size for size in target if size != 1]:
        dropped, added = ([axis for axis, size in enumerate(sizes) if size == 1] for sizes in (x.shape, target))
        return g.unsqueeze(g.squeeze(x, dropped), added)
    for axis in range(x.rank + 1):
        if target == (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])):
            return g.op("Flatten", x, axis_i=axis)
    return None


@rule("Transpose")
def _transpose(g: Builder, x: Value, perm: Sequence[int] = ()) -> Value | None:
    order = perm or range(x.rank)[::-1]
    moved = [axis for axis in order if x.shape[axis] != 1]
    return g.reshape(x, [x.shape[axis] for axis in order]) if moved == sorted(moved) else None


@rule("Expand")
def _expand_by_product(g: Builder, x: Value, shape: Value) -> Value:
    """One axis at a time, so that the constants stay small."""
    sizes = ints(g, shape)
    x = g.unsqueeze(x, range(len(sizes) - x.rank))
    for axis, size in enumerate(sizes, x.rank - len(sizes)):
        if size != 1 and size != x.shape[axis]:
            ones = g.full([size, *[1] * (x.rank - axis - 1)], 1, x.dtype)
            x = g.unfolded("And" if x.dtype == torch.bool else "Mul", x, ones)
    return x


@rule("Expand", When.ALWAYS, opsets=(7,))
@rule("Expand")
def _expand_by_tile(g: Builder, x: Value, shape: Value) -> Value | None:
    target = dims.broadcast_shapes(x.shape, ints(g, shape))
    x = g.unsqueeze(x, range(len(target) - x.rank))
    if any(own not in (1, size) for own, size in zip(x.shape, target)):
        return None
    return g.unfolded("Tile", x, g.tensor([size if own == 1 else 1 for own, size in zip(x.shape, target)]))


@rule("ConstantOfShape")
def _constant_by_expand(g: Builder, shape: Value, value: torch.Tensor | None = None) -> Value | None:
    if g.opset >= 9 and not g.has("Expand"):
        return None
    return g.op("Expand", g.constant(0.0 if value is None else value.reshape(())), shape)


@rule("ConstantOfShape")
def _constant_by_tile(g: Builder, shape: Value, value: torch.Tensor | None = None) -> Value:
    element = torch.zeros(1) if value is None else value
    return g.op("Tile", g.constant(element.reshape([1] * int(shape.shape[0]))), shape)


@rule("Tile")
def _tile_by_concat(g: Builder, x: Value, repeats: Value) -> Value | None:
    counts = ints(g, repeats)
    if not all(isinstance(count, int) and 0 < count <= _MOST_COPIES for count in counts):
        return None
    for axis, count in enumerate(counts):
        x = g.concat([x] * count, axis)
    return x


@rule("Tile")
def _tile_by_expand(g: Builder, x: Value, repeats: Value) -> Value:
    pairs = list(zip(ints(g, repeats), x.shape))
    copies = g.expand(g.unsqueeze(x, range(0, 2 * x.rank, 2)), [size for pair in pairs for size in pair])
    return g.reshape(copies, [count * size for count, size in pairs])


@rule("Range", When.BEFORE_WIDENING)
def _range_before_opset_11(g: Builder, start: Value, end: Value, step: Value) -> Value | None:
    if g.opset >= 11:
        return None
    count = g.as_size(
        g.cast(g.op("Ceil", g.cast(end - start, torch.float64) / g.cast(step, torch.float64)), torch.int64)
    )
    return g.cast(g.arange(count), start.dtype) * step + start


@rule("Range")
def _range(g: Builder, start: Value, end: Value, step: Value) -> Value | None:
    if start.is_floating or step.const is None or step.const.item() != 1:
        return None
    ones = g.full([dims.maximum(g.as_size(end) - g.as_size(start), 0)], 1, start.dtype)
    return g.op("CumSum", ones, g.constant(0), exclusive_i=1) + start


@rule("Split", When.OTHER_VERSION)
def _split_of_any_version(g: Builder, x: Value, split: Any = None, *, axis: int = 0, node: NodeSpec, **_: int) -> Any:
    if not x.has_rank and (sizes := fixed_ints(split)):
        return (
            list(g.versioned("Split", x, {"split_i": list(sizes)}, axis_i=axis, outputs=node.outputs))
            if node.outputs > 1
            else x
        )
    each, others = (x.shape[axis] + node.outputs - 1) // node.outputs, node.outputs - 1
    return g.split(x, fixed_ints(split) or [*[each] * others, x.shape[axis] - each * others], axis)


@rule("Split")
def _split(g: Builder, x: Value, split: Any = None, axis: int = 0, **_: Any) -> list[Value] | None:
    sizes = ints(g, split)
    return sizes and [g.narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@rule("Slice", When.OTHER_VERSION)
def _slice_of_any_version(
    g: Builder, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None, *, node: NodeSpec
) -> Value | None:
    if min(node.opset or g.opset, g.opset) >= 11:
        if axes is None and isinstance(starts.shape[0], int):  # The rules for a runtime's faults look at the axes.
            return g.op("Slice", x, starts, ends, g.constant(list(range(starts.shape[0])), starts.dtype), steps)
        return None
    (starts, ends), (axes, steps) = (ints(g, starts), ints(g, ends)), map(fixed_ints, (axes, steps))
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        x = g.slice(x, int(axis), start, end, step)
    return x


@rule("Slice", When.ALWAYS, opsets=(10,))
@rule("Slice", fault="slice-inference")
def _slice_with_computed_end(g: Builder, x: Value, *bounds: Any, **_: Any) -> Value | None:
    """With fixed bounds, inference says that a dynamic axis keeps its size, and ONNX Runtime then shares buffers
    between tensors that differ. A computed bound makes it say nothing."""
    if len(bounds) < 3 or not x.has_rank or any(b is None or b.const is None or b.dtype != torch.int64 for b in bounds):
        return None
    starts, ends, axes, *steps = bounds
    if dims.is_static(sizes := [x.shape[axis] for axis in axes.const.tolist()]):
        return None
    computed = g.tensor(sizes) - g.tensor(sizes) + ends
    computed.contents = known_ints(ends)
    return g.plain("Slice", x, starts, computed, axes, *steps)


@rule("Slice")
def _slice(g: Builder, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    starts, ends, axes, steps = (ints(g, operand) for operand in (starts, ends, axes, steps))
    for axis, start, end, step in zip(axes or range(x.rank), starts, ends, steps or [1] * len(starts)):
        x = g.op("Gather", x, g.slice_positions(x.shape[axis], start, end, step), axis_i=axis % x.rank)
    return x


@rule("Pad", When.OTHER_VERSION)
def _pad_of_any_version(
    g: Builder, x: Value, pads: Any = None, value: Any = None, axes: Any = None, *, mode: str, paddings: Any = None
) -> Value | None:
    amounts, is_native = pads if paddings is None else paddings, mode != "wrap" or g.opset >= 19
    value = g.sizes.with_rank(value, 0) if isinstance(value, Value) and value.numel == 1 else value
    if axes is not None:
        given, chosen = ints(g, amounts), [axis % x.rank for axis in g.require_constant(fixed_ints(axes))]
        sides = [dict(zip(chosen, given[half * len(chosen) :])) for half in (0, 1)]
        amounts = [side.get(axis, 0) for side in sides for axis in range(x.rank)]
    known = known_ints(amounts) if isinstance(amounts, Value) else amounts
    if is_native and known is not None and all(dims.at_least(amount, 0) for amount in known):
        return g.pad(x, known[: len(known) // 2], known[len(known) // 2 :], mode, 0 if value is None else value)
    return (
        g.op("Pad", x, amounts, value, mode_s=mode) if is_native and g.opset >= 11 else _pad(g, x, amounts, value, mode)
    )


@rule("Pad")
def _pad(g: Builder, x: Value, pads: Any, value: Any = None, mode: str = "constant") -> Value:
    """A negative amount cuts elements off, which the other end then does not copy."""
    amounts, element = ints(g, pads), g.tensor(0 if value is None else value, x.dtype)
    for axis, both in enumerate(zip(amounts, amounts[x.rank :])):
        (before, after), cuts = (dims.maximum(n, 0) for n in both), [dims.maximum(-n, 0) for n in both]
        if mode != "constant":
            x = g.narrow(x, axis, cuts[0], x.shape[axis] - sum(cuts))
        if mode == "wrap" and (before, after) != (0, 0):
            reads = g.op("Mod", g.arange(x.shape[axis] + before + after) - before, x.shape[axis])
            x = g.op("Gather", x, reads, axis_i=axis)
        elif (before, after) != (0, 0):
            x = g.pad_axis(x, axis, before, after, mode, element)
        if mode == "constant":
            x = g.narrow(x, axis, cuts[0], x.shape[axis] - sum(cuts))
    return x


@rule("DepthToSpace SpaceToDepth", When.OTHER_VERSION)
def _blocks_of_any_version(g: Builder, x: Value, blocksize: int, mode: str = "DCR", *, node: NodeSpec) -> Value | None:
    since, rearrange = (11, _depth_to_space) if node.op_type == "DepthToSpace" else (28, _space_to_depth)
    return rearrange(g, x, blocksize, mode) if mode == "CRD" and g.opset < since else None


@rule("SpaceToDepth")
def _space_to_depth(g: Builder, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = g.reshape(x, [batch, channels, height, blocksize, width, blocksize])
    moved = g.transpose(blocks, [0, 1, 3, 5, 2, 4] if mode == "CRD" else [0, 3, 5, 1, 2, 4])
    return g.reshape(moved, [batch, channels * blocksize**2, height, width])


@rule("DepthToSpace")
def _depth_to_space(g: Builder, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = x.shape, [blocksize] * 2
    depth = channels // blocksize**2
    split, order = ([depth, *block], [0, 1, 4, 2, 5, 3]) if mode == "CRD" else ([*block, depth], [0, 3, 4, 1, 5, 2])
    blocks = g.transpose(g.reshape(x, [batch, *split, height, width]), order)
    return g.reshape(blocks, [batch, depth, height * blocksize, width * blocksize])
