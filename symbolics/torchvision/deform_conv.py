"""torchvision's deformable convolution."""

import functools
import operator

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic

from ..indexing.coordinates import lined_up


@symbolic("torchvision::deform_conv2d")
@parse_args("v", "v", "v", "v", "v", *"iiiiiiii", "b")
def deform_conv2d(
    g: GraphContext,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    """Takes memory for a few copies of the input for each element of the kernel."""
    # Not DeformConv from opset 19: in ONNX Runtime an infinite input makes NaN of outputs that do not read it.
    batch, channels = x.shape[:2]
    kernel, size = [int(side) for side in weight.shape[2:]], offset.shape[2:]
    strides, pads, dilations = [stride_h, stride_w], [pad_h, pad_w], [dilation_h, dilation_w]
    taps = kernel[0] * kernel[1]
    shifts = g.reshape(offset, [batch, offset_groups, taps, 2, *size])
    points = []
    for axis, tap in enumerate(torch.unravel_index(torch.arange(taps), kernel)):
        origins = lined_up(g, g.scale(g.arange(size[axis]), strides[axis]), 2, axis)
        regular = origins + g.constant(tap.reshape(-1, 1, 1) * dilations[axis] - pads[axis])
        points.append(g.cast(regular, x.dtype) + g.gather(shifts, 3, axis))
    samples = _bilinear(g, g.reshape(x, [batch, offset_groups, channels // offset_groups, *x.shape[2:]]), *points)
    if use_mask:
        samples = samples * g.reshape(mask, [batch, offset_groups, taps, *size, 1])
    # With each tap as a channel of its own, what is left is a pointwise convolution.
    columns = g.reshape(g.move_axis(samples, -1, 2), [batch, channels * taps, *size])
    pointwise = g.reshape(weight, [weight.shape[0], weight.shape[1] * taps, 1, 1])
    return g.call("aten::conv2d", columns, pointwise, bias, [1, 1], [0, 0], [1, 1], groups)


def _bilinear(g: GraphContext, x: Value, rows: Value, columns: Value) -> Value:
    """Reads `x`, [N, G, C, H, W] amid zeros, at points [N, G, taps, h, w]. The channels come last."""
    batch, groups, channels, height, width = x.shape
    # A border of two zeros before and one after holds all four neighbours of every point, once far ones are moved.
    padded = g.pad(g.move_axis(x, 2, -1), [0, 0, 2, 2, 0], [0, 0, 1, 1, 0])
    line, plane = width + 3, (height + 3) * (width + 3)
    pixels = g.reshape(padded, [batch * groups * plane, channels])
    is_far = (rows <= -1) | (rows >= height) | (columns <= -1) | (columns >= width)
    (top, down), (left, across) = (_whole_and_part(g, g.op("Where", is_far, -2, p)) for p in (rows, columns))
    planes = g.reshape(g.arange(batch * groups), [batch, groups, 1, 1, 1])
    first = planes * plane + (2 * line + 2) + top * line + left
    terms = [
        g.op("Gather", pixels, first + (row * line + column)) * g.unsqueeze(vertical * horizontal, [5])
        for row, vertical in enumerate((1 - down, down))
        for column, horizontal in enumerate((1 - across, across))
    ]
    return functools.reduce(operator.add, terms)


def _whole_and_part(g: GraphContext, position: Value) -> tuple[Value, Value]:
    """NaN goes to the fraction alone, so that the index stays valid."""
    whole = g.op("Floor", g.op("Where", g.op("IsNaN", position), 0, position))
    return g.cast(whole, torch.int64), position - whole
