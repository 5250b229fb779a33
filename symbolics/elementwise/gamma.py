"""The logarithm of the gamma function, its derivatives, and the Hurwitz zeta function."""

import math

import torch

from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, cos, equal, floor, log, nearest, sin, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, parse_args, symbolic

from .chebyshev_fit import fitted, polynomial

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_LARGE = 9  # From here on, the asymptotic series with these numbers reach float64's accuracy.


def _bernoulli(x: Value) -> list[tuple[int, float]]:
    return list(_BERNOULLI.items())[: None if x.dtype == torch.float64 else 3]


def _is_whole(x: Value) -> Value:
    return equal(floor(x), x)


@fitted(0, math.log(_LARGE))
def _lgamma_without_zeros(log_x: torch.Tensor) -> torch.Tensor:
    x = log_x.exp()
    return x.lgamma() / ((x - 1) * (x - 2))


@symbolic("aten::lgamma", promote=floating(0, wide=True))
def lgamma(g: GraphContext, x: Value) -> Value:
    size = absolute(x)
    is_small = size < 1
    offset = where(is_small, size, size - 1)  # lgamma(x) is lgamma(x + 1) - log(x).
    near = _lgamma_without_zeros(log(offset + 1)) * offset * (offset - 1) - where(is_small, log(size), 0)
    series = polynomial(1 / (size * size), [b / (n * (n - 1)) for n, b in _bernoulli(x)]) / size
    stirling = (size - 0.5) * (log(size) - 1) + (series + (math.log(math.tau) - 1) / 2)
    positive = where(size < _LARGE, near, stirling)
    reflected = -log(absolute(sin((x - nearest(x)) * math.pi)) / math.pi) - log(size) - positive
    return where(x < 0, where(_is_whole(x), math.inf, reflected), positive)


@symbolic("aten::mvlgamma", "aten::special_multigammaln", promote=floating(0, wide=True))
@parse_args("v", "i")
def mvlgamma(g: GraphContext, x: Value, count: int) -> Value:
    terms = lgamma(g, g.unsqueeze(x, [-1]) - [index / 2 for index in range(count)])
    return g.reduce("ReduceSum", terms, [-1]) + count * (count - 1) / 4 * math.log(math.pi)


@symbolic("aten::digamma", "aten::special_psi", promote=floating(0, wide=True))
def digamma(g: GraphContext, x: Value) -> Value:
    start = where(x < 0, 1 - x, x)
    far = start + _LARGE
    total = log(far) - 0.5 / far - polynomial(1 / (far * far), [b / n for n, b in _bernoulli(x)]) / (far * far)
    for step in reversed(range(_LARGE)):
        total = total - 1 / (start + step if step else start)
    angle = (x - nearest(x)) * math.pi
    return where(x < 0, where(_is_whole(x), math.nan, total - cos(angle) / sin(angle) * math.pi), total)


def _zeta_of_positive(g: GraphContext, s: Value, q: Value) -> Value:
    """The first terms, and the Euler-Maclaurin formula for the others."""
    far = q + _LARGE
    rising, corrections = s / far, g.constant(0.5, q.dtype)
    for n, b in _bernoulli(q):
        corrections = corrections + rising * (b / math.factorial(n))
        rising = rising * ((s + (n - 1)) * (s + n)) / (far * far)
    total = g.op("Pow", far, 1 - s) / (s - 1) + g.op("Pow", far, -s) * corrections
    for step in reversed(range(_LARGE)):
        total = total + g.op("Pow", q + step, -s)
    return total


@symbolic("aten::special_zeta", promote=floating(0, 1))
def zeta(g: GraphContext, s: Value, q: Value) -> Value:
    """Computed in float64, as PyTorch does."""
    dtype, s, q = q.dtype, g.cast(s, torch.float64), g.cast(q, torch.float64)
    fraction = q - floor(q)
    # The terms with a negative base are the difference of two more such sums.
    mirrored = _zeta_of_positive(g, s, floor(q) + 1 - q) - _zeta_of_positive(g, s, 1 - q)
    ahead = _zeta_of_positive(g, s, where(q < 0, fraction, q))
    behind = where(_is_whole(q), math.inf, ahead + mirrored * g.op("Pow", g.constant(-1, s.dtype), s))
    return g.cast(
        where(equal(s, 1), math.inf, where((s < 1) | equal(q, math.inf), math.nan, where(q <= 0, behind, ahead))), dtype
    )


@symbolic("aten::polygamma", "aten::special_polygamma", promote=floating(1, wide=True))
@parse_args("i", "v")
def polygamma(g: GraphContext, order: int, x: Value) -> Value:
    """Computed in float64 for `n` of 2 or more."""
    if order == 0:
        return digamma(g, x)
    if order == 1:
        # PyTorch does not reduce this angle, so its poles at the negative integers are large and finite.
        sine, is_reflected = sin(x * math.pi), x < 0.5
        positive = _zeta_of_positive(g, g.constant(2, x.dtype), where(is_reflected, 1 - x, x))
        return where(is_reflected, math.pi**2 / (sine * sine) - positive, positive)
    return g.call("aten::special_zeta", order + 1, x) * float((-1) ** (order + 1) * math.factorial(order))
