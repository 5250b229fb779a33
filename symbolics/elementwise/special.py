"""The error function and its relatives, and the small formulas of `torch.special`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.rewrites.algorithms.primitives import (
    absolute,
    equal,
    exp,
    floor,
    log,
    log1p,
    minimum,
    negated_where,
    sin,
    sqrt,
    where,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, symbolic

from .chebyshev_fit import fitted

_ROOT_2 = math.sqrt(2)
_TAIL = 3  # The value of -log(1 - erf(x)**2) at which the inverse changes series.


@fitted(0, 1)
def _erfcx_series(t: torch.Tensor) -> torch.Tensor:
    return torch.special.erfcx(2 / t - 2) / t


def _erfcx_of_size(x: Value) -> Value:
    t = 2 / (absolute(x) + 2)
    return _erfcx_series(t) * t


def _exp_of_square(x: Value, sign: int) -> Value:
    # The exponential would magnify the rounding of x * x. The square of the leading bits is exact.
    size = minimum(absolute(x), 30)
    head = floor(size * 64) / 64
    return exp(head * head * sign) * exp((size - head) * (size + head) * sign)


def _erfcx(g: GraphContext, x: Value) -> Value:
    return where(x < 0, _exp_of_square(x, 1) * 2 - _erfcx_of_size(x), _erfcx_of_size(x))


def _erfc(g: GraphContext, x: Value) -> Value:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return where(x < 0, 2 - tail, tail)


@fitted(0, 1)
def _erf_series(square: torch.Tensor) -> torch.Tensor:
    return square.sqrt().erf() / square.sqrt()


@symbolic("aten::erf", promote=floating(0))
def erf(g: GraphContext, x: Value) -> Value:
    if x.dtype != torch.float64:
        return g.op("Erf", x)
    return where(absolute(x) > 1, 1 - _erfc(g, x), x * _erf_series(x * x))  # ONNX Runtime has no float64 kernel.


def _log_ndtr(g: GraphContext, x: Value) -> Value:
    t = x / _ROOT_2
    return where(x < 0, log(_erfcx_of_size(t) / 2) - t * t, log1p(_erfc(g, t) / -2))


@fitted(0, _TAIL)
def _erfinv_centre(w: torch.Tensor) -> torch.Tensor:
    y = (-torch.expm1(-w)).sqrt()
    return y.erfinv() / y


@fitted(math.log(_TAIL), math.log(700))
def _erfinv_tail(log_w: torch.Tensor) -> torch.Tensor:
    w = log_w.exp()
    rest = torch.exp(-w) / (1 + (-torch.expm1(-w)).sqrt())
    return -torch.special.ndtri(rest / 2) / (2 * w).sqrt()


def _erfinv(y: Value, rest: Value) -> Value:
    """`rest` is 1 - |y|, which the caller may know to more digits."""
    w = -log(rest * (2 - rest))
    tail = negated_where(y < 0, where(w < math.inf, sqrt(w) * _erfinv_tail(log(w)), w))
    return where(w > _TAIL, tail, y * _erfinv_centre(w))


def _sinc(g: GraphContext, x: Value) -> Value:
    return where(equal(x, 0), 1, sin(x * math.pi) / (x * math.pi))


_FUNCTIONS: dict[str, Callable[[GraphContext, Value], Value]] = {
    "erfc": _erfc,
    "erfinv": lambda g, y: _erfinv(y, 1 - absolute(y)),
    "special_erfcx": _erfcx,
    "special_ndtr": lambda g, x: (erf(g, x / _ROOT_2) + 1) * 0.5,
    "special_log_ndtr": _log_ndtr,
    "special_ndtri": lambda g, p: _erfinv(p * 2 - 1, minimum(p, 1 - p) * 2) * _ROOT_2,
    "sinc": _sinc,
    "special_entr": lambda g, x: where(x < 0, -math.inf, -g.call("aten::xlogy", x, x)),
}
for _name, _function in _FUNCTIONS.items():
    symbolic(f"aten::{_name}", promote=floating(0, wide=True))(_function)


@symbolic("aten::logit", promote=floating(0, wide=True))
def logit(g: GraphContext, x: Value, eps: Any = None) -> Value:
    if eps is not None and g.require_constant(eps) >= 0:
        low = g.tensor(eps, x.dtype)
        x = where(x < low, low, minimum(x, 1 - low))
    return log(x / (1 - x))
