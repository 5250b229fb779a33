"""The operators that autograd calls for convolutions, pools, resizing and slices.

Each of these layers is linear in its input, so its operator here is the layer's own transpose.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import MISSING
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import patches, per_axis, slides
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


@symbolic("aten::convolution_backward")
def convolution_backward(
    g: GraphContext,
    grad: Value,
    x: Value,
    weight: Value,
    bias_sizes: Any,
    stride: list[int],
    padding: list[Size],
    dilation: list[int],
    transposed: bool,
    output_padding: list[Size],
    groups: int,
    wanted: list[bool],
) -> list[Any]:
    wide, narrow = (grad, x) if transposed else (x, grad)
    axes = slides(wide.shape[2:], weight.shape[2:], stride, padding, dilation)

    def of_input() -> Value:
        unread = [a.size + a.before + a.after - a.reach - (n - 1) * a.stride for a, n in zip(axes, narrow.shape[2:])]
        extra = [0] if transposed else unread
        full = g.call("aten::convolution", grad, weight, None, stride, padding, dilation, not transposed, extra, groups)
        return _cropped(g, full, x.shape)

    def of_weight() -> Value:
        batch, places = x.shape[0], dims.product(narrow.shape[2:])
        taps = _cropped(g, patches(g, wide, axes), narrow.shape[2:]) if transposed else patches(g, wide, axes)
        columns = g.reshape(taps, [batch, groups, dims.product(weight.shape[1:]), places])
        rows = g.reshape(narrow, [batch, groups, weight.shape[0] // groups, places])
        return g.reshape(g.call("aten::sum", g.op("MatMul", rows, g.swap_axes(columns, 2, 3)), [0]), weight.shape)

    def of_bias() -> Value:
        return g.call("aten::sum", grad, [0, *range(2, grad.rank)])

    return [build() if is_wanted else MISSING for build, is_wanted in zip((of_input, of_weight, of_bias), wanted)]


def _cropped(g: GraphContext, x: Value, last_sizes: dims.Shape) -> Value:
    for axis, size in enumerate(last_sizes, x.rank - len(last_sizes)):
        x = g.narrow(x, axis, 0, size)
    return x


@symbolic("aten::select_backward")
def select_backward(g: GraphContext, grad: Value, sizes: list[Size], dim: int, index: Size) -> Value:
    return g.call("aten::select_scatter", g.full(sizes, 0, grad.dtype), grad, dim, index)


@symbolic("aten::slice_backward")
def slice_backward(g: GraphContext, grad: Value, sizes: list[Size], dim: int, *bounds: Size) -> Value:
    return g.call("aten::slice_scatter", g.full(sizes, 0, grad.dtype), grad, dim, *bounds)


def _max_pool_backward(count: int, g: GraphContext, grad: Value, x: Value, *args: Any) -> Value:
    """Slower below opset 16, where it sorts."""
    flat, places = (g.flatten(part, -count) for part in (grad, args[-1]))
    zeros = g.full([*x.shape[:-count], dims.product(x.shape[-count:])], 0, grad.dtype)
    return g.reshape(g.call("aten::scatter_add", zeros, -1, places, flat), x.shape)


def _transposed(g: GraphContext, grad: Value, sizes: dims.Shape, layer: Callable[[Value, int], Value]) -> Value:
    """`layer(x, axis)` works along one of the last axes. Run on an identity matrix, it gives its own matrix."""
    for axis, size in enumerate(sizes):
        identity = g.cast(g.op("Equal", g.unsqueeze(g.arange(size), [1]), g.arange(size)), grad.dtype)
        basis = g.reshape(identity, [size, 1, *_only([size] * len(sizes), axis, 1)])
        place = axis - len(sizes)
        matrix = g.reshape(layer(basis, axis), [size, grad.shape[place]])
        grad = g.swap_axes(g.op("MatMul", g.swap_axes(grad, place, -1), g.swap_axes(matrix, 0, 1)), place, -1)
    return grad


def _only(settings: Any, axis: int, neutral: Any) -> list[Any]:
    return [setting if index == axis else neutral for index, setting in enumerate(settings)]


def _avg_pool_backward(count: int, g: GraphContext, grad: Value, x: Value, *settings: Any) -> Value:
    """One MatMul for each axis."""
    kernel, stride, padding, ceil_mode, counts_padding, divisor = settings

    def layer(basis: Value, axis: int) -> Value:
        window = (_only(per_axis(own, count), axis, n) for own, n in ((kernel, 1), (stride or kernel, 1), (padding, 0)))
        own_divisor = 1 if divisor and axis else divisor
        return g.call(f"aten::avg_pool{count}d", basis, *window, ceil_mode, counts_padding, own_divisor)

    return _transposed(g, grad, x.shape[-count:], layer)


def _adaptive_avg_pool_backward(count: int, g: GraphContext, grad: Value, x: Value) -> Value:
    """One MatMul for each axis."""
    name, sizes = f"aten::adaptive_avg_pool{count}d", grad.shape[-count:]
    return _transposed(g, grad, x.shape[-count:], lambda basis, axis: g.call(name, basis, _only(sizes, axis, 1)))


def _edge_pad_backward(g: GraphContext, grad: Value, x: Value, amounts: list[Size]) -> Value:
    """Slower below opset 16, where it sorts."""
    for axis, before in zip(range(x.rank - 1, -1, -1), amounts[::2]):
        places = g.clip(g.arange(grad.shape[axis]) - before, 0, x.shape[axis] - 1)
        zeros = g.full([*grad.shape[:axis], *x.shape[axis:]], 0, grad.dtype)
        grad = g.call("aten::index_add", zeros, axis, places, grad)
    return grad


def _upsample_backward(
    name: str, g: GraphContext, grad: Value, sizes: list[Size], input_sizes: list[Size], *settings: Any
) -> Value:
    """One MatMul for each axis."""
    corners, scales = settings[: -len(sizes)], settings[-len(sizes) :]

    def layer(basis: Value, axis: int) -> Value:
        return g.call(f"aten::{name}.default", basis, _only(sizes, axis, 1), *corners, *_only(scales, axis, None))

    return _transposed(g, grad, tuple(input_sizes[2:]), layer)


symbolic(*(f"aten::replication_pad{count}d_backward" for count in (1, 2, 3)))(_edge_pad_backward)
for _count in (2, 3):
    symbolic(f"aten::max_pool{_count}d_with_indices_backward", f"aten::adaptive_max_pool{_count}d_backward")(
        functools.partial(_max_pool_backward, _count)
    )
    symbolic(f"aten::avg_pool{_count}d_backward")(functools.partial(_avg_pool_backward, _count))
    symbolic(f"aten::_adaptive_avg_pool{_count}d_backward")(functools.partial(_adaptive_avg_pool_backward, _count))
for _name in (
    *(f"{kind}{count}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
):
    symbolic(f"aten::{_name}_backward")(functools.partial(_upsample_backward, _name))
