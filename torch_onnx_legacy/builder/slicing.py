"""The builder's methods that cut a tensor, index it or pad it, in the form that the opset takes."""

import itertools
import typing
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.arranging import concat, full
from torch_onnx_legacy.builder.computing import arange, clip, scale
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.schemas import INPUTS_SINCE
from torch_onnx_legacy.builder.shape_inference import END
from torch_onnx_legacy.builder.shortcuts import joined_piece
from torch_onnx_legacy.builder.values import Origin, Value, known_ints

_REARRANGING = frozenset("Expand Flatten Gather Reshape Slice Squeeze Transpose Unsqueeze".split())


def split(g: NodeBuilder, x: Value, sizes: Sequence[Size], axis: int) -> list[Value]:
    """`sizes` must add up to the size of `axis`."""
    axis = axis_of(x.rank, axis)
    if len(sizes) == 1:
        return [x]
    starts = list(itertools.accumulate(sizes, initial=0))
    if None not in (pieces := [joined_piece(g, x, axis, *ends) for ends in itertools.pairwise(starts)]):
        return typing.cast(list[Value], pieces)
    if 0 not in sizes and (dims.is_static(sizes) or g.opset >= INPUTS_SINCE["Split"]):
        return list(g.versioned("Split", x, {"split_i": list(sizes)}, axis_i=axis, outputs=len(sizes)))
    return [narrow(g, x, axis, start, size) for start, size in zip(starts, sizes)]


def narrow(g: NodeBuilder, x: Value, axis: int, start: Size, length: Size) -> Value:
    """`length` elements from `start`, which must all exist."""
    axis = axis_of(x.rank, axis)
    if start == 0 and length == x.shape[axis]:
        return x
    dims.assume_at_least(start, 0)
    piece = slice(g, x, axis, start, None if start + length == x.shape[axis] else start + length)
    return piece if piece is x else g.assume_shape(piece, [length if i == axis else None for i in range(x.rank)])


def slice(
    g: NodeBuilder, x: Value, axis: int, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    """Python's `start:end:step` along one axis. A dynamic step must be positive."""
    axis = axis_of(x.rank, axis)
    size, backward = x.shape[axis], isinstance(step, int) and step < 0
    start = (-1 if backward else 0) if start is None else start
    if end is None or (not backward and dims.at_least(end, size)):
        end = -END if backward else END
    if (start, end, step) == (0, END, 1):
        return x
    if step == 1 and (piece := joined_piece(g, x, axis, start, size if end == END else end)) is not None:
        return piece
    if g.opset >= INPUTS_SINCE["Slice"]:
        ends = g.tensor([end])
        return g.op("Slice", x, [start], ends, [axis], None if step == 1 else [step])
    if step == 1 and dims.is_static((start, end)):
        return g.op("Slice", x, starts_i=[start], ends_i=[end], axes_i=[axis])
    return g.op("Gather", x, slice_positions(g, size, start, end, step), axis_i=axis)


def slice_positions(g: NodeBuilder, size: Size, start: Size, end: Size, step: Size) -> Value:
    backward = isinstance(step, int) and step < 0
    low, high = (-1, size - 1) if backward else (0, size)

    def clamped(bound: Size) -> Size:
        if isinstance(bound, int) and abs(bound) >= END // 2:
            return high if bound > 0 else low
        return dims.minimum(dims.maximum(wrap_index(g, bound, size), low), high)

    first, last = clamped(start), clamped(end)
    count = dims.ceil_divide(first - last, -step) if backward else dims.ceil_divide(last - first, step)
    positions = scale(g, arange(g, dims.maximum(count, 0)), step)
    return positions if first == 0 else positions + first


def wrap_index(g: NodeBuilder, index: Any, size: Size) -> Any:
    """A number or a tensor of indices, with the negative ones counted from the end."""
    if isinstance(index, Value):
        index = g.cast(index, torch.int64)
        return index if _is_never_negative(index) else g.op("Where", index < 0, index + size, index)
    if dims.at_least(index, 0):
        return index
    return index + size if dims.at_least(-1, index) else g.as_size(wrap_index(g, g.tensor(index), size))


def gather(g: NodeBuilder, x: Value, axis: int, index: Any) -> Value:
    """`x` indexed along one axis by a number or a tensor, negative ones included."""
    axis = axis_of(x.rank, axis)
    # Tool chains were not shown to take negative indices.
    if g.opset < 11 or g.options.is_narrow or (isinstance(index, int) and isinstance(x.shape[axis], int)):
        index = wrap_index(g, g.tensor(index) if isinstance(index, list) else index, x.shape[axis])
    index = g.tensor(index)
    return g.op("Gather", x, index if index.dtype == torch.int32 else g.cast(index, torch.int64), axis_i=axis)


def pad(
    g: NodeBuilder, x: Value, before: Sequence[Size], after: Sequence[Size], mode: str = "constant", fill: Any = 0
) -> Value:
    """`before` and `after` have an amount, not negative, for each axis. `mode` is constant, reflect or edge."""
    pads = [*before, *after]
    if all(amount == 0 for amount in pads):
        return x
    element = g.tensor(fill, x.dtype)
    fits_attributes = dims.is_static(pads) and x.is_floating and _fits_float32(element)
    if g.opset < INPUTS_SINCE["Pad"] and not fits_attributes:
        for axis, amounts in enumerate(zip(before, after)):
            x = x if amounts == (0, 0) else pad_axis(g, x, axis, *amounts, mode, element)
        return x
    is_zero = element.const is not None and element.const.item() == 0
    return g.versioned("Pad", x, {"pads_i": pads, "value_f": None if is_zero else element}, mode_s=mode)


def pad_axis(g: NodeBuilder, x: Value, axis: int, before: Size, after: Size, mode: str, element: Value) -> Value:
    if mode == "constant":
        shapes = ([*x.shape[:axis], amount, *x.shape[axis + 1 :]] for amount in (before, after))
        head, tail = (full(g, shape, element, x.dtype) for shape in shapes)
        return concat(g, [head, x, tail], axis)
    last = x.shape[axis] - 1
    reads = arange(g, x.shape[axis] + before + after) - before
    reads = last - g.op("Abs", last - g.op("Abs", reads)) if mode == "reflect" else clip(g, reads, 0, last)
    return g.op("Gather", x, reads, axis_i=axis)


def _is_never_negative(index: Value, depth: int = 4) -> bool:
    """It looks through `depth` sums and products, but not those of data, which may overflow."""
    while index.producer and index.producer.op_type in _REARRANGING and index.producer.inputs[0] is not None:
        index = index.producer.inputs[0]
    if index.const is not None:
        return not bool((index.const < 0).any())
    if index.contents is not None:
        return all(dims.at_least(size, 0) for size in index.contents)
    if (node := index.producer) is None:
        return False
    if node.op_type == "Range":
        return [known_ints(value) for value in node.inputs[::2]] == [(0,), (1,)]
    if node.op_type in ("Add", "Cast", "Mul") and index.origin <= Origin.SIZE and index.dtype == torch.int64:
        return depth > 0 and all(_is_never_negative(value, depth - 1) for value in node.inputs)
    return node.op_type in ("NonZero", "ArgMax", "ArgMin")


def _fits_float32(element: Value) -> bool:
    return element.const is not None and (
        element.dtype != torch.float64 or bool(element.const.float() == element.const)
    )
