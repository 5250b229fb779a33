"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder.values import Scalar
from torch_onnx_legacy.rewrites.algorithms.primitives import (
    absolute,
    cos,
    exp,
    expm1,
    has_minus_sign,
    log,
    log1p,
    negated_where,
    sin,
    sqrt,
    where,
    where_nan,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, floating, parse_args, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype


def _node(op_type: str, g: GraphContext, x: Value) -> Value:
    return g.op(op_type, x)


for _op_type in ("Sin", "Cos", "Tanh", "Exp", "Log", "Sqrt", "Reciprocal"):
    symbolic(f"aten::{_op_type.lower()}", promote=floating(0))(partial(_node, _op_type))
for _op_type in ("Abs", "Neg"):
    symbolic(f"aten::{_op_type.lower()}")(partial(_node, _op_type))


def _atan(g: GraphContext, x: Value) -> Value:
    # The float32 result, plus the small angle that it leaves over.
    x = g.clip(x, -1e30, 1e30)
    angle = g.cast(g.op("Atan", g.cast(x, torch.float32)), x.dtype)
    return angle + (x * cos(angle) - sin(angle)) / (cos(angle) + x * sin(angle))


def _cosh(g: GraphContext, x: Value) -> Value:
    root = exp(absolute(x) / 2)  # exp(x) overflows before cosh(x) does.
    return root * (root / 2) + 0.5 / root / root


def _sinh(g: GraphContext, x: Value) -> Value:
    grown = expm1(x)
    return where(absolute(x) < 1, (grown + grown / (grown + 1)) / 2, _cosh(g, x) * g.op("Tanh", x))


def _asinh(g: GraphContext, x: Value) -> Value:
    size = absolute(x)
    moderate = log1p(size + x * x / (sqrt(x * x + 1) + 1))
    return negated_where(x < 0, where(size > 1e9, log(size) + math.log(2), moderate))


# ONNX Runtime has only float32 kernels for these operators.
_IN_FLOAT64: dict[str, Callable[[GraphContext, Value], Value]] = {
    "Tan": lambda g, x: sin(x) / cos(x),
    "Atan": _atan,
    "Asin": lambda g, x: _atan(g, x / sqrt((1 - x) * (1 + x))),
    "Acos": lambda g, x: _atan(g, sqrt((1 - x) / (1 + x))) * 2,
    "Sinh": _sinh,
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": lambda g, x: _asinh(g, sqrt(x - 1) * sqrt(x + 1)),
    "Atanh": lambda g, x: (log1p(x) - log1p(-x)) / 2,
}


def _float32_node(op_type: str, g: GraphContext, x: Value) -> Value:
    return _IN_FLOAT64[op_type](g, x) if x.dtype == torch.float64 else g.op(op_type, x)


for _op_type in _IN_FLOAT64:
    symbolic(f"aten::{_op_type.lower()}", promote=floating(0))(partial(_float32_node, _op_type))

_FORMULAS: dict[str, Callable[[GraphContext, Value], Value]] = {
    "rsqrt": lambda g, x: g.op("Reciprocal", sqrt(x)),
    "log1p": lambda g, x: log1p(x),
    "expm1": lambda g, x: expm1(x),
    "exp2": lambda g, x: g.op("Pow", g.constant(2, x.dtype), x),
    "deg2rad": lambda g, x: x * (math.pi / 180),
    "rad2deg": lambda g, x: x * (180 / math.pi),
}
for _name, _formula in _FORMULAS.items():
    symbolic(f"aten::{_name}", promote=floating(0, wide=True))(_formula)


def _logarithm(base: int, g: GraphContext, x: Value) -> Value:
    # The base's own powers must give whole numbers, or floor(log2(x)) would be off by one.
    estimate = log(x) / math.log(base)
    info = torch.finfo(x.dtype)
    least = info.tiny * info.eps if base == 2 else info.tiny * base  # Powers of 2 stay exact among the subnormals.
    whole = g.op("Floor", g.clip(estimate + 0.5, round(math.log(least, base)), int(math.log(info.max / 1.5, base))))
    return whole + log(x / g.op("Pow", g.constant(base, x.dtype), whole)) / math.log(base)


for _base in (2, 10):
    symbolic(f"aten::log{_base}", promote=floating(0, wide=True))(partial(_logarithm, _base))


def _rounding(op_type: str, g: GraphContext, x: Value) -> Value:
    return g.op(op_type, x) if x.is_floating else x


for _op_type in ("Floor", "Ceil", "Round"):
    symbolic(f"aten::{_op_type.lower()}.default")(partial(_rounding, _op_type))


@symbolic("aten::round.decimals", "aten::special_round", promote=common(0, wide=True))
@parse_args("v", "i")
def round_to_decimals(g: GraphContext, x: Value, decimals: int = 0) -> Value:
    if not decimals or not x.is_floating:
        return _rounding("Round", g, x)
    unit = 10.0 ** abs(decimals)
    return g.op("Round", x * unit) / unit if decimals > 0 else g.op("Round", x / unit) * unit


@symbolic("aten::trunc")
def trunc(g: GraphContext, x: Value) -> Value:
    return where(x > 0, g.op("Floor", x), g.op("Ceil", x)) if x.is_floating else x


@symbolic("aten::frac")
def frac(g: GraphContext, x: Value) -> Value:
    return x - trunc(g, x)


@symbolic("aten::sign", "aten::sgn")
def sign(g: GraphContext, x: Value) -> Value:
    if g.may_be_nan(x):  # ONNX's Sign passes it on, where PyTorch gives 0.
        return g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)
    return x if x.dtype == torch.bool else g.op("Sign", x)


