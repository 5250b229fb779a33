"""The regularized incomplete gamma functions: a series below `x = a + 1`, and a continued fraction above."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.iteration import repeat_while
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, exp, log, sqrt, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, symbolic

_NEARLY_NORMAL = 1e7
"""Above this `a`, the cube root of a gamma variable is normal to within 1e-9."""
_MOST_TERMS = 50_000


def _ratio_to_density(g: GraphContext, a: Value, x: Value, is_low: Value) -> Value:
    """P where `is_low`, and otherwise Q, over `x^a e^-x / gamma(a)`. The fraction is summed by Lentz's method."""

    def step(k: Size, total: Value, term: Value, c: Value, d: Value, _: Value) -> Sequence[Value]:
        n = g.tensor(k + 1, a.dtype)
        numerator, denominator = n * (a - n), x - a + (n * 2 + 1)
        term, c, d = term * x / (a + n), denominator + numerator / c, 1 / (denominator + numerator * d)
        change = where(is_low, term / total, c * d - 1)
        return total + total * change, term, c, d, g.call("aten::any", absolute(change) > 1e-15)

    first = 1 / (x - a + 1)
    start = [where(is_low, 1 / a, first), 1 / a, g.full(a.shape, 1e300, a.dtype), first, g.constant(True)]
    return repeat_while(g, _MOST_TERMS, start, step, lambda *state: state[-1])[0]


def _incomplete_gamma(is_upper: bool, g: GraphContext, a: Value, x: Value) -> Value:
    """A Loop, in float64."""
    dtype, (a, x) = a.dtype, g.broadcast(g.cast(a, torch.float64), g.cast(x, torch.float64))
    is_inner = (a > 0) & (x > 0) & (a < math.inf) & (x < math.inf)
    order, point = (where(is_inner & (a < _NEARLY_NORMAL), value, 1) for value in (a, x))
    is_low = point < order + 1
    part = _ratio_to_density(g, order, point, is_low) * exp(order * log(point) - point - g.call("aten::lgamma", order))
    deviation = (g.op("Pow", x / a, 1 / 3) - 1 + 1 / (a * 9)) * sqrt(a * 4.5)
    normal = g.call("aten::erfc", deviation if is_upper else -deviation) / 2
    inner = where(a < _NEARLY_NORMAL, where(~is_low if is_upper else is_low, part, 1 - part), normal)
    is_before = (equal(x, 0) & ~(a <= 0)) | (equal(a, math.inf) & ~(x < 0) & ~equal(x, math.inf))
    is_after = (equal(a, 0) & (x > 0)) | (equal(x, math.inf) & ~(a < 0) & ~equal(a, math.inf))
    edge = where(is_before | is_after, g.cast(is_before if is_upper else is_after, a.dtype), math.nan)
    return g.cast(where(is_inner, inner, edge), dtype)


symbolic("aten::igamma", "aten::special_gammainc", promote=floating(0, 1))(partial(_incomplete_gamma, False))
symbolic("aten::igammac", "aten::special_gammaincc", promote=floating(0, 1))(partial(_incomplete_gamma, True))
