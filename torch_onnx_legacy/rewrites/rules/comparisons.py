"""Rules for comparisons and logic, and for `Max`, `Min` and `Clip`."""

import functools
import math
import operator
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION

_SMALL_BOUND = 8  # A shift by more would cost digits of the results near 0.


@rule("Less", opsets=(7, 8))
def _less_of_int64(g: Builder, a: Value, b: Value) -> Value | None:
    """These opsets compare only floats. int64 fits into none, but its two halves do."""
    if a.dtype != torch.int64:
        return None
    high_a, high_b = a / 2**32, b / 2**32
    low = (a - high_a * 2**32) - (b - high_b * 2**32)
    return g.cast(high_a - high_b, torch.float64) * 2**32 + g.cast(low, torch.float64) < 0


rule("IsNaN")(lambda g, x: ~((x < math.inf) | (x > -math.inf)))
rule("Greater")(lambda g, a, b: b < a)
rule("Less")(lambda g, a, b: b > a)
rule("And")(lambda g, a, b: ~(~a | ~b))
rule("Or")(lambda g, a, b: ~(~a & ~b))
rule("Xor")(lambda g, a, b: (a | b) & ~(a & b))
rule("Not")(lambda g, x: g.cast(x, torch.float32) < 0.5)
rule("And")(lambda g, a, b: g.cast(g.cast(a, torch.float32) * g.cast(b, torch.float32), torch.bool))
rule("Or")(lambda g, a, b: g.cast(g.cast(a, torch.float32) + g.cast(b, torch.float32), torch.bool))


@rule("LessOrEqual GreaterOrEqual", When.BEFORE_WIDENING)
def _order_or_equal(g: Builder, a: Value, b: Value, node: NodeSpec) -> Value:
    strict, opposite = ("Less", "Greater") if node.op_type == "LessOrEqual" else ("Greater", "Less")
    if g.may_be_nan(a) or g.may_be_nan(b):
        return g.op(strict, a, b) | g.op("Equal", a, b)  # Negating the opposite would be true for NaN.
    return ~g.op(opposite, a, b)


@rule("Equal", When.BEFORE_WIDENING)
def _equal_of_floats(g: Builder, a: Value, b: Value) -> Value | None:
    return _equal(g, a, b) if a.is_floating and g.opset < 11 else None


@rule("Equal")
def _equal(g: Builder, a: Value, b: Value) -> Value:
    if a.dtype == torch.bool:
        return ~(a ^ b)
    unordered = (g.op("IsNaN", x) for x in (a, b) if g.may_be_nan(x))
    return ~functools.reduce(operator.or_, unordered, (a < b) | (a > b))


@rule("IsInf", When.BEFORE_WIDENING)
def _is_inf(g: Builder, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    largest = torch.finfo(x.dtype).max
    if detect_negative and detect_positive:
        return g.op("Abs", x) > largest
    return x > largest if detect_positive else x < -largest


@rule("Max Min Sum Mean", When.ALWAYS, opsets=(7,))
def _broadcast_first(g: Builder, *values: Value, node: NodeSpec) -> Value | None:
    """They broadcast only from opset 8."""
    if not values[0].is_floating or len({value.shape for value in values}) == 1:
        return None
    return g.op(node.op_type, *g.broadcast(*values))


@rule("Max Min", fault="extreme-of-nan")
def _extreme_with_nan(g: Builder, *values: Value, node: NodeSpec) -> Value | None:
    unknown = [x for x in values if x.const is None or x.const.isnan().any()]
    if not values[0].is_floating:
        return None
    result = g.plain(node.op_type, *unknown, *(x for x in values if x not in unknown))
    if len(unknown) == 1 and all(x.numel == 1 for x in values if x not in unknown):
        return result  # The first operand's NaN is kept.
    for x in unknown:
        result = g.op("Where", g.op("IsNaN", x), x, result)
    return result


@rule("Max Min", When.BEFORE_WIDENING)
def _extreme_of_integers(g: Builder, *values: Value, node: NodeSpec) -> Value | None:
    if values[0].is_floating:
        return None
    wins = "Greater" if node.op_type == "Max" else "Less"
    return functools.reduce(lambda a, b: g.op("Where", g.op(wins, a, b), a, b), values)


@rule("Max Min")
def _extreme_by_clip(g: Builder, x: Value, *others: Value, node: NodeSpec) -> Value | None:
    if len(others) != 1 or others[0].const is None or others[0].rank or not x.is_floating or others[0].const.isnan():
        return None
    return g.clip(x, others[0], None) if node.op_type == "Max" else g.clip(x, None, others[0])


@rule("Max Min")
def _extreme_by_where(g: Builder, *values: Value, node: NodeSpec) -> Value:
    def pick(a: Value, b: Value) -> Value:
        wins = a < b if node.op_type == "Max" else b < a
        return g.op("Where", wins | g.op("IsNaN", b) if g.may_be_nan(b) else wins, b, a)

    return functools.reduce(pick, values)


@rule("Clip", When.OTHER_VERSION)
def _clip_of_any_version(g: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        return x
    low, high = (end if end is None else g.sizes.with_rank(g.tensor(end, x.dtype), 0) for end in (min, max))
    are_fixed = low is not None and high is not None and low.const is not None and high.const is not None
    return g.clip(x, g.op("Min", low, high) if are_fixed else low, high)  # Older kernels reject crossed bounds.


@rule("Clip", When.BEFORE_WIDENING)
def _clip(g: Builder, x: Value, low: Any = None, high: Any = None, **bounds: float) -> Value | None:
    if x.dtype in HALF_PRECISION:
        return None
    low, high = bounds.get("min", low), bounds.get("max", high)
    x = x if low is None else g.op("Max", x, low)
    return x if high is None else g.op("Min", x, high)


@rule("Clip", When.ALWAYS)
def _clip_float64(g: Builder, x: Value, *bounds: Value | None, **_: float) -> Value | None:
    """ONNX Runtime's optimizer fails to load a float64 Clip that it can fuse with a Relu before it."""
    is_at_risk = x.dtype == torch.float64 and bounds and not g.replacing and g.has("Max") and g.has("Min")
    return _clip(g, x, *bounds) if is_at_risk else None


@rule("Clip")
def _clip_half_precision(g: Builder, x: Value, *bounds: Value | None, **fixed: float) -> Value | None:
    if x.dtype == torch.float32 or x.dtype == torch.float64 or not x.is_floating:
        return None
    wide = (None if value is None else g.cast(value, torch.float32) for value in (x, *bounds))
    return g.cast(g.node("Clip", list(wide), fixed, 1)[0], x.dtype)


@rule("Clip", fault="clip-bounds-as-inputs")
def _clip_without_bounds(g: Builder, x: Value, *bounds: Value | None, **attributes: float) -> Value | None:
    if not bounds:
        return None
    given = g.require_constant([*bounds, None][:2])
    low, high = (end if bound is None else bound for bound, end in zip(given, (-math.inf, math.inf)))
    if high == math.inf and low > -_SMALL_BOUND:
        return g.op("Relu", x - low) + low if low else g.op("Relu", x)
    if low == -math.inf and high < _SMALL_BOUND:
        return high - g.op("Relu", high - x)
    if -_SMALL_BOUND < low < high < math.inf:
        scaled = g.op("HardSigmoid", x, alpha_f=1 / (high - low), beta_f=-low / (high - low)) * (high - low)
        return scaled + low if low else scaled
    return _clip(g, x, *bounds)
