"""Activation functions."""

import functools
import math
from typing import Any

import torch

from torch_onnx_legacy.builder.values import Scalar
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, exp, expm1, log1p, maximum, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, parse_args, symbolic

from ..creation.random import uniform

_SOFTPLUS_IS_LINEAR = 17  # From here on, softplus(x) rounds to x in float32.


symbolic("aten::relu")(lambda g, x: g.op("Relu", x))
symbolic("aten::relu6")(lambda g, x: g.clip(x, 0, 6))
symbolic("aten::hardtanh")(lambda g, x, low=-1, high=1: g.clip(x, low, high))
symbolic("aten::sigmoid", promote=floating(0))(lambda g, x: g.op("Sigmoid", x))
symbolic("aten::silu", promote=floating(0))(lambda g, x: x * g.op("Sigmoid", x))


@symbolic("aten::hardsigmoid")
def hardsigmoid(g: GraphContext, x: Value) -> Value:
    return g.clip(x + 3, 0, 6) / 6 if x.dtype == torch.float64 else g.op("HardSigmoid", x, alpha_f=1 / 6)


@symbolic("aten::hardswish")
def hardswish(g: GraphContext, x: Value) -> Value:
    return x * hardsigmoid(g, x) if x.dtype == torch.float64 else g.op("HardSwish", x)


@symbolic("aten::leaky_relu")
def leaky_relu(g: GraphContext, x: Value, slope: Scalar = 0.01) -> Value:
    if _fits_attributes(x, slope):
        return g.op("LeakyRelu", x, alpha_f=slope)
    return g.op("Where", x > 0, x, g.scale(x, slope))


@symbolic("aten::rrelu")
@parse_args("v", "f", "f", "b")
def rrelu(g: GraphContext, x: Value, low: float, high: float, training: bool = False, generator: Any = None) -> Value:
    if not training:
        return leaky_relu(g, x, (low + high) / 2)
    return where(x > 0, x, x * uniform(g, x.shape, x.dtype, low, high, generator=generator))


@symbolic("aten::prelu")
def prelu(g: GraphContext, x: Value, slopes: Value) -> Value:
    per_channel = g.reshape(slopes, [slopes.numel, *[1] * (x.rank - 2)] if x.rank else [])
    return prelu_kernel(g, x, per_channel)


@symbolic("aten::_prelu_kernel")
def prelu_kernel(g: GraphContext, x: Value, slopes: Value) -> Value:
    return where(x > 0, x, x * slopes) if x.dtype == torch.float64 else g.op("PRelu", x, slopes)


def _fits_attributes(x: Value, *numbers: Scalar) -> bool:
    return x.dtype != torch.float64 and all(isinstance(number, (int, float)) for number in numbers)


@symbolic("aten::elu")
def elu(g: GraphContext, x: Value, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Value:
    if input_scale == 1 and _fits_attributes(x, alpha, scale):
        return g.op("Elu", x, alpha_f=alpha) if scale == 1 else g.op("Selu", x, alpha_f=alpha, gamma_f=scale)
    return g.scale(where(x > 0, x, g.scale(expm1(g.scale(x, input_scale)), alpha)), scale)


@symbolic("aten::selu")
def selu(g: GraphContext, x: Value) -> Value:
    return elu(g, x, alpha=1.6732632423543772, scale=1.0507009873554805)


@symbolic("aten::celu", since=9)
@parse_args("v", "f")
def celu_9(g: GraphContext, x: Value, alpha: float = 1) -> Value:
    return elu(g, x, alpha, input_scale=1 / alpha)


@symbolic("aten::celu", since=12)
@parse_args("v", "f")
def celu_12(g: GraphContext, x: Value, alpha: float = 1) -> Value:
    return g.op("Celu", x, alpha_f=alpha) if x.dtype == torch.float32 and alpha > 0 else celu_9(g, x, alpha)


def _softplus(g: GraphContext, x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-absolute(x))) if x.dtype == torch.float64 else g.op("Softplus", x)


