"""Reads a tensor between its elements, with Gather: along one axis, or at the points of a grid."""

import functools
import itertools
import operator

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import is_within

FAR_OUTSIDE = 16.0  # No neighbour of such a point lies in the image, however small that is.
_CUBIC_A = -0.75


def sampled(g: Builder, x: Value, axis: int, positions: Value, mode: str, a: float = _CUBIC_A) -> Value:
    """`x` at a vector of positions along `axis`. Beyond its ends, its first and last elements repeat."""
    below = g.op("Floor", positions)
    t = g.unsqueeze(positions - below, range(1, x.rank - axis))
    terms = [
        g.op("Gather", x, g.clip(g.cast(below, torch.int64) + shift, 0, x.shape[axis] - 1), axis_i=axis) * weight
        for shift, weight in _tap_weights(mode, t, a).items()
    ]
    return functools.reduce(operator.add, terms)


def _tap_weights(mode: str, t: Value, a: float = _CUBIC_A) -> dict[int, Value]:
    """For a point that lies `t` behind an element, the neighbours' weights by their offset from that element."""
    if mode == "linear":
        return {0: 1 - t, 1: t}
    return {-1: _far(t + 1, a), 0: _near(t, a), 1: _near(1 - t, a), 2: _far(2 - t, a)}


def cubic(g: Builder, t: Value, a: float) -> Value:
    """Keys' cubic kernel within a distance of two."""
    return g.op("Where", t < 1, _near(t, a), _far(t, a))


def _near(t: Value, a: float) -> Value:
    return ((a + 2) * t - (a + 3)) * t * t + 1


def _far(t: Value, a: float) -> Value:
    return a * (((t - 5) * t + 8) * t - 4)


def grid_samples(g: Builder, x: Value, grid: Value, *, mode: str, padding: str, align: bool) -> Value:
    # All images' pixels are rows of one table, so that a plain Gather reads all channels. Zero padding is a frame.
    batch, channels, *sizes = x.shape
    frame = [0, 0] + [int(padding == "zeros")] * len(sizes)
    pixels = g.move_axis(g.pad(x, frame, frame), 1, -1)
    table = g.reshape(pixels, [dims.product(pixels.shape[:-1]), channels])
    strides = [dims.product(pixels.shape[axis + 1 : -1]) for axis in range(x.rank - 1)]
    images = g.unsqueeze(g.arange(batch) * strides[0], range(1, x.rank - 1))
    if x.rank == 5 and padding == "zeros" and g.options.assume_finite:
        grid = g.clip(grid, -FAR_OUTSIDE, FAR_OUTSIDE)
    elif x.rank == 5 and padding == "zeros":  # In 3D a point that is not finite gives 0.
        grid = g.op("Where", g.op("Abs", grid) < FAR_OUTSIDE, grid, FAR_OUTSIDE)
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
    g: Builder, coordinates: Value, size: Size, mode: str, padding: str, align: bool
) -> list[tuple[Value, Value | None]]:
    """Along one axis, each neighbour's index and weight."""
    last = g.tensor(size - 1, coordinates.dtype)
    places = (coordinates + 1) * (last / 2) if align else (coordinates + 1) * ((last + 1) / 2) - 0.5
    if mode != "cubic" and padding != "zeros":  # Bicubic sampling pads each neighbour, and the others the point.
        places = _bring_inside(g, places, last, padding == "reflection", align)
    taps: list[tuple[Value, Value | None]] = [(g.op("Round", places), None)]
    if mode != "nearest":
        below = g.op("Floor", places)
        taps = [(below + shift if shift else below, w) for shift, w in _tap_weights(mode, places - below).items()]

    def index(place: Value) -> Value:
        if padding == "zeros" and g.options.assume_finite:
            return g.cast(g.clip(place + 1, 0, size + 1), torch.int64)
        if padding == "zeros":
            return g.cast(g.op("Where", is_within(place, size), place + 1, 0), torch.int64)
        return g.cast(_bring_inside(g, place, last, padding == "reflection" and mode == "cubic", align), torch.int64)

    return [(index(place), weight) for place, weight in taps]


def _bring_inside(g: Builder, places: Value, last: Value, reflect: bool, align: bool) -> Value:
    if reflect:
        period = last * 2 if align else (last + 1) * 2
        distance = g.op("Abs", places if align else places + 0.5)
        rest = distance - g.op("Floor", distance / period) * period
        places = g.op("Min", rest, period - rest)
        places = places if align else places - 0.5
    if g.options.assume_finite and (not (reflect and align) or (last.const is not None and last.const > 0)):
        return g.clip(places, 0, last)
    # Not Clip: a NaN, which an aligned axis of one pixel gives too, must become an index that exists.
    return g.op("Min", g.op("Where", places > 0, places, 0), last)
