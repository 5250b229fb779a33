"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
from typing import TYPE_CHECKING

import torch

from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering import before_opset_9
from torch_onnx_legacy.lowering.substitutes.table import instead_of

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext

_MOST_FACTORS = 64
_ALL_WHOLE_FROM = 2.0**52

instead_of("Neg")(lambda g, x: x * -1)
instead_of("Neg")(lambda g, x: 0 - x)
instead_of("Add")(lambda g, a, b: a - -b if a.dtype.is_signed else None)
instead_of("Reciprocal")(lambda g, x: 1 / x)
instead_of("Reciprocal")(lambda g, x: g.unfolded("Pow", x, g.constant(-1, x.dtype)))
instead_of("Abs")(lambda g, x: g.op("Relu", x) + g.op("Relu", -x) if x.is_floating else None)
instead_of("Abs")(lambda g, x: g.op("Max", x, -x) if x.dtype.is_signed else x)
instead_of("Sqrt")(lambda g, x: g.op("Pow", x, 0.5) + g.op("Relu", -x) * 0)  # Pow alone gives inf for -inf.
instead_of("Sign")(before_opset_9.sign)
instead_of("IsNaN")(before_opset_9.is_nan)
instead_of("Greater")(lambda g, a, b: b < a)
instead_of("Less")(lambda g, a, b: b > a)
instead_of("And")(lambda g, a, b: ~(~a | ~b))
instead_of("Or")(lambda g, a, b: ~(~a & ~b))
instead_of("Xor")(lambda g, a, b: (a | b) & ~(a & b))
instead_of("Not")(lambda g, x: g.cast(x, torch.float32) < 0.5)
instead_of("And")(lambda g, a, b: g.cast(g.cast(a, torch.float32) * g.cast(b, torch.float32), torch.bool))
instead_of("Or")(lambda g, a, b: g.cast(g.cast(a, torch.float32) + g.cast(b, torch.float32), torch.bool))
instead_of("Ceil")(lambda g, x: -g.op("Floor", -x))
instead_of("Floor")(lambda g, x: -g.op("Ceil", -x))


@instead_of("Sub")
def _subtract(g: "GraphContext", a: Value, b: Value) -> Value:
    return a + -b if a.dtype.is_signed else g.cast(g.cast(a, torch.int64) - g.cast(b, torch.int64), a.dtype)


@instead_of("Div", rounds=True)
def _divide(g: "GraphContext", a: Value, b: Value) -> Value | None:
    if not a.is_floating:
        return None
    if b.const is not None and not torch.equal(b.const.reciprocal().isinf(), b.const == 0):
        return None
    product = a * g.op("Reciprocal", b)
    if b.const is None or not bool((b.const.frexp().mantissa.abs() == 0.5).all()):
        g.near_quotients.add(product)
    return product


@instead_of("Pow", rounds=True)
def _power(g: "GraphContext", x: Value, y: Value) -> Value | None:
    if x.is_floating and x.const is not None and bool(((x.const > 0) & (x.const != 1) & x.const.isfinite()).all()):
        return _in_float64(g, g.constant(x.const.double().log()), y, x.dtype)
    if y.const is None or y.numel != 1 or y.rank > x.rank:
        return None
    exponent = y.const.item()
    if 0 < abs(exponent) <= _MOST_FACTORS and exponent == int(exponent) and (x.is_floating or exponent > 0):
        return _whole_power(x if exponent > 0 else g.op("Reciprocal", x), int(abs(exponent)))
    if not x.is_floating or not math.isfinite(exponent) or exponent == int(exponent):
        return None
    if abs(exponent) == 0.5:
        return g.op("Sqrt", x) if exponent > 0 else g.op("Reciprocal", g.op("Sqrt", x))
    base = g.op("Where", x < torch.finfo(x.dtype).min, math.inf, x)
    return _in_float64(g, g.op("Log", g.cast(base, torch.float64)), y, x.dtype)


def _in_float64(g: "GraphContext", logarithm: Value, exponent: Value, dtype: torch.dtype) -> Value:
    """Exp magnifies the rounding of its argument, so that in float32 even 2 ** 10 would not be 1024."""
    return g.cast(g.op("Exp", logarithm * g.cast(exponent, torch.float64)), dtype)


def _whole_power(x: Value, count: int) -> Value:
    if count == 1:
        return x
    even = _whole_power(x * x, count // 2)
    return even * x if count % 2 else even


@instead_of("Floor")
def _floor(g: "GraphContext", x: Value) -> Value:
    whole = g.cast(g.cast(x, torch.int64), x.dtype)
    fits = g.cast(g.op("Abs", x), torch.float32) < _ALL_WHOLE_FROM
    return g.op("Where", fits, whole - g.cast(x < whole, x.dtype), x)


@instead_of("Equal")
def _equal(g: "GraphContext", a: Value, b: Value) -> Value:
    if a.dtype == torch.bool:
        return ~(a ^ b)
    differs = (a < b) | (b < a)
    return ~(differs | g.op("IsNaN", a) | g.op("IsNaN", b) if a.is_floating else differs)


def _extreme_by_clip(is_max: bool, g: "GraphContext", x: Value, *others: Value) -> Value | None:
    if len(others) != 1 or others[0].const is None or others[0].rank or not x.is_floating or others[0].const.isnan():
        return None
    return g.clip(x, others[0], None) if is_max else g.clip(x, None, others[0])


def _extreme_by_where(is_max: bool, g: "GraphContext", *values: Value) -> Value:
    def pick(a: Value, b: Value) -> Value:
        wins = a < b if is_max else b < a
        may_be_nan = b.is_floating and (b.const is None or bool(b.const.isnan().any()))
        return g.op("Where", wins | g.op("IsNaN", b) if may_be_nan else wins, b, a)

    return functools.reduce(pick, values)


for _op_type in ("Max", "Min"):
    for _function in (_extreme_by_clip, _extreme_by_where):
        instead_of(_op_type)(functools.partial(_function, _op_type == "Max"))


@instead_of("Clip")
def _clip_half_precision(g: "GraphContext", x: Value, *bounds: Value | None, **fixed: float) -> Value | None:
    if x.dtype == torch.float32 or x.dtype == torch.float64 or not x.is_floating:
        return None
    wide = (None if value is None else g.cast(value, torch.float32) for value in (x, *bounds))
    return g.cast(g.node("Clip", list(wide), fixed, 1)[0], x.dtype)