@symbolic("aten::softplus", promote=floating(0, wide=True))
def softplus(g: GraphContext, x: Value, beta: Scalar = 1, threshold: Scalar = 20) -> Value:
    scaled = g.scale(x, beta)
    curve = _softplus(g, scaled) if beta == 1 else _softplus(g, scaled) / beta
    if _fits_attributes(x, threshold) and g.require_constant(threshold) >= _SOFTPLUS_IS_LINEAR:
        return curve
    return where(scaled > threshold, x, curve)


@symbolic("aten::log_sigmoid")
def log_sigmoid(g: GraphContext, x: Value) -> Value:
    is_lean = x.dtype == torch.float32 and g.options.assume_finite and not g.may_be_infinite(x)
    return x - _softplus(g, x) if is_lean else -_softplus(g, -x)


symbolic("aten::log_sigmoid_forward")(lambda g, x: (-_softplus(g, -x), exp(-absolute(x))))


@symbolic("aten::mish")
def mish(g: GraphContext, x: Value) -> Value:
    return g.op("Mish", x) if x.dtype == torch.float32 else x * g.op("Tanh", _softplus(g, x))


@symbolic("aten::glu")
@parse_args("v", "i")
def glu(g: GraphContext, x: Value, dim: int = -1) -> Value:
    values, gates = g.split(x, [x.shape[dim] // 2] * 2, dim)
    return values * g.op("Sigmoid", gates)


@symbolic("aten::threshold")
def threshold(g: GraphContext, x: Value, limit: Scalar, fill: Scalar) -> Value:
    return where(x <= limit, fill, x)


@symbolic("aten::hardshrink")
def hardshrink(g: GraphContext, x: Value, limit: Scalar = 0.5) -> Value:
    return where(absolute(x) <= limit, 0, x)  # ONNX's Shrink turns a NaN into 0.


@symbolic("aten::softshrink")
def softshrink(g: GraphContext, x: Value, limit: Scalar = 0.5) -> Value:
    bound = g.tensor(limit, x.dtype)
    return x - g.clip(x, -bound, bound)


@symbolic("aten::gelu", since=9)
def gelu_9(g: GraphContext, x: Value, approximate: str = "none") -> Value:
    # In the order of operations that ONNX Runtime fuses back into one node.
    if approximate == "tanh":
        gate = g.op("Tanh", x * math.sqrt(2 / math.pi) * (x * 0.044715 * x + 1))  # ncnn's Pow takes no negative base.
        return x * 0.5 * (gate + 1)
    if x.dtype == torch.float32 and "erf-of-nan" in g.options.faults:  # The product with x brings the NaN back.
        return x * (g.plain("Erf", x / math.sqrt(2)) + 1) * 0.5
    return x * (g.call("aten::erf", x / math.sqrt(2)) + 1) * 0.5


@symbolic("aten::gelu", since=20)
def gelu_20(g: GraphContext, x: Value, approximate: str = "none") -> Value:
    return gelu_9(g, x, approximate) if x.dtype == torch.float64 else g.op("Gelu", x, approximate_s=approximate)


@parse_args("v", "i", "dtype")
def _softmax(g: GraphContext, x: Value, dim: int, dtype: torch.dtype | None = None, *, op_type: str) -> Value:
    if not x.rank:
        return g.squeeze(g.softmax(op_type, g.cast(g.unsqueeze(x, [0]), dtype), 0), [0])
    return g.softmax(op_type, g.cast(x, dtype), dim)


symbolic("aten::softmax")(functools.partial(_softmax, op_type="Softmax"))
symbolic("aten::log_softmax")(functools.partial(_softmax, op_type="LogSoftmax"))
symbolic("aten::_softmax")(lambda g, x, dim, widen: g.call("aten::softmax", x, dim, torch.float32 if widen else None))
symbolic("aten::_log_softmax")(
    lambda g, x, dim, widen: g.call("aten::log_softmax", x, dim, torch.float32 if widen else None)
)


@symbolic("aten::_safe_softmax")
@parse_args("v", "i", "dtype")
def safe_softmax(g: GraphContext, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    if not g.may_be_infinite(x):
        return g.call("aten::softmax", x, dim, dtype)
    unmasked = g.reduce("ReduceSum", g.cast(~equal(x, -math.inf), torch.float32), [dim], keepdim=True)
    return where(unmasked > 0, g.call("aten::softmax", x, dim, dtype), 0)
