"""Statically quantized convolutions and matrix products, as QDQ nodes or as QLinearConv and QLinearMatMul."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder.shape_inference import matmul_shape
from torch_onnx_legacy.lowering.compound import Quantized
from torch_onnx_legacy.lowering.context import is_zero
from torch_onnx_legacy.source.packed import Packed
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic

from .weights import dequantize_weight, float_bias, integer_bias, load_weight, shared_zero_point, with_bias


def wants_integer_operators(g: GraphContext) -> bool:
    return g.options.quantization == "qoperator"


def with_rank(g: GraphContext, packed: Packed, spatial: int) -> Packed:
    """PyTorch packs a 1D convolution as a 2D one of height 1."""
    if packed.weight.dim() == spatial + 2:
        return packed
    geometry: Any = {key: getattr(packed, key)[1:] for key in ("stride", "padding", "output_padding", "dilation")}
    return g.store.once(packed, lambda: dataclasses.replace(packed, weight=packed.weight.squeeze(2), **geometry))


def convolve(g: GraphContext, x: Value, weight: Value, bias: Value | None, packed: Packed) -> Value:
    geometry = map(list, (packed.stride, packed.padding, packed.dilation))
    return g.call(
        "aten::convolution", x, weight, bias, *geometry, packed.transpose, list(packed.output_padding), packed.groups
    )


def _float_convolution(g: GraphContext, x: Quantized, packed: Packed, step: float) -> Value:
    weight = load_weight(g, packed)
    if x.rank < weight.rank:
        batched = dataclasses.replace(x, integers=g.unsqueeze(x.integers, [0]))
        return g.squeeze(_float_convolution(g, batched, packed, step), [0])
    layer = partial(convolve, g, g.dequantize(x), dequantize_weight(g, weight), packed=packed)
    return with_bias(g, layer, packed, x, weight, step)


def _integer_convolution(
    g: GraphContext, x: Quantized, packed: Packed, scale: float, zero_point: int
) -> Quantized | None:
    weight = load_weight(g, packed)
    weight_zero, bias = shared_zero_point(g, weight), integer_bias(g, packed, x, weight, scale)
    if weight_zero is None or (bias is None and packed.bias is not None):
        return None
    integers = g.op(
        "QLinearConv",
        *(*x.parts, weight.integers, weight.scale, weight_zero),
        *(g.constant(scale, torch.float32), g.constant(zero_point, x.integers.dtype), bias and bias.integers),
        kernel_shape_i=weight.shape[2:],
        strides_i=packed.stride,
        pads_i=packed.padding * 2,
        dilations_i=packed.dilation,
        group_i=packed.groups,
    )
    return g.quantized(integers, scale, zero_point)


def _convolution(spatial: int, relu: bool, g: GraphContext, x: Quantized, packed: Packed, *rest: Any) -> Quantized:
    packed, (scale, zero_point) = with_rank(g, packed, spatial), rest[-2:]  # Older overloads repeat the geometry.
    if wants_integer_operators(g) and not packed.transpose and x.rank == spatial + 2:
        result = _integer_convolution(g, x, packed, scale, zero_point)
        if result is not None:
            return _integer_relu(g, result) if relu else result
    y = _float_convolution(g, x, packed, scale)
    return g.quantize(g.op("Relu", y) if relu else y, scale, zero_point, dtype=x.integers.dtype)


def _integer_relu(g: GraphContext, x: Quantized) -> Quantized:
    if x.integers.dtype == torch.uint8 and is_zero(x.zero_point):
        return x
    return dataclasses.replace(x, integers=g.op("Max", x.integers, x.zero_point))


def _convolution_and_add(
    relu: bool, g: GraphContext, x: Quantized, other: Quantized, packed: Packed, scale: float, zero_point: int
) -> Quantized:
    y = _float_convolution(g, x, packed, scale) + g.dequantize(other)
    return g.quantize(g.op("Relu", y) if relu else y, scale, zero_point, dtype=x.integers.dtype)


for _suffix in ("", "_relu"):
    symbolic(f"quantized::conv2d_add{_suffix}")(partial(_convolution_and_add, bool(_suffix)))
    for _spatial in (1, 2, 3):
        symbolic(f"quantized::conv{_spatial}d{_suffix}")(partial(_convolution, _spatial, bool(_suffix)))
for _spatial in (1, 2, 3):
    symbolic(f"quantized::conv_transpose{_spatial}d")(partial(_convolution, _spatial, False))


def multiply(g: GraphContext, x: Quantized, packed: Packed, *, step: float = 0, as_integers: bool = False) -> Value:
    """A linear layer's float result. `step` is the result's, if any."""
    as_integers = as_integers or wants_integer_operators(g)
    weight = load_weight(g, packed, transposed=as_integers or x.rank != 2)
    if as_integers and (weight_zero := shared_zero_point(g, weight)) is not None:
        sums = g.op("MatMulInteger", x.integers, weight.integers, x.zero_point, weight_zero)
        product = g.cast(sums, torch.float32) * (x.scale * weight.scale)
    elif as_integers or x.rank != 2:
        product = g.op("MatMul", g.dequantize(x), dequantize_weight(g, weight))
    else:
        layer = partial(g.call, "aten::linear", g.dequantize(x), dequantize_weight(g, weight))
        return with_bias(g, layer, packed, x, weight, step) if step else layer(float_bias(g, packed))
    if (bias := float_bias(g, packed)) is None:
        return product
    is_safe = as_integers or not step or x.rank < 2 or integer_bias(g, packed, x, weight, step) is not None
    return product + (bias if is_safe else g.unsqueeze(bias, [0]))  # As a matrix, no runtime quantizes it.


def _linear(
    activate: Callable[..., Value] | None,
    g: GraphContext,
    x: Quantized,
    packed: Packed,
    scale: float,
    zero_point: int,
    *rest: Any,
) -> Quantized:
    if wants_integer_operators(g) and activate is None and packed.bias is None:
        weight = load_weight(g, packed, transposed=True)
        if weight.axis is None:
            return matmul(g, x, weight, scale, zero_point)
    y = multiply(g, x, packed, step=scale)
    return g.quantize(activate(g, y, *rest) if activate else y, scale, zero_point, dtype=x.integers.dtype)


def call_float(name: str, g: GraphContext, *args: Any) -> Any:
    return g.call(f"aten::{name}", *args)


symbolic("quantized::linear")(partial(_linear, None))
for _name in ("relu", "leaky_relu", "tanh"):
    symbolic(f"quantized::linear_{_name}")(partial(_linear, partial(call_float, _name)))


@symbolic("quantized::matmul")
def matmul(g: GraphContext, a: Quantized, b: Quantized, scale: float, zero_point: int) -> Quantized:
    if not wants_integer_operators(g):
        return g.quantize(g.op("MatMul", g.dequantize(a), g.dequantize(b)), scale, zero_point, dtype=a.integers.dtype)
    grid = g.constant(scale, torch.float32), g.constant(zero_point, a.integers.dtype)
    integers = g.op("QLinearMatMul", *a.parts, *b.parts, *grid)
    return g.quantized(g.assume_shape(integers, matmul_shape(a.shape, b.shape)), *grid)
