"""Elementwise arithmetic on two tensors."""

import math
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder.values import Scalar
from torch_onnx_legacy.rewrites.algorithms.bits import integer_power
from torch_onnx_legacy.rewrites.algorithms.primitives import (
    absolute,
    equal,
    exp,
    has_minus_sign,
    is_nan,
    log1p,
    negated_where,
    sqrt,
    where,
    where_infinite,
    where_nan,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, floating, is_constant, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION, compute_dtype


@symbolic("aten::add", promote=common(0, 1))
def add(g: GraphContext, a: Value, b: Value, alpha: Scalar = 1) -> Value:
    return a | g.scale(b, alpha) if a.dtype == torch.bool else a + g.scale(b, alpha)


symbolic("aten::sub", promote=common(0, 1))(lambda g, a, b, alpha=1: a - g.scale(b, alpha))
symbolic("aten::rsub", promote=common(0, 1))(lambda g, a, b, alpha=1: b - g.scale(a, alpha))
symbolic("aten::div", promote=floating(0, 1, wide_numbers=True))(lambda g, a, b: a / b)


@symbolic("aten::mul", promote=common(0, 1, wide_numbers=True))
def mul(g: GraphContext, a: Value, b: Value) -> Value:
    return a & b if a.dtype == torch.bool else a * b


@symbolic("aten::div.Tensor_mode", "aten::div.Scalar_mode", promote=common(0, 1, wide_numbers=True))
def div_rounding(g: GraphContext, a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return g.call("aten::floor_divide", a, b)
    return g.call("aten::trunc", a / b) if rounding_mode else g.call("aten::div", a, b)


@symbolic("aten::floor_divide", promote=common(0, 1, wide=True))
def floor_divide(g: GraphContext, a: Value, b: Value) -> Value:
    if not a.is_floating:
        return g.floor_divide(a, b)
    # The rounded quotient can reach a whole number that the exact one stays below, as in 1 // 0.1.
    rest = g.op("Mod", a, b, fmod_i=1)
    whole = g.op("Round", (a - rest) / b) - g.cast(_has_other_sign(rest, b), a.dtype)
    return whole if b.const is not None and b.const.all() else where(equal(b, 0), a / b, whole)


@symbolic("aten::fmod", promote=common(0, 1))
def fmod(g: GraphContext, a: Value, b: Value) -> Value:
    # Older runtimes take an integer Mod with fmod=1 through float64.
    return g.op("Mod", a, b, fmod_i=1) if a.is_floating else a - a / b * b


@symbolic("aten::remainder", promote=common(0, 1))
def remainder(g: GraphContext, a: Value, b: Value) -> Value:
    if not a.is_floating:
        return g.op("Mod", a, b)
    rest = g.op("Mod", a, b, fmod_i=1)
    return where(_has_other_sign(rest, b), rest + b, rest)


def _has_other_sign(rest: Value, b: Value) -> Value:
    if b.const is not None and (b.const > 0).all():
        return rest < 0
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


@symbolic("aten::pow", promote=common(0, 1, wide_numbers=True))
def power(g: GraphContext, a: Value, b: Value) -> Value:
    """On integers it is exact, by repeated squaring: a few nodes for each bit of the exponent."""
    return g.op("Pow", a, b) if a.is_floating else integer_power(g, a, b)


@symbolic("aten::pow.Tensor_Scalar", promote=common(0, 1, wide_numbers=True))
def power_of_number(g: GraphContext, a: Value, b: Value) -> Value:
    # PyTorch takes roots for these, which differ from Pow at minus infinity.
    root = {0.5: "aten::sqrt", -0.5: "aten::rsqrt"}.get(b.const.item()) if b.const is not None else None
    return g.call(root, a) if root else power(g, a, b)


@symbolic("aten::float_power")
def float_power(g: GraphContext, a: Any, b: Any) -> Value:
    build = power if isinstance(b, Value) else power_of_number
    return build(g, g.cast(a, torch.float64), g.cast(b, torch.float64))


@symbolic("aten::ldexp")
def ldexp(g: GraphContext, x: Value, exponent: Value) -> Value:
    if not x.is_floating or exponent.is_floating:
        return g.call("aten::mul", x, g.call("aten::pow", 2.0, exponent))
    # In three steps, since the power alone may overflow where the product does not.
    wide = g.cast(x, compute_dtype(x.dtype))
    reach = 3 * int(math.log2(torch.finfo(wide.dtype).max) - 3)
    total = g.clip(g.cast(exponent, wide.dtype), -reach, reach)
    third = g.op("Floor", total / 3)
    step = g.call("aten::exp2", third)
    return g.cast(wide * step * step * g.call("aten::exp2", total - third * 2), x.dtype)


def _extreme(op_type: str, g: GraphContext, a: Value, b: Value) -> Value:
    return g.op(op_type, a, b)


def _extreme_number(op_type: str, g: GraphContext, a: Value, b: Value) -> Value:
    plain = g.op(op_type, a, b)
    return where(is_nan(a), b, where(is_nan(b), a, plain)) if a.is_floating else plain


for _name in ("max", "min"):
    _op_type = _name.capitalize()
    symbolic(f"aten::{_name}imum", f"aten::{_name}.other", promote=common(0, 1))(partial(_extreme, _op_type))
    symbolic(f"aten::f{_name}", promote=common(0, 1))(partial(_extreme_number, _op_type))


@symbolic("aten::clamp", promote=common(0, 1, 2))
def clamp(g: GraphContext, x: Value, low: Any = None, high: Any = None) -> Value:
    if all(bound is None or _is_plain_number(bound) for bound in (low, high)):
        are_crossed = low is not None and high is not None and is_constant([low, high]) and low.const > high.const
        return g.clip(x, high if are_crossed else low, high)  # Runtimes reject crossed bounds.
    x = x if low is None else g.op("Max", x, low)
    return x if high is None else g.op("Min", x, high)


def _is_plain_number(bound: Value) -> bool:
    # Clip ignores a NaN bound, which PyTorch passes on.
    return bound.rank == 0 and (bound.const is None or not bound.const.isnan())


symbolic("aten::clamp_min", promote=common(0, 1))(lambda g, x, low: g.call("aten::clamp", x, low, None))
symbolic("aten::clamp_max", promote=common(0, 1))(lambda g, x, high: g.call("aten::clamp", x, None, high))


@symbolic("aten::atan2", promote=floating(0, 1, wide=True))
def atan2(g: GraphContext, y: Value, x: Value) -> Value:
    rise, run = absolute(y), absolute(x)
    # 0 / 0 and inf / inf stand for the slopes 0 and 1.
    slope = where(equal(rise, run), g.cast(rise > 0, y.dtype), rise / run)
    angle = g.call("aten::atan", slope)
    return negated_where(has_minus_sign(y), where(has_minus_sign(x), math.pi - angle, angle))


@symbolic("aten::copysign", promote=floating(0, 1))
def copysign(g: GraphContext, size: Value, sign: Value) -> Value:
    return negated_where(has_minus_sign(sign), absolute(size))


@symbolic("aten::hypot", promote=floating(0, 1, wide=True))
def hypot(g: GraphContext, a: Value, b: Value) -> Value:
    a, b = absolute(a), absolute(b)
    longer = g.op("Max", a, b)
    ratio = where(longer > 0, g.op("Min", a, b) / longer, 0)  # The squares themselves could overflow.
    return where_infinite(a, math.inf, where_infinite(b, math.inf, longer * sqrt(ratio * ratio + 1)))


def _log_add_exp(log_of_base: float, g: GraphContext, a: Value, b: Value) -> Value:
    gap = absolute(a - b)
    if g.may_be_infinite(a) and g.may_be_infinite(b):
        gap = where(gap > 0, gap, 0)  # Equal infinities give NaN.
    return g.op("Max", a, b) + g.scale(log1p(exp(gap * -log_of_base)), 1 / log_of_base)


symbolic("aten::logaddexp", promote=floating(0, 1, wide=True))(partial(_log_add_exp, 1))
symbolic("aten::logaddexp2", promote=floating(0, 1, wide=True))(partial(_log_add_exp, math.log(2)))


def _times_logarithm(logarithm: str, g: GraphContext, x: Value, y: Value) -> Value:
    return where(equal(x, 0) & ~is_nan(y) if g.may_be_nan(y) else equal(x, 0), 0, x * g.call(logarithm, y))


symbolic("aten::xlogy", "aten::special_xlogy", promote=floating(0, 1, wide=True))(
    partial(_times_logarithm, "aten::log")
)
symbolic("aten::special_xlog1py", promote=floating(0, 1, wide=True))(partial(_times_logarithm, "aten::log1p"))


@symbolic("aten::heaviside", promote=common(0, 1))
def heaviside(g: GraphContext, x: Value, at_zero: Value) -> Value:
    return where(equal(x, 0), at_zero, g.cast(x > 0, x.dtype))


@symbolic("aten::lerp", promote=common(0, 1, 2, wide=True))
def lerp(g: GraphContext, start: Value, end: Value, weight: Value) -> Value:
    # From the nearer end, so that the weights 0 and 1 give the ends themselves.
    span, is_near_start = end - start, absolute(weight) < 0.5
    if weight.const is not None and not weight.rank:
        return start + weight * span if is_near_start.const else end + (weight - 1) * span
    return where(is_near_start, start, end) + where(is_near_start, weight, weight - 1) * span


symbolic("aten::addcmul", promote=common(0, 1, 2, wide=True))(lambda g, x, a, b, value=1: x + g.scale(a, value) * b)
symbolic("aten::addcdiv", promote=floating(0, 1, 2, wide=True))(lambda g, x, a, b, value=1: x + g.scale(a, value) / b)


@symbolic("aten::nextafter", promote=floating(0, 1))
def nextafter(g: GraphContext, x: Value, toward: Value) -> Value:
    """Needs float32 or float64."""
    if x.dtype in HALF_PRECISION:
        refuse("Runtimes compute half precision in float32, which has other neighbours. Cast to float32 first.")
    info = torch.finfo(x.dtype)
    # A little over half the spacing rounds to the neighbour. Tiny numbers are scaled so that it does not underflow.
    scale = where(absolute(x) < 1, g.constant(info.eps**-3, x.dtype), 1)
    step = g.op("Max", absolute(x * scale) * (info.eps / 2 * (1 + info.eps)), scale * (info.tiny * info.eps))
    moved = (x * scale + negated_where(toward < x, step)) / scale
    moved = where_infinite(x, g.clip(x, info.min, info.max), moved)
    return where((x < toward) | (x > toward), moved, where_nan(x, x, toward))