@symbolic("aten::signbit")
def signbit(g: GraphContext, x: Value) -> Value:
    return has_minus_sign(x) if x.is_floating else x < 0


@symbolic("aten::angle", promote=floating(0))
def angle(g: GraphContext, x: Value) -> Value:
    # PyTorch's versions differ on whether -0.0 is negative here.
    is_negative = has_minus_sign(x) if torch.tensor(-0.0, device="cpu").angle() else x < 0
    return where_nan(x, x, g.cast(is_negative, x.dtype) * math.pi)


@symbolic("aten::square")
def square(g: GraphContext, x: Value) -> Value:
    x = g.cast(x, torch.int64 if x.dtype == torch.bool else None)
    return x * x


def _classify(test: Callable[[GraphContext, Value], Value], of_integers: bool, g: GraphContext, x: Value) -> Value:
    return test(g, x) if x.is_floating else g.full(x.shape, of_integers, torch.bool)


_TESTS: dict[str, Callable[[GraphContext, Value], Value]] = {
    "isnan": partial(_node, "IsNaN"),
    "isinf": partial(_node, "IsInf"),
    "isposinf": lambda g, x: x > torch.finfo(x.dtype).max,
    "isneginf": lambda g, x: x < torch.finfo(x.dtype).min,
    "isfinite": lambda g, x: absolute(x) < math.inf,
}
for _name, _test in _TESTS.items():
    symbolic(f"aten::{_name}")(partial(_classify, _test, _name == "isfinite"))


@symbolic("aten::nan_to_num")
def nan_to_num(g: GraphContext, x: Value, nan: Scalar | None = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.is_floating:
        return x
    largest = torch.finfo(x.dtype).max
    result = where(x > largest, largest if posinf is None else posinf, x)
    result = where(x < -largest, -largest if neginf is None else neginf, result)
    return where(g.op("IsNaN", x), 0 if nan is None else nan, result)


@symbolic("aten::frexp")
def frexp(g: GraphContext, x: Value) -> tuple[Value, Value]:
    wide = g.cast(x, compute_dtype(x.dtype))
    size = absolute(wide)
    is_ordinary = (size > 0) & (size < math.inf) if g.may_be_infinite(x) else size > 0
    estimate = where(is_ordinary, g.op("Floor", log(size) / math.log(2) + 0.5), 0)
    half = g.op("Floor", estimate / 2)  # In two steps, since the whole power may overflow.
    scaled = wide * g.call("aten::exp2", -half) * g.call("aten::exp2", half - estimate)
    excess = g.cast(is_ordinary & ~(absolute(scaled) < 1), wide.dtype)
    return g.cast(scaled / (excess + 1), x.dtype), g.cast(estimate + excess, torch.int32)
