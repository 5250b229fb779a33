"""Rules for elementwise arithmetic."""

import functools
import math
import operator
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.algorithms.bits import integer_power
from torch_onnx_legacy.rewrites.operands import inputs_of, is_fixed
from torch_onnx_legacy.rewrites.table import When, rule

_MOST_FACTORS = 64

rule("Neg")(lambda g, x: x * -1)
rule("Neg")(lambda g, x: 0 - x)
rule("Add")(lambda g, a, b: a - -b if a.dtype.is_signed else None)
rule("Reciprocal")(lambda g, x: 1 / x)
rule("Reciprocal")(lambda g, x: g.unfolded("Pow", x, g.constant(-1, x.dtype)))
rule("Abs")(lambda g, x: g.op("Relu", x) + g.op("Relu", -x) if x.is_floating else None)
rule("Abs")(lambda g, x: g.op("Max", x, -x) if x.dtype.is_signed else x)
rule("Sqrt")(lambda g, x: None if g.may_be_infinite(x) else g.op("Pow", x, 0.5))
rule("Sqrt")(lambda g, x: g.op("Pow", x, 0.5) + g.op("Relu", -x) * 0)  # Pow alone gives inf for -inf.
rule("Neg", When.BEFORE_WIDENING)(lambda g, x: None if x.is_floating else 0 - x)
rule("Sign")(lambda g, x: g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype))


@rule("Sub")
def _subtract(g: Builder, a: Value, b: Value) -> Value:
    return a + -b if a.dtype.is_signed else g.cast(g.cast(a, torch.int64) - g.cast(b, torch.int64), a.dtype)


@rule("Div", rounds=True)
def _divide(g: Builder, a: Value, b: Value) -> Value | None:
    if not a.is_floating:
        return None
    if _may_be_subnormal(b):  # Its reciprocal would overflow, so both are first multiplied by a power of two.
        info = torch.finfo(b.dtype)
        lift = g.op("Where", g.op("Abs", b) < info.tiny, g.constant(1 / info.eps, b.dtype), 1)
        a, b = a * lift, b * lift
    product = a * g.op("Reciprocal", b)
    if b.const is None or not bool((b.const.frexp().mantissa.abs() == 0.5).all()):
        g.near_quotients.add(product)
    return product


def _may_be_subnormal(x: Value) -> bool:
    if x.const is not None:
        return not torch.equal(x.const.reciprocal().isinf(), x.const == 0)
    if (node := x.producer) is None:
        return True
    if node.op_type == "Add":  # As in `x + 1e-8`: 0, or no smaller than the constant's last bit.
        return not any(term.const is not None and bool((term.const.abs() > 1e-30).all()) for term in node.inputs)
    return node.op_type != "Sqrt" and (node.op_type != "Cast" or node.inputs[0].is_floating)


@rule("Log", fault="log-of-subnormal")
def _log_of_subnormal(g: Builder, x: Value) -> Value | None:
    if x.dtype != torch.float32 or not _may_be_subnormal(x):
        return None
    is_tiny = g.cast(x < torch.finfo(x.dtype).tiny, x.dtype)
    return g.plain("Log", x * (is_tiny * (2**23 - 1) + 1)) - is_tiny * (23 * math.log(2))


@rule("Mod", When.BEFORE_WIDENING)
def _mod(g: Builder, a: Value, b: Value, fmod: int = 0) -> Value | None:
    if g.has("Mod"):
        return None
    if a.is_floating:
        return None if a.dtype == torch.float64 else _float_mod(g, a, b)
    rest = a - a / b * b
    return rest if fmod else g.op("Where", ((rest < 0) ^ (b < 0)) & ~g.op("Equal", rest, 0), rest + b, rest)


def _float_mod(g: Builder, a: Value, b: Value) -> Value:
    """Long division in float64, in which a float32 times a digit of 28 bits is exact."""
    dividend, divisor = (g.op("Abs", g.cast(x, torch.float64)) for x in (a, b))
    least = 2.0**-149 if b.const is None else max(2.0**-149, b.const.abs().nan_to_num().min().item())
    rest = dividend
    for place in reversed(range(max(1, math.ceil((128 - math.log2(least)) / 28)))):
        unit = divisor * 2.0 ** (28 * place)
        rest = rest - g.op("Floor", rest / unit) * unit
    return g.op("Where", dividend < divisor, a, g.cast(rest, a.dtype) * g.op("Sign", a))


@rule("Pow", rounds=True)
def _power(g: Builder, x: Value, y: Value) -> Value | None:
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
    base = g.op("Where", x < torch.finfo(x.dtype).min, math.inf, x) if g.may_be_infinite(x) else x
    return _in_float64(g, g.op("Log", g.cast(base, torch.float64)), y, x.dtype)


def _in_float64(g: Builder, logarithm: Value, exponent: Value, dtype: torch.dtype) -> Value:
    """Exp magnifies the rounding of its argument, so that in float32 even 2 ** 10 would not be 1024."""
    return g.cast(g.op("Exp", logarithm * g.cast(exponent, torch.float64)), dtype)


