"""Convolutions, plain and transposed."""

from collections.abc import Sequence

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """PyTorch takes one number for all spatial axes."""
    return list(values) * count if len(values) == 1 else list(values)


def _convolve(
    g: GraphContext, op_type: str, x: Value, weight: Value, bias: Value | None, **attributes: Sequence[int] | int | None
) -> Value:
    if x.rank < weight.rank:
        return g.squeeze(_convolve(g, op_type, g.unsqueeze(x, [0]), weight, bias, **attributes), [0])
    kernel = weight.shape[2:] if all(isinstance(size, int) for size in weight.shape[2:]) else None
    return g.op(op_type, x, weight, bias, kernel_shape_i=kernel, **attributes)


@symbolic("aten::convolution")
@parse_args("v", "v", "v", "is", "is", "is", "b", "is", "i")
def convolution(
    g: GraphContext,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    count = weight.rank - 2
    return _convolve(
        g,
        "ConvTranspose" if transposed else "Conv",
        x,
        weight,
        bias,
        strides_i=per_axis(stride, count),
        pads_i=per_axis(padding, count) * 2,
        dilations_i=per_axis(dilation, count),
        group_i=groups,
        output_padding_i=per_axis(output_padding, count) if transposed and any(output_padding) else None,
    )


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
    count = weight.rank - 2
    dilation = per_axis(dilation, count)
    totals = [int(size - 1) * step if padding == "same" else 0 for size, step in zip(weight.shape[2:], dilation)]
    pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    strides = per_axis(stride, count)
    return _convolve(g, "Conv", x, weight, bias, strides_i=strides, pads_i=pads, dilations_i=dilation, group_i=groups)


@symbolic("aten::conv1d", "aten::conv2d", "aten::conv3d")
def plain_convolution(
    g: GraphContext,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Value:
    return g.call("aten::convolution", x, weight, bias, stride, padding, dilation, False, [0], groups)


@symbolic("aten::conv_transpose1d", "aten::conv_transpose2d", "aten::conv_transpose3d")
def transposed_convolution(
    g: GraphContext,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Value:
    return g.call("aten::convolution", x, weight, bias, stride, padding, dilation, True, output_padding, groups)
