"""Chebyshev series of smooth functions, fitted at export to PyTorch's own float64 values.

So no table of coefficients is kept, and a series is as long as its dtype needs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.symbolic_helper import Value

_POINTS = 64
_NOISE = 1e-15  # Smaller terms, relative to the largest, are the rounding errors of the samples.


def fitted(low: float, high: float) -> Callable[[Callable[[torch.Tensor], torch.Tensor]], Callable[[Value], Value]]:
    """Turns a function of tensors into one of graph values, which holds from `low` to `high`."""

    def decorate(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Value], Value]:
        def build(x: Value) -> Value:
            position = (x - (high + low) / 2) * (2 / (high - low))
            return _clenshaw(position, _coefficients(function, low, high, x.dtype))

        return build

    return decorate


@functools.cache
def _coefficients(
    function: Callable[[torch.Tensor], torch.Tensor], low: float, high: float, dtype: torch.dtype
) -> list[float]:
    angles = [math.pi * (index + 0.5) / _POINTS for index in range(_POINTS)]
    points = [low + (high - low) * math.cos(angle / 2) ** 2 for angle in angles]
    samples = function(torch.tensor(points, dtype=torch.float64, device="cpu")).tolist()

    def term(degree: int) -> float:
        # The angle is reduced in integers, where that is exact.
        turns = (degree * (2 * index + 1) % (4 * _POINTS) for index in range(_POINTS))
        total = math.fsum(y * math.cos(math.pi * turn / (2 * _POINTS)) for y, turn in zip(samples, turns))
        return total * (2 if degree else 1) / _POINTS

    terms = [term(degree) for degree in range(_POINTS)]
    least = max(map(abs, terms)) * max(torch.finfo(dtype).eps / 4, _NOISE)
    return terms[: 1 + max(degree for degree, value in enumerate(terms) if abs(value) > least)]


def _clenshaw(x: Value, terms: Sequence[float]) -> Value:
    doubled = x + x
    later: Any = terms[-1]
    current = doubled * later + terms[-2]
    for term in terms[-3:0:-1]:
        current, later = doubled * current + (term - later), current
    return x * current + (terms[0] - later)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant one, and are at least two."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1] if len(coefficients) > 2 else ():
        total = total * x + coefficient
    return total
