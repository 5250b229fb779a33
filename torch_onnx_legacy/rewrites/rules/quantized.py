"""Rules for quantized operators, in float or in wider integer arithmetic."""

from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.table import rule


def _steps(g: Builder, x: Value, zero_point: Value | None, axis: int, dtype: torch.dtype) -> Value:
    steps = g.cast(x, dtype)
    return steps if zero_point is None else steps - _lined_up(g, g.cast(zero_point, dtype), axis, x.rank)


def _lined_up(g: Builder, parameter: Value, axis: int, rank: int) -> Value:
    return g.along(parameter, axis % rank, rank) if parameter.rank else parameter


@rule("DequantizeLinear")
def _dequantize(g: Builder, x: Value, scale: Value, zero_point: Value | None = None, axis: int = 1) -> Value:
    return _steps(g, x, zero_point, axis, scale.dtype) * _lined_up(g, scale, axis, x.rank)


@rule("MatMulInteger")
def _integer_product(g: Builder, a: Value, b: Value, a_zero: Any = None, b_zero: Any = None) -> Value:
    return g.op("MatMul", _steps(g, a, a_zero, -2, torch.int32), _steps(g, b, b_zero, -1, torch.int32))


@rule("QLinearMatMul")
def _quantized_product(g: Builder, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs
    sums = g.cast(g.op("MatMulInteger", a, b, a_zero, b_zero), torch.float32)
    return g.op("QuantizeLinear", sums * (a_scale * b_scale), scale, zero_point)


@rule("QLinearConv")
def _quantized_convolution(g: Builder, *inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero_point, *bias = inputs
    operands = [_steps(g, x, x_zero, 1, torch.float32), _steps(g, weight, weight_zero, 0, torch.float32)]
    sums = g.node("Conv", operands + [g.cast(vector, torch.float32) for vector in bias], attributes, 1)[0]
    return g.op("QuantizeLinear", sums * _lined_up(g, x_scale * weight_scale, 1, x.rank), scale, zero_point)


@rule("QLinearConv", fault="narrow-integer-layers")
def _convolution_with_many_scales(g: Builder, *inputs: Value, **attributes: Any) -> Value | None:
    return _quantized_convolution(g, *inputs, **attributes) if inputs[4].numel != 1 else None
