"""Pooling layers: ONNX's own where they are exact, and otherwise reductions over gathered windows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import (
    Slide,
    gather_or_fill,
    has_native_layers,
    is_within,
    outer,
    per_axis,
    slides,
    sum_along,
    window_attributes,
    with_batch_axis,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype, limits


def _pool(name: str, counts: Sequence[int] = (1, 2, 3)) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers the 1D, 2D and 3D operators. The function always gets an input with a batch axis."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for count in counts:
            batched = functools.partial(with_batch_axis, function, count + 2)
            symbolic(f"aten::{name.format(count)}")(functools.update_wrapper(batched, function))
        return function

    return register


def _slides(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[Slide]:
    axes = slides(x.shape[2:], kernel, stride, padding, dilation)
    # As in `F.avg_pool2d(x, x.shape[2:])`, which has one window at every size.
    axes = [dataclasses.replace(a, stride=1) if _covers(a) and not isinstance(a.size, int) else a for a in axes]
    return [axis.in_ceil_mode() for axis in axes] if ceil_mode else axes


def _covers(axis: Slide) -> bool:
    return axis.width == axis.size and (axis.before, axis.after, axis.dilation) == (0, 0, 1)


def _fit_attributes(axes: Sequence[Slide]) -> bool:
    return all(dims.is_static((a.width, a.stride, a.before, a.after, a.dilation)) for a in axes)


def _native_max_pool(g: GraphContext, x: Value, axes: list[Slide]) -> Value:
    if any(axis.after >= axis.width for axis in axes):  # ONNX Runtime rejects such pads.
        x = g.pad(x, [0, 0, *(a.before for a in axes)], [0, 0, *(a.after for a in axes)], fill=limits(x.dtype)[0])
        axes = [dataclasses.replace(axis, before=0, after=0) for axis in axes]
    dilations = [axis.dilation for axis in axes]
    return g.op("MaxPool", x, **window_attributes(axes), dilations_i=None if set(dilations) == {1} else dilations)


def _is_finite(g: GraphContext, x: Value) -> bool:
    """Whether MaxPool reads `x` as PyTorch does: it may drop a NaN, and gives a finite number for a window of -inf."""
    return has_native_layers(x) and not g.may_be_nan(x) and not g.may_be_infinite(x)


@_pool("max_pool{}d")
def max_pool(g: GraphContext, x: Value, *window: Any) -> Value:
    axes = _slides(x, *window)
    if x.is_floating and _fit_attributes(axes) and (g.opset >= 10 or all(axis.dilation == 1 for axis in axes)):
        return _native_max_pool(g, x, axes)
    if has_native_layers(x) and all(map(_covers, axes)):
        return g.op("GlobalMaxPool", x)
    return max_pool_with_indices(g, x, *window)[0]


@_pool("max_pool{}d_with_indices")
def max_pool_with_indices(g: GraphContext, x: Value, *window: Any) -> tuple[Value, Value]:
    """Without `assume_finite`, takes as much memory as the result for each element of the kernel."""
    tables, sizes, axes = [], x.shape[2:], _slides(x, *window)
    is_plain = _fit_attributes(axes) and all(axis.after < axis.width and axis.dilation == 1 for axis in axes)
    if is_plain and _is_finite(g, x) and g.has("Mod") and not g.options.is_restricted:
        places = g.op("MaxPool", x, **window_attributes(axes), outputs=2)[1]  # They count on through the channels.
        return _native_max_pool(g, x, axes), g.op("Mod", places, dims.product(sizes))
    for index, axis in enumerate(axes, 2):
        positions = axis.positions(g)
        if not axis.before == axis.after == 0:
            # A tap in the padding repeats the window's first real one, which changes neither maximum nor index.
            starts = g.narrow(positions, 0, 0, 1)
            first = g.op("Where", starts < 0, g.op("Mod", starts, axis.dilation), starts)
            positions = g.op("Where", is_within(positions, axis.size), positions, first)
        if axis.dilation != 1 and axis.before != 0:  # Such a window can step over the whole input.
            after = [axis.dilation if other == index else 0 for other in range(x.rank)]
            x = g.pad(x, [0] * x.rank, after, fill=limits(x.dtype)[0])
        tables.append(positions)
    return _peaks(g, x, tables, sizes)


def _peaks(g: GraphContext, x: Value, tables: list[Value], sizes: Sequence[Size]) -> tuple[Value, Value]:
    for index, table in enumerate(tables):
        x = g.op("Gather", x, table, axis_i=2 + 2 * index)
    places = outer(g, "Add", [g.scale(table, dims.product(sizes[i + 1 :])) for i, table in enumerate(tables)])
    return _pick_peaks(g, x, places, dims.product(sizes))


def _pick_peaks(g: GraphContext, x: Value, places: Value, area: Size) -> tuple[Value, Value]:
    """Each window's maximum, and its place in the flattened image: that of the last NaN, or else of the first peak.

    `x` is [N, C, taps, windows, taps, windows, ...].
    """
    taps = list(range(2, x.rank, 2))
    peaks = g.call("aten::amax", x, taps, True)
    ranks = g.op("Where", x < peaks, area, places)
    if g.may_be_nan(x):
        best = g.reduce("ReduceMin", g.op("Where", g.op("IsNaN", x), -1 - places, ranks), taps)
        return g.squeeze(peaks, taps), g.op("Where", best < 0, -1 - best, best)
    return g.squeeze(peaks, taps), g.reduce("ReduceMin", ranks, taps)


@_pool("fractional_max_pool{}d", (2, 3))
def fractional_max_pool(
    g: GraphContext, x: Value, kernel: list[Size], counts: list[Size], samples: Value
) -> tuple[Value, Value]:
    sizes, places = x.shape[2:], g.constant(0)
    for axis, (size, width, count) in enumerate(zip(sizes, kernel, counts)):
        sample = g.narrow(samples, 2, 1 - axis if len(sizes) == 2 else axis, 1)  # In 2D the width's comes first.
        step = g.tensor(size - width, x.dtype) / g.tensor(dims.maximum(count - 1, 1), x.dtype)
        windows = g.arange(count)
        starts = g.cast((g.cast(windows, x.dtype) + sample) * step, torch.int64) - g.cast(sample * step, torch.int64)
        starts = g.op("Where", windows < count - 1, starts, size - width)
        table = g.unsqueeze(starts, [2]) + g.unsqueeze(g.arange(width), [1])
        later = range(4 + 2 * axis, 2 + 2 * len(sizes))
        places = places * size + g.unsqueeze(table, [*range(2, 2 + 2 * axis), *later])
    taps = g.call("aten::gather", g.flatten(x, 2), 2, g.flatten(places, 2))
    return _pick_peaks(g, g.reshape(taps, places.shape), places, dims.product(sizes))


@_pool("max_unpool{}d", (2, 3))
def max_unpool(g: GraphContext, x: Value, indices: Value, sizes: list[Size], *_: Any) -> Value:
    planes = x.shape[:2]
    places, values = (g.reshape(item, [*planes, dims.product(x.shape[2:])]) for item in (indices, x))
    zeros = g.full([*planes, dims.product(sizes)], 0, x.dtype)
    return g.reshape(g.op("ScatterElements", zeros, places, values, axis_i=2), [*planes, *sizes])


@_pool("avg_pool{}d")
def avg_pool(
    g: GraphContext,
    x: Value,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_padding: bool,
    divisor: Size | None = None,
) -> Value:
    axes = _slides(x, kernel, stride, padding, [1], ceil_mode)
    if has_native_layers(x) and _fit_attributes(axes):
        if divisor is None:
            return _native_avg_pool(g, x, axes, count_padding)
        mean = g.op("AveragePool", x, **window_attributes(axes), count_include_pad_i=1)
        return g.scale(mean, g.call("number::truediv", dims.product(axis.width for axis in axes), divisor))
    if has_native_layers(x) and divisor is None and all(map(_covers, axes)):
        return g.op("GlobalAveragePool", x)
    tables = [axis.positions(g) for axis in axes]
    inside = [is_within(table, axis.size) for table, axis in zip(tables, axes)]
    counted = [table < axis.size + axis.before for table, axis in zip(tables, axes)] if count_padding else inside
    return _window_means(g, x, tables, inside, _tap_counts(g, counted) if divisor is None else divisor)


def _native_avg_pool(g: GraphContext, x: Value, axes: list[Slide], count_padding: bool) -> Value:
    padding = [0, 0, *(axis.before for axis in axes)]
    if count_padding and any(axis.after != axis.before for axis in axes):  # What `ceil_mode` adds never counts.
        if any(padding) and dims.is_static(x.shape[2:]):  # NPUs and ncnn misread a pool that pads only its far ends.
            return _rescaled_avg_pool(g, x, axes)
        x, count_padding = g.pad(x, padding, padding), False
        axes = [dataclasses.replace(axis, before=0, after=axis.after - axis.before) for axis in axes]
    return g.op("AveragePool", x, **window_attributes(axes), count_include_pad_i=count_padding and any(padding))


def _rescaled_avg_pool(g: GraphContext, x: Value, axes: list[Slide]) -> Value:
    """The mean over all padding, with a factor for the last windows, which have fewer elements that count."""
    padded = g.pad(x, [0, 0, *(axis.before for axis in axes)], [0, 0, *(axis.after for axis in axes)])
    mean = g.op("AveragePool", padded, **window_attributes([dataclasses.replace(a, before=0, after=0) for a in axes]))
    counts = _tap_counts(g, [axis.positions(g) < axis.size + axis.before for axis in axes])
    return mean * g.cast(dims.product(axis.width for axis in axes) / g.cast(counts, torch.float32), x.dtype)


def _tap_counts(g: GraphContext, counted: list[Value]) -> Value:
    return outer(g, "Mul", [g.reduce("ReduceSum", g.cast(mask, torch.int64), [0]) for mask in counted])


def _window_means(g: GraphContext, x: Value, tables: list[Value], inside: list[Value], divisor: Any) -> Value:
    total = g.cast(x, compute_dtype(x.dtype))
    for axis, (table, is_valid) in enumerate(zip(tables, inside), 2):
        total = sum_along(g, gather_or_fill(g, total, axis, table, is_valid), axis)
    return g.cast(total / g.tensor(divisor, total.dtype), x.dtype)


def _adaptive_windows(g: GraphContext, size: Size, count: Size) -> tuple[Value, Value]:
    """[taps, count]: each window's positions, and which of them lie inside it. The others repeat its first."""
    divisor = dims.maximum(count, 1)
    starts = g.arange(count) * size / divisor
    ends = ((g.arange(count) + 1) * size + (count - 1)) / divisor
    lengths = (ends - starts).const
    taps = dims.ceil_divide(size, divisor) + (count != 1) if lengths is None else max(lengths.tolist(), default=1)
    positions = g.unsqueeze(g.arange(taps), [1]) + starts
    inside = positions < ends
    return g.op("Where", inside, positions, starts), inside


