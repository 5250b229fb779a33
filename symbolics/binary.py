"""Elementwise arithmetic on two tensors."""

from typing import Any

import torch

from torch_onnx_legacy.lowering.values import Scalar
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, floating, refuse, symbolic


@symbolic("aten::add", promote=common(0, 1))
def add(g: GraphContext, a: Value, b: Value, alpha: Scalar = 1) -> Value:
    return a | g.scale(b, alpha) if a.dtype == torch.bool else a + g.scale(b, alpha)


@symbolic("aten::sub", promote=common(0, 1))
def sub(g: GraphContext, a: Value, b: Value, alpha: Scalar = 1) -> Value:
    return a - g.scale(b, alpha)


@symbolic("aten::rsub", promote=common(0, 1))
def rsub(g: GraphContext, a: Value, b: Value, alpha: Scalar = 1) -> Value:
    return b - g.scale(a, alpha)


@symbolic("aten::mul", promote=common(0, 1, wide_numbers=True))
def mul(g: GraphContext, a: Value, b: Value) -> Value:
    return a & b if a.dtype == torch.bool else a * b


@symbolic("aten::div", promote=floating(0, 1, wide_numbers=True))
def div(g: GraphContext, a: Value, b: Value) -> Value:
    return a / b


@symbolic("aten::div.Tensor_mode", "aten::div.Scalar_mode", promote=common(0, 1))
def div_rounding(g: GraphContext, a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return g.call("aten::floor_divide", a, b)
    return g.call("aten::trunc", a / b) if rounding_mode else g.call("aten::div", a, b)


@symbolic("aten::floor_divide", promote=common(0, 1))
def floor_divide(g: GraphContext, a: Value, b: Value) -> Value:
    if not a.is_floating:
        return g.floor_divide(a, b)
    # The rounded quotient can reach a whole number that the exact one stays below, as in 1 // 0.1.
    rest = g.op("Mod", a, b, fmod_i=1)
    quotient = g.op("Round", (a - rest) / b) - g.cast(_has_other_sign(g, rest, b), a.dtype)
    return g.op("Where", g.op("Equal", b, 0), a / b, quotient)


@symbolic("aten::remainder", promote=common(0, 1))
def remainder(g: GraphContext, a: Value, b: Value) -> Value:
    if not a.is_floating:
        return g.op("Mod", a, b)
    rest = g.op("Mod", a, b, fmod_i=1)
    return g.op("Where", _has_other_sign(g, rest, b), rest + b, rest)


def _has_other_sign(g: GraphContext, rest: Value, b: Value) -> Value:
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


@symbolic("aten::pow", promote=common(0, 1))
def power(g: GraphContext, a: Value, b: Value) -> Value:
    if a.is_floating:
        return g.op("Pow", a, b)
    if b.const is None or b.rank or b.const.item() < 0:
        refuse("A power of integers needs one fixed exponent that is not negative. Cast the base to a float type.")
    result, exponent = None, int(b.const.item())
    while exponent:  # By squaring, since runtimes compute Pow in floats.
        if exponent % 2:
            result = a if result is None else result * a
        a, exponent = a * a, exponent // 2
    return g.full(a.shape, 1, a.dtype) if result is None else result


@symbolic("aten::maximum", "aten::max.other", promote=common(0, 1))
def maximum(g: GraphContext, a: Value, b: Value) -> Value:
    return g.op("Max", a, b)


@symbolic("aten::minimum", "aten::min.other", promote=common(0, 1))
def minimum(g: GraphContext, a: Value, b: Value) -> Value:
    return g.op("Min", a, b)


@symbolic("aten::clamp", promote=common(0, 1, 2))
def clamp(g: GraphContext, x: Value, low: Any = None, high: Any = None) -> Value:
    if all(bound is None or bound.rank == 0 for bound in (low, high)):
        return g.clip(x, low, high)
    x = x if low is None else g.op("Max", x, low)
    return x if high is None else g.op("Min", x, high)


symbolic("aten::clamp_min", promote=common(0, 1))(lambda g, x, low: g.call("aten::clamp", x, low, None))
symbolic("aten::clamp_max", promote=common(0, 1))(lambda g, x, high: g.call("aten::clamp", x, None, high))
