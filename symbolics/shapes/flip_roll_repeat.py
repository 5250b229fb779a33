"""Copies that reorder or repeat elements."""

import functools

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.schemas import INPUTS_SINCE
from torch_onnx_legacy.builder.shape_inference import END
from torch_onnx_legacy.rewrites.algorithms.stable_sort import owners
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic


@symbolic("aten::flip")
@parse_args("v", "is")
def flip(g: GraphContext, x: Value, axes: list[int]) -> Value:
    if len(axes) > 1 and g.opset >= INPUTS_SINCE["Slice"] and not g.options.is_restricted:
        backward, axes = [-1] * len(axes), [axis_of(x.rank, axis) for axis in axes]
        return g.assume_shape(g.op("Slice", x, backward, g.constant([-END] * len(axes)), axes, backward), x.shape)
    for axis in axes if x.rank else ():
        x = g.assume_shape(g.slice(x, axis, step=-1), x.shape)
    return x


symbolic("aten::flipud")(functools.partial(flip, axes=[0]))
symbolic("aten::fliplr")(functools.partial(flip, axes=[1]))


@symbolic("aten::rot90")
@parse_args("v", "i", "is")
def rot90(g: GraphContext, x: Value, turns: int, axes: list[int]) -> Value:
    flipped = flip(g, x, [[], axes[1:], axes, axes[:1]][turns % 4])
    return g.swap_axes(flipped, *axes) if turns % 2 else flipped


@symbolic("aten::roll")
@parse_args("v", "none", "is")
def roll(g: GraphContext, x: Value, shifts: list[Size], axes: list[int] | None = None) -> Value:
    if not axes:
        return g.reshape(roll(g, g.flatten(x), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes if x.rank else ()):
        size = x.shape[axis]
        fits = dims.at_least(size, shift) and dims.at_least(size, -shift)
        cut = -shift if fits else -shift % dims.maximum(size, 1)
        if cut != 0:
            x = g.assume_shape(g.concat([g.slice(x, axis, cut, None), g.slice(x, axis, None, cut)], axis), x.shape)
    return x


@symbolic("aten::repeat", "aten::tile")
def repeat(g: GraphContext, x: Value, counts: list[Size]) -> Value:
    x, counts = g.unsqueeze(x, range(len(counts) - x.rank)), [1] * (x.rank - len(counts)) + counts
    for axis, count in enumerate(counts):
        if dims.at_least(x.shape[axis], 1):
            dims.assume_at_least(count, 0)
        else:  # PyTorch repeats an empty axis a negative number of times too.
            counts[axis] = dims.maximum(count, 0)
    return x if all(count == 1 for count in counts) else g.op("Tile", x, counts)


@symbolic("aten::repeat_interleave.Tensor")
def repeated_positions(g: GraphContext, counts: Value, *, output_size: Size | None = None) -> Value:
    return g.cast(owners(g, counts, output_size), counts.dtype)


@symbolic("aten::repeat_interleave")
@parse_args("v", "none", "i")
def repeat_interleave(
    g: GraphContext, x: Value, counts: Size | Value, dim: int | None = None, *, output_size: Size | None = None
) -> Value:
    x, axis = (g.flatten(x), 0) if dim is None else (x, axis_of(x.rank, dim))
    if isinstance(counts, Value) and counts.numel != 1:
        if counts.const is not None:
            return g.gather(x, axis, g.constant(torch.repeat_interleave(counts.const)))
        return g.op("Gather", x, owners(g, g.expand(counts, [x.shape[axis]]), output_size), axis_i=axis)
    count = g.as_size(counts) if isinstance(counts, Value) else counts
    if count == 1:
        return x
    repeated = g.expand(g.unsqueeze(x, [axis + 1]), [*x.shape[: axis + 1], count, *x.shape[axis + 1 :]])
    return g.flatten(repeated, axis, axis + 1)


def _regroup(g: GraphContext, x: Value, parts: list[Size], order: list[int], merged: list[Size]) -> Value:
    """Split the last three axes into `parts`, put those in `order`, and merge them."""
    batch = x.shape[:-3]
    moved = g.transpose(g.reshape(x, [*batch, *parts]), [*range(len(batch)), *(len(batch) + axis for axis in order)])
    return g.reshape(moved, [*batch, *merged])


@symbolic("aten::pixel_shuffle")
@parse_args("v", "i")
def pixel_shuffle(g: GraphContext, x: Value, factor: int) -> Value:
    channels, height, width = x.shape[-3] // factor**2, *x.shape[-2:]
    merged = [channels, height * factor, width * factor]
    if g.opset >= 11 and g.has("DepthToSpace") and x.rank == 4 and x.is_floating:
        return g.assume_shape(g.op("DepthToSpace", x, blocksize_i=factor, mode_s="CRD"), [x.shape[0], *merged])
    return _regroup(g, x, [channels, factor, factor, height, width], [0, 3, 1, 4, 2], merged)


@symbolic("aten::pixel_unshuffle")
@parse_args("v", "i")
def pixel_unshuffle(g: GraphContext, x: Value, factor: int) -> Value:
    channels, height, width = x.shape[-3], x.shape[-2] // factor, x.shape[-1] // factor
    parts = [channels, height, factor, width, factor]
    return _regroup(g, x, parts, [0, 2, 4, 1, 3], [channels * factor**2, height, width])


@symbolic("aten::channel_shuffle", "aten::native_channel_shuffle")
def channel_shuffle(g: GraphContext, x: Value, groups: Size) -> Value:
    grouped = g.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return g.reshape(g.swap_axes(grouped, 1, 2), x.shape)
