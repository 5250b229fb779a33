"""Elementwise building blocks that the arithmetic families share. Their arguments have one dtype already."""

import math
from typing import Any

from torch_onnx_legacy.builder.values import Value


def where(condition: Value, a: Any, b: Any) -> Value:
    """One of `a` and `b` may be a number. ONNX Runtime turns a -0.0 from `a` into 0.0, and keeps one from `b`."""
    return condition.builder.op("Where", condition, a, b)


def where_nan(x: Value, a: Any, b: Value) -> Value:
    """`a` where `x` is NaN, and otherwise `b`. Just `b` if `x` cannot be NaN."""
    return where(is_nan(x), a, b) if x.builder.may_be_nan(x) else b


def where_infinite(x: Value, a: Any, b: Value) -> Value:
    """The same for an infinity of either sign."""
    return where(x.builder.op("IsInf", x), a, b) if x.builder.may_be_infinite(x) else b


def equal(a: Value, b: Any) -> Value:
    return a.builder.op("Equal", a, b)


def maximum(a: Value, b: Any) -> Value:
    return a.builder.op("Max", a, b)


def minimum(a: Value, b: Any) -> Value:
    return a.builder.op("Min", a, b)


def _function(op_type: str) -> Any:
    return lambda x: x.builder.op(op_type, x)


absolute, exp, log, sqrt, sin, cos, floor, nearest, is_nan = map(
    _function, ("Abs", "Exp", "Log", "Sqrt", "Sin", "Cos", "Floor", "Round", "IsNaN")
)


def log1p(x: Value) -> Value:
    # Each quotient undoes the rounding of 1 + x, which has none below 0.5.
    rounded = x + 1
    kept = rounded - 1
    if not x.builder.may_be_infinite(x):
        return log(rounded) + (x - kept) / maximum(rounded, 0.5)
    return where((absolute(kept) > 0) & (x < math.inf), log(rounded) * (x / kept), x)


def expm1(x: Value) -> Value:
    # Near 0, the quotient undoes the rounding of exp(x).
    power = exp(x)
    plain = power - 1
    return where(absolute(plain) > 0, where(absolute(x) < 1, plain * (x / log(power)), plain), x)


def has_minus_sign(x: Value) -> Value:
    """True for -0.0 too. No operator can read the sign of a NaN, which counts as positive."""
    return x + 1 / x < 0


def negated_where(condition: Value, x: Value) -> Value:
    # A product, since Where may lose the sign of a zero.
    return x * where(condition, x.builder.constant(-1, x.dtype), 1)
