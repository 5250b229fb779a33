"""A deformable convolution's sampling of an image."""

import functools
import operator
from collections.abc import Sequence

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.coordinates import lined_up
from torch_onnx_legacy.rewrites.algorithms.primitives import where_nan


def as_pointwise(
    g: Builder,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value | None,
    offset_groups: int,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> tuple[Value, Value]:
    """With each tap as a channel of its own, what is left is a pointwise convolution. These are its two operands."""
    batch, channels = x.shape[:2]
    kernel, size = [int(side) for side in weight.shape[2:]], offset.shape[2:]
    taps = kernel[0] * kernel[1]
    shifts = g.reshape(offset, [batch, offset_groups, taps, 2, *size])
    points = []
    for axis, tap in enumerate(torch.ones(kernel).nonzero().T):
        origins = lined_up(g, g.scale(g.arange(size[axis]), strides[axis]), 2, axis)
        regular = origins + g.constant(tap.reshape(-1, 1, 1) * dilations[axis] - pads[axis])
        points.append(g.cast(regular, x.dtype) + g.gather(shifts, 3, axis))
    samples = _bilinear(g, g.reshape(x, [batch, offset_groups, channels // offset_groups, *x.shape[2:]]), *points)
    if mask is not None:
        samples = samples * g.reshape(mask, [batch, offset_groups, taps, *size, 1])
    columns = g.reshape(g.move_axis(samples, -1, 2), [batch, channels * taps, *size])
    return columns, g.reshape(weight, [weight.shape[0], weight.shape[1] * taps, 1, 1])


def _bilinear(g: Builder, x: Value, rows: Value, columns: Value) -> Value:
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


def _whole_and_part(g: Builder, position: Value) -> tuple[Value, Value]:
    """NaN goes to the fraction alone, so that the index stays valid."""
    whole = g.op("Floor", where_nan(position, 0, position))
    return g.cast(whole, torch.int64), position - whole
