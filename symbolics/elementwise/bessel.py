"""Bessel functions of the orders 0 and 1, and Airy's: a series near the origin, and a corrected asymptote beyond."""

import math
from collections.abc import Callable

import torch

from torch_onnx_legacy.rewrites.algorithms.primitives import (
    absolute,
    cos,
    equal,
    exp,
    log,
    sin,
    sqrt,
    where,
    where_infinite,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, symbolic

from .chebyshev_fit import fitted, polynomial

_WAVES_FROM = 5
_DECAY_FROM = 2
_AIRY_WAVES_FROM = -10
_AIRY_SEAM = -2.09  # PyTorch changes its formula here, with a jump of some millionths.
_AIRY_ZERO_FROM = 103.892  # PyTorch's bound.


def _register(function: Callable[[Value], Value], *names: str) -> None:
    symbolic(*(f"aten::{name}" for name in names), promote=floating(0, wide=True))(lambda g, x: function(x))


def _register_modified(order: int) -> None:
    scaled_i, i, k, scaled_k = (
        getattr(torch.special, name.format(order))
        for name in ("i{}e", "i{}", "modified_bessel_k{}", "scaled_modified_bessel_k{}")
    )
    log_sign = 1 if order else -1

    @fitted(0, 1)
    def i_series(t: torch.Tensor) -> torch.Tensor:
        x = 4 / t - 4
        return scaled_i(x) / (t.sqrt() * (x / (x + 1)) ** order)

    @fitted(0, _DECAY_FROM**2)
    def k_without_logarithm(square: torch.Tensor) -> torch.Tensor:
        x = square.sqrt()
        return (k(x) - log_sign * x.log() * i(x)) * x**order

    @fitted(0, 1 / _DECAY_FROM)
    def k_far(inverse: torch.Tensor) -> torch.Tensor:
        return scaled_k(1 / inverse) / inverse.sqrt()

    def build_scaled_i(x: Value) -> Value:
        t = 4 / (absolute(x) + 4)
        even = i_series(t) * sqrt(t)
        return even * where(absolute(x) < math.inf, x / (absolute(x) + 1), 1) if order else even

    def build_i(x: Value) -> Value:
        return build_scaled_i(x) * exp(absolute(x))

    def build_k(x: Value, is_scaled: bool) -> Value:
        regular = k_without_logarithm(x * x)
        near = where(equal(x, 0), math.inf, (regular / x if order else regular) + log(x) * build_i(x) * log_sign)
        far = k_far(1 / x) / sqrt(x)
        return where(x > _DECAY_FROM, *((far, near * exp(x)) if is_scaled else (far * exp(-x), near)))

    _register(build_scaled_i, f"special_i{order}e")
    _register(build_i, "special_i1" if order else "i0", f"special_modified_bessel_i{order}")
    _register(lambda x: build_k(x, False), f"special_modified_bessel_k{order}")
    _register(lambda x: build_k(x, True), f"special_scaled_modified_bessel_k{order}")


def _register_ordinary(order: int) -> None:
    j, y = (getattr(torch.special, f"bessel_{kind}{order}") for kind in "jy")

    def envelope(inverse: torch.Tensor) -> torch.Tensor:
        """J + iY is this times exp(ix) / sqrt(x)."""
        x = 1 / inverse
        return torch.complex(j(x), y(x)) * torch.polar(x.sqrt(), -x)

    real = fitted(0, 1 / _WAVES_FROM)(lambda inverse: envelope(inverse).real)
    imaginary = fitted(0, 1 / _WAVES_FROM)(lambda inverse: envelope(inverse).imag)
    j_series = fitted(0, _WAVES_FROM**2)(lambda square: j(square.sqrt()) / square.sqrt() ** order)

    @fitted(0, _WAVES_FROM**2)
    def y_without_logarithm(square: torch.Tensor) -> torch.Tensor:
        x = square.sqrt()
        return (y(x) - 2 / math.pi * x.log() * j(x)) * x**order

    def j_near(x: Value) -> Value:
        return j_series(x * x) * x if order else j_series(x * x)

    def build_j(x: Value) -> Value:
        size = absolute(x)
        far = (real(1 / size) * cos(size) - imaginary(1 / size) * sin(size)) / sqrt(size)
        return where(size > _WAVES_FROM, far * (x / size) if order else far, j_near(x))

    def build_y(x: Value) -> Value:
        regular = y_without_logarithm(x * x)
        near = (regular / x if order else regular) + log(x) * j_near(x) * (2 / math.pi)
        far = (real(1 / x) * sin(x) + imaginary(1 / x) * cos(x)) / sqrt(x)
        return where(x > _WAVES_FROM, far, where(equal(x, 0), -math.inf, near))

    _register(build_j, f"special_bessel_j{order}")
    _register(build_y, f"special_bessel_y{order}")


for _order in (0, 1):
    _register_modified(_order)
    _register_ordinary(_order)


@symbolic("aten::special_spherical_bessel_j0", promote=floating(0, wide=True))
def spherical_j0(g: GraphContext, x: Value) -> Value:
    return where(equal(x, 0), 1, where_infinite(x, 0, sin(x) / x))


_airy_near = fitted(_AIRY_SEAM, 1)(torch.special.airy_ai)
_airy_first_waves = fitted(_AIRY_WAVES_FROM, _AIRY_SEAM)(torch.special.airy_ai)


@fitted(1 / 100, 1)
def _airy_decay(inverse: torch.Tensor) -> torch.Tensor:
    return torch.special.airy_ai(1 / inverse) * torch.exp(inverse**-1.5 * 2 / 3) / inverse**0.25


@symbolic("aten::special_airy_ai", promote=floating(0, wide=True))
def airy_ai(g: GraphContext, x: Value) -> Value:
    root = sqrt(absolute(x))
    phase = absolute(x) * root * 2 / 3
    terms = [1 / math.sqrt(math.pi)]
    for k in range(1, 18 if x.dtype == torch.float64 else 6):
        terms.append(terms[-1] * (6 * k - 5) * (6 * k - 1) / (72 * k))
    even, odd = (polynomial(-1 / (phase * phase), terms[first::2]) for first in (0, 1))
    waves = even * cos(phase - math.pi / 4) + odd / phase * sin(phase - math.pi / 4)
    far = where(x < 0, waves, _airy_decay(1 / x) * exp(-phase)) / sqrt(root)
    near = where(x < _AIRY_SEAM, _airy_first_waves(x), _airy_near(x))
    value = where((x > _AIRY_WAVES_FROM) & (x < 1), near, far)
    return where((x > _AIRY_ZERO_FROM) & (x < math.inf), 0, where_infinite(x, math.nan, value))
