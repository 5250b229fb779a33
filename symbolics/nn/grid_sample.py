"""`F.grid_sample` and `F.affine_grid`."""

import functools
import itertools
import operator

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype

from .interpolate import tap_weights
from .sliding_windows import has_native_layers, is_within

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")
_FAR_OUTSIDE = 16.0  # No neighbour of such a point lies in the image, however small that is.


@symbolic("aten::grid_sampler", "aten::grid_sampler_2d", "aten::grid_sampler_3d")
@parse_args("v", "v", "i", "i", "b")
def grid_sample(g: GraphContext, x: Value, grid: Value, mode_code: int, padding_code: int, align: bool) -> Value:
    """`F.grid_sample`. Below opset 16 (20 in 3D) it takes 4 Gather nodes for bilinear, 8 in 3D, and 16 for bicubic."""
    mode, padding = _MODES[mode_code], _PADDINGS[padding_code]
    # ONNX Runtime rounds before it reflects, and PyTorch afterwards.
    if (
        not g.has("GridSample")
        or g.opset < (16 if x.rank == 4 else 20)
        or not has_native_layers(x)
        or (mode, padding) == ("nearest", "reflection")
    ):
        wide = (g.cast(item, compute_dtype(x.dtype)) for item in (x, grid))
        return g.cast(_gather_samples(g, *wide, mode=mode, padding=padding, align=align), x.dtype)
    points = grid
    if padding != "reflection":  # ONNX Runtime misplaces huge coordinates, as a division by a depth of 0 gives them.
        points = g.clip(grid, -_FAR_OUTSIDE, _FAR_OUTSIDE)
    name = mode if g.opset >= 20 or mode == "nearest" else f"bi{mode}"
    result = g.op("GridSample", x, points, mode_s=name, padding_mode_s=padding, align_corners_i=align)
    result = g.assume_shape(result, [*x.shape[:2], *grid.shape[1:-1]])
    if x.rank == 4 and padding == "zeros" and mode != "nearest":  # In PyTorch a point that is not finite gives NaN.
        result = result + g.unsqueeze(g.reduce("ReduceSum", grid - grid, [-1]), [1])
    return result


def _gather_samples(g: GraphContext, x: Value, grid: Value, *, mode: str, padding: str, align: bool) -> Value:
    # All images' pixels are rows of one table, so that a plain Gather reads all channels. Zero padding is a frame.
    batch, channels, *sizes = x.shape
    frame = [0, 0] + [int(padding == "zeros")] * len(sizes)
    pixels = g.move_axis(g.pad(x, frame, frame), 1, -1)
    table = g.reshape(pixels, [dims.product(pixels.shape[:-1]), channels])
    strides = [dims.product(pixels.shape[axis + 1 : -1]) for axis in range(x.rank - 1)]
    images = g.unsqueeze(g.arange(batch) * strides[0], range(1, x.rank - 1))
    if x.rank == 5 and padding == "zeros":  # In 3D a point that is not finite gives 0.
        grid = g.op("Where", g.op("Abs", grid) < _FAR_OUTSIDE, grid, _FAR_OUTSIDE)
    by_axis = []
    for axis, size in enumerate(sizes):
        taps = _taps(g, g.gather(grid, -1, len(sizes) - 1 - axis), size, mode, padding, align)
        offsets = [(g.scale(place, strides[axis + 1]), weight) for place, weight in taps]
        by_axis.append(offsets if axis else [(offset + images, weight) for offset, weight in offsets])
    terms = []
    for corner in itertools.product(*by_axis):
        places, weights = zip(*corner)
        term = g.op("Gather", table, functools.reduce(operator.add, places), axis_i=0)
        terms.append(term if mode == "nearest" else term * g.unsqueeze(functools.reduce(operator.mul, weights), [-1]))
    total = g.assume_shape(functools.reduce(operator.add, terms), [batch, *grid.shape[1:-1], channels])
    return g.move_axis(total, -1, 1)


def _taps(
    g: GraphContext, coordinates: Value, size: Size, mode: str, padding: str, align: bool
) -> list[tuple[Value, Value | None]]:
    """Along one axis, each neighbour's index and weight."""
    last = g.tensor(size - 1, coordinates.dtype)
    places = (coordinates + 1) * (last / 2) if align else (coordinates + 1) * ((last + 1) / 2) - 0.5
    if mode != "cubic" and padding != "zeros":  # Bicubic sampling pads each neighbour, and the others the point.
        places = _bring_inside(g, places, last, padding == "reflection", align)
    taps: list[tuple[Value, Value | None]] = [(g.op("Round", places), None)]
    if mode != "nearest":
        below = g.op("Floor", places)
        taps = [(below + shift if shift else below, w) for shift, w in tap_weights(mode, places - below).items()]

    def index(place: Value) -> Value:
        if padding == "zeros":
            return g.cast(g.op("Where", is_within(place, size), place + 1, 0), torch.int64)
        return g.cast(_bring_inside(g, place, last, padding == "reflection" and mode == "cubic", align), torch.int64)

    return [(index(place), weight) for place, weight in taps]


def _bring_inside(g: GraphContext, places: Value, last: Value, reflect: bool, align: bool) -> Value:
    if reflect:
        period = last * 2 if align else (last + 1) * 2
        distance = g.op("Abs", places if align else places + 0.5)
        rest = distance - g.op("Floor", distance / period) * period
        places = g.op("Min", rest, period - rest)
        places = places if align else places - 0.5
    # Not Clip: a NaN, which an aligned axis of one pixel gives too, must become an index that exists.
    return g.op("Min", g.op("Where", places > 0, places, 0), last)


@symbolic("aten::affine_grid_generator")
@parse_args("v", "none", "b")
def affine_grid(g: GraphContext, theta: Value, shape: list[Size], align: bool) -> Value:
    # One MatMul at every opset: AffineGrid's definition differs from PyTorch's on an axis of one pixel.
    sizes, dtype = shape[2:], compute_dtype(theta.dtype)
    columns = [g.full(sizes, 1, dtype)]
    for axis, size in enumerate(sizes):
        span = g.tensor(dims.maximum(size - 1, 1) if align else size, dtype)
        centres = g.cast(g.arange(size) * 2 - (size - 1), dtype) / span
        columns.insert(0, g.expand(g.unsqueeze(centres, range(1, len(sizes) - axis)), sizes))
    points = g.reshape(g.stack(columns, -1), [dims.product(sizes), len(columns)])
    moved = g.op("MatMul", points, g.swap_axes(g.cast(theta, dtype), 1, 2))
    return g.cast(g.reshape(moved, [theta.shape[0], *sizes, len(sizes)]), theta.dtype)