def _whole_power(x: Value, count: int) -> Value:
    if count == 1:
        return x
    even = _whole_power(x * x, count // 2)
    return even * x if count % 2 else even


@rule("Sqrt", fault="sqrt-of-infinity")
def _sqrt_with_infinity(g: Builder, x: Value) -> Value | None:
    is_variance = (terms := inputs_of(x, "Add")) and inputs_of(terms[0], "ReduceMean")  # Left for the runtime to fuse.
    if x.dtype == torch.float64 or is_variance or is_fixed(x):
        return None
    return g.op("Where", x > torch.finfo(x.dtype).max, x, g.plain("Sqrt", x))


@rule("Pow", fault="layer-norm-fusion")
def _square(g: Builder, x: Value, y: Value) -> Value | None:
    return x * x if _mean_taken_from(x) is not None and y.const is not None and y.const.tolist() == 2 else None


@rule("Pow", fault="layer-norm-fusion-axes")
def _square_unless_last_axis(g: Builder, x: Value, y: Value) -> Value | None:
    mean = _mean_taken_from(x)
    return None if mean is None or mean.attributes.get("axes") == (x.rank - 1,) else _square(g, x, y)


def _mean_taken_from(x: Value) -> Any:
    terms = inputs_of(x, "Sub")
    return terms[1].producer if terms and inputs_of(terms[1], "ReduceMean") else None


@rule("Add", fault="bias-gelu-fusion")
def _bias_last(g: Builder, a: Value, b: Value) -> Value | None:
    return b + a if a.is_floating and a.has_rank and b.has_rank and a.rank == 1 < b.rank else None


@rule("Add Sub Mul Div Max Min", fault="limited-broadcasting")
def _without_broadcasting(g: Builder, a: Value, b: Value, node: NodeSpec) -> Value | None:
    op_type, fixed = node.op_type, [x for x in (a, b) if is_fixed(x)]
    if len(fixed) == 2 or (not fixed and a.shape == b.shape):
        return None
    if op_type in ("Max", "Min"):
        if fixed and fixed[0].const is not None and not fixed[0].rank:
            x = b if fixed[0] is a else a
            return g.clip(x, fixed[0]) if op_type == "Max" else g.clip(x, None, fixed[0])
    elif fixed:
        x = b if fixed[0] is a else a
        # It swaps the operands of Div, and inverts or negates a constant in place, under its other users.
        if op_type == "Div":
            return a * (g.op("Pow", b, -1) if x is b else g.op("Reciprocal", b))
        if op_type == "Sub":
            return a + -b
        if fixed[0].numel == 1 or _is_per_channel(fixed[0], x, 1) or (op_type == "Add" and a.shape == b.shape):
            return None
    elif op_type in ("Mul", "Div") and a.rank == b.rank == 4:
        if _is_per_channel(b, a, a.shape[0]) or (op_type == "Mul" and _is_per_channel(a, b, b.shape[0])):
            return None
        if op_type == "Mul" and (a.shape[0], 1, *a.shape[2:]) in (a.shape, b.shape) and a.shape[2:] == b.shape[2:]:
            return None
    refuse(f"The target cannot broadcast {a} with {b} in {op_type}. It takes equal shapes, or a value per channel.")


def _is_per_channel(x: Value, other: Value, batch: dims.Size) -> bool:
    shape = (1,) * (other.rank - x.rank) + x.shape
    return other.rank in (2, 4) and shape == (batch, other.shape[1], *[1] * (other.rank - 2))


@rule("Add Sub Mul Div Pow And Or Xor Equal Less Greater", When.OTHER_VERSION)
def _with_old_broadcasting(
    g: Builder, a: Value, b: Value, broadcast: int = 0, axis: Any = None, *, node: NodeSpec
) -> Any:
    """Before opset 7, `axis` is where the second operand's axes begin."""
    if not broadcast and axis is None:
        return None
    lines_up = axis is None or not broadcast
    return g.op(node.op_type, a, b if lines_up else g.unsqueeze(b, range(b.rank, a.rank - axis % a.rank)))


@rule("Pow", When.OTHER_VERSION)
def _power_of_any_dtypes(g: Builder, x: Value, y: Value, **_: int) -> Value | None:
    """From opset 12 the base may be an integer, and the exponent may have another dtype."""
    if x.is_floating and (x.dtype == y.dtype or (y.const is not None and torch.equal(y.const.to(x.dtype), y.const))):
        return g.op("Pow", x, g.cast(y, x.dtype))
    if g.opset >= 12:
        return None
    if not x.is_floating and not y.is_floating:
        return g.cast(integer_power(g, g.cast(x, torch.int64), g.cast(y, torch.int64)), x.dtype)
    return g.cast(g.op("Pow", g.cast(x, torch.float64), g.cast(y, torch.float64)), x.dtype)


@rule("Mod", When.OTHER_VERSION)
def _floored_mod_of_floats(g: Builder, a: Value, b: Value, fmod: int) -> Value | None:
    """Opset 28 allows it. The result has the divisor's sign, and so has a zero."""
    if fmod or not a.is_floating:
        return None
    rest = g.op("Mod", a, b, fmod_i=1)
    moved = g.op("Where", ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return g.op("Abs", moved) * g.op("Sign", b)


rule("Sum")(lambda g, *terms: functools.reduce(operator.add, terms) if len(terms) > 1 else None)
rule("Mean", rounds=True)(lambda g, *terms: functools.reduce(operator.add, terms) / len(terms))
