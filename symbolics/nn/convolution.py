"""Convolutions, plain and transposed."""

import dataclasses
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms import sliding_windows
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import (
    Slide,
    has_native_layers,
    per_axis,
    slides,
    window_attributes,
    with_batch_axis,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic


def _attributes(g: GraphContext, axes: list[Slide], groups: Size) -> dict[str, Any]:
    attributes = {**window_attributes(axes), "dilations_i": [axis.dilation for axis in axes], "group_i": groups}
    if not dims.is_static(attributes["kernel_shape_i"]):
        del attributes["kernel_shape_i"]
    return {name: g.require_constant(value) for name, value in attributes.items()}


def _add_bias(g: GraphContext, x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + g.unsqueeze(bias, range(1, x.rank - 1))


def _convolve(g: GraphContext, x: Value, weight: Value, bias: Value | None, axes: list[Slide], groups: Size) -> Value:
    if has_native_layers(x) and isinstance(groups, int):
        before, after = [axis.before for axis in axes], [axis.after for axis in axes]
        if not dims.is_static(before + after):
            x = g.pad(x, [0, 0, *before], [0, 0, *after])
            axes = [dataclasses.replace(axis, before=0, after=0) for axis in axes]
        return g.op("Conv", x, weight, bias, **_attributes(g, axes, groups))
    dims.assume_at_least(groups, 1)
    counts, depth = [axis.count for axis in axes], dims.product(weight.shape[1:])
    columns = g.reshape(sliding_windows.patches(g, x, axes), [x.shape[0], groups, depth, dims.product(counts)])
    product = g.call("aten::matmul", g.reshape(weight, [groups, weight.shape[0] // groups, depth]), columns)
    return _add_bias(g, g.reshape(product, [x.shape[0], weight.shape[0], *counts]), bias)


def _convolve_transposed(
    g: GraphContext, x: Value, weight: Value, bias: Value | None, axes: list[Slide], groups: Size, extra: list[Size]
) -> Value:
    sizes = [(a.size - 1) * a.stride + a.reach - a.before - a.after + more for a, more in zip(axes, extra)]
    # `output_size=` makes the output padding dynamic. Then compute the most that there can be, and cut.
    most = [more if isinstance(more, int) else max(a.stride, a.dilation) - 1 for a, more in zip(axes, extra)]
    # ONNX Runtime rejects an output padding that reaches the stride.
    fits = all(more < axis.stride and isinstance(axis.before, int) for axis, more in zip(axes, most))
    fits = fits and (len(axes) < 3 or "no-3d-conv-transpose" not in g.options.faults)
    if has_native_layers(x) and isinstance(groups, int) and fits:
        # It also rejects an empty result, so padding that can take everything away is cut off afterwards.
        cuts = [
            0 if dims.at_least(size, 1) or dims.at_least(a.reach, 2 * a.before + 1) else a.before
            for a, size in zip(axes, sizes)
        ]
        axes = [dataclasses.replace(a, before=a.before - cut, after=a.after - cut) for a, cut in zip(axes, cuts)]
        attributes = _attributes(g, axes, groups)
        result = g.op("ConvTranspose", x, weight, bias, output_padding_i=most if any(most) else None, **attributes)
        for axis, (cut, size) in enumerate(zip(cuts, sizes), 2):
            result = g.narrow(result, axis, cut, size)
        return result
    batch, depth = x.shape[0], weight.shape[0] // groups
    kernels = g.swap_axes(g.reshape(weight, [groups, depth, dims.product(weight.shape[1:])]), 1, 2)
    product = g.call("aten::matmul", kernels, g.reshape(x, [batch, groups, depth, dims.product(x.shape[2:])]))
    taps = g.reshape(product, [batch, groups * weight.shape[1], *weight.shape[2:], *x.shape[2:]])
    axes = [dataclasses.replace(axis, size=size) for axis, size in zip(axes, sizes)]
    return _add_bias(g, sliding_windows.overlap_add(g, taps, axes), bias)


def _slides(x: Value, weight: Value, stride: Any, padding: Any, dilation: Any) -> list[Slide]:
    return slides(x.shape[2 - weight.rank :], weight.shape[2:], stride, padding, dilation)


@symbolic("aten::convolution")
@parse_args("v", "v", "v", "is", "none", "is", "b", "none", "none")
def convolution(
    g: GraphContext,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[Size],
    dilation: list[int],
    transposed: bool,
    output_padding: list[Size],
    groups: Size,
) -> Value:
    """With integers, float64 or a dynamic number of groups, any convolution becomes a MatMul in place of a Conv, and
    takes a copy of the input for each element of the kernel.
    """
    args = x, weight, bias, _slides(x, weight, stride, padding, dilation), groups
    if transposed:
        return with_batch_axis(_convolve_transposed, weight.rank, g, *args, per_axis(output_padding, weight.rank - 2))
    return with_batch_axis(_convolve, weight.rank, g, *args)


@symbolic("aten::_convolution_mode", "aten::conv1d.padding", "aten::conv2d.padding", "aten::conv3d.padding")
@parse_args("v", "v", "v", "is", "s", "is", "i")
def convolution_with_named_padding(
    g: GraphContext,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: str,
    dilation: list[int],
    groups: int,
) -> Value:
    axes = _slides(x, weight, stride, [0], dilation)
    if padding == "same":
        axes = [dataclasses.replace(axis, before=(axis.reach - 1) // 2, after=axis.reach // 2) for axis in axes]
    return with_batch_axis(_convolve, weight.rank, g, x, weight, bias, axes, groups)


@symbolic("aten::conv_tbc")
def time_first_convolution(g: GraphContext, x: Value, weight: Value, bias: Value, padding: int = 0) -> Value:
    operands = g.transpose(x, [1, 2, 0]), g.transpose(weight, [2, 1, 0]), bias
    return g.transpose(g.call("aten::convolution", *operands, [1], [padding], [1], False, [0], 1), [2, 0, 1])


@symbolic("aten::conv1d", "aten::conv2d", "aten::conv3d")
def plain_convolution(g: GraphContext, *args: Any) -> Value:
    *same, groups = args
    return g.call("aten::convolution", *same, False, [0], groups)


@symbolic("aten::conv_transpose1d", "aten::conv_transpose2d", "aten::conv_transpose3d")
def transposed_convolution(g: GraphContext, *args: Any) -> Value:
    *same, output_padding, groups, dilation = args
    return g.call("aten::convolution", *same, dilation, True, output_padding, groups)