def _even_kernel(have: Sequence[Size], sizes: Sequence[Size]) -> list[Size] | None:
    """The windows' size, if they are all alike."""
    divides = dims.is_static((*have, *sizes)) and all(size and own % size == 0 for size, own in zip(sizes, have))
    return [own // size for size, own in zip(sizes, have)] if divides else None


@_pool("_adaptive_avg_pool{}d", (2, 3))
@_pool("adaptive_avg_pool{}d")
def adaptive_avg_pool(g: GraphContext, x: Value, sizes: list[Size]) -> Value:
    have, sizes = x.shape[2:], per_axis(sizes, x.rank - 2)
    # To the size 1 PyTorch pools an empty axis too, which gives NaN. ONNX Runtime's pools reject that.
    are_filled = all(dims.at_least(own, 1) or (g.options.assume_finite and own != 0) for own in have)
    if has_native_layers(x) and are_filled and all(size == 1 for size in sizes):
        return g.op("GlobalAveragePool", x)
    if all(size in (1, own) for size, own in zip(sizes, have)):  # As in `AdaptiveAvgPool2d((None, 1))`.
        pooled = [axis for axis, size in enumerate(sizes, 2) if size != x.shape[axis]]
        return g.call("aten::mean", x, pooled, True) if pooled else x
    if kernel := _even_kernel(have, sizes):
        return avg_pool(g, x, kernel, kernel, [0], False, False)
    tables, inside = map(list, zip(*(_adaptive_windows(g, own, size) for size, own in zip(sizes, have))))
    return _window_means(g, x, tables, inside, _tap_counts(g, inside))


@_pool("adaptive_max_pool{}d")
def adaptive_max_pool(g: GraphContext, x: Value, sizes: list[Size]) -> tuple[Value, Value]:
    have, sizes = x.shape[2:], per_axis(sizes, x.rank - 2)
    for own in have:
        dims.assume_at_least(own, 1)
    if (kernel := _even_kernel(have, sizes)) and _is_finite(g, x):
        window = kernel, kernel, [0], [1], False
        return max_pool(g, x, *window), max_pool_with_indices(g, x, *window)[1]
    peaks, indices = _peaks(g, x, [_adaptive_windows(g, own, size)[0] for size, own in zip(sizes, have)], have)
    if all(size == 1 for size in sizes):  # The indices are rarely used, and then no window is gathered.
        peaks = g.call("aten::amax", x, list(range(2, x.rank)), True)
    return peaks, indices
