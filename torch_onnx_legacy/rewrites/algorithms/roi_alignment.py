"""RoiAlign with the half-pixel shift, which the operator has only from opset 16."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.scatter_reductions import scatter_along


def align(g: Builder, x: Value, images: Value, boxes: Value, size: Sequence[int], ratio: int, **more: Any) -> Value:
    sizes = {"output_height_i": size[0], "output_width_i": size[1]}
    pooled = g.op("RoiAlign", x, boxes, images, sampling_ratio_i=max(ratio, 0), **sizes, **more)
    return g.assume_shape(pooled, [boxes.shape[0], x.shape[1], *size])


def align_half_pixel(g: Builder, x: Value, images: Value, boxes: Value, height: int, width: int, ratio: int) -> Value:
    # This RoiAlign widens every box to one pixel, as only aligned=False does. The boxes that it widens are done again.
    boxes = boxes - 0.5
    pooled = align(g, x, images, boxes, (height, width), ratio)
    starts, ends = g.split(boxes, [2, 2], 1)
    extents = ends - starts
    thin = g.squeeze(g.op("NonZero", (g.gather(extents, 1, 0) < 1) | (g.gather(extents, 1, 1) < 1)), [0])
    images, starts, extents = (g.op("Gather", part, thin) for part in (images, starts, extents))
    bins = extents / g.constant([width, height], x.dtype)
    if ratio > 0:
        again = _by_samples(g, x, images, starts, bins, (height, width), ratio)
    else:
        again = _by_bins(g, x, images, starts, bins, (height, width))
    return scatter_along(g, pooled, 0, thin, again)


def _cells(g: Builder, size: Sequence[int], dtype: torch.dtype) -> Value:
    """The (column, row) of each cell of a grid, row by row."""
    return g.constant([[column, row] for row in range(size[0]) for column in range(size[1])], dtype)


def _one_value_each(g: Builder, x: Value, images: Value, starts: Value, ends: Value) -> Value:
    """Adaptive averages, [regions, ..., channels], over boxes whose corners are [regions, ..., 2]."""
    grid = starts.shape[:-1]
    images = g.flatten(g.expand(g.unsqueeze(images, range(1, len(grid))), grid))
    pooled = align(g, x, images, g.reshape(g.concat([starts, ends], -1), [images.numel, 4]), (1, 1), 0)
    return g.reshape(pooled, [*grid, x.shape[1]])


def _as_maps(g: Builder, values: Value, size: Sequence[int]) -> Value:
    return g.reshape(g.swap_axes(values, 1, 2), [values.shape[0], values.shape[2], *size])


def _by_samples(
    g: Builder, x: Value, images: Value, starts: Value, bins: Value, size: Sequence[int], ratio: int
) -> Value:
    """Each sample from a box of its own. One of no extent is widened to a pixel, and read half a pixel further on."""
    starts, bins = (g.unsqueeze(part, [1, 2]) for part in (starts, bins))
    corners = starts + g.unsqueeze(_cells(g, size, x.dtype), [1]) * bins
    points = corners + (_cells(g, (ratio, ratio), x.dtype) + 0.5) * bins / ratio - 0.5
    samples = _one_value_each(g, x, images, points, points)
    return _as_maps(g, g.reduce("ReduceSum", samples, [2]) / ratio**2, size)


def _by_bins(g: Builder, x: Value, images: Value, starts: Value, bins: Value, size: Sequence[int]) -> Value:
    """Each bin from a box of its own. Along an axis where it has one sample, it may as well be one pixel wide."""
    starts, bins = (g.unsqueeze(part, [1]) for part in (starts, bins))
    corners, is_wide = starts + _cells(g, size, x.dtype) * bins, bins > 1
    low = g.op("Where", is_wide, corners, corners + bins * 0.5 - 0.5)
    high = corners + bins
    # The number of samples is the ceiling of high - low, which rounding must not move past a whole number.
    excess = g.op("Ceil", high - corners) - g.op("Ceil", bins)
    high = high - excess * (g.op("Abs", corners) + bins) * (2 * torch.finfo(x.dtype).eps)
    values = _one_value_each(g, x, images, low, g.op("Where", is_wide, high, low))
    across, down = g.split(bins, [1, 1], 2)
    return _as_maps(g, g.op("Where", (across > 0) & (down > 0), values, 0), size)
