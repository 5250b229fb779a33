"""One-sided Jacobi rotations, which make the rows of each matrix orthogonal. SVD and `eigh` both rest on it."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.iteration import repeat_while
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, sqrt, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse
from torch_onnx_legacy.tensors.dtypes import compute_dtype

_MOST_SWEEPS = 60
_FIXED_SWEEPS = {2: 2, 4: 6, 8: 9, 16: 11}
"""By the most rows: one or two more than thousands of random, graded, clustered and singular matrices took."""


def widened(g: GraphContext, x: Value) -> Value:
    """A rank is decided near float32's rounding, so a Loop runs in float64 unless a target may lack that."""
    return g.cast(x, torch.float64 if g.has("Loop") and g.options.target is None else compute_dtype(x.dtype))


def magnitude(g: GraphContext, x: Value) -> Value:
    """Each matrix's Frobenius norm, without overflow, or 1 for one of zeros."""
    largest = g.reduce("ReduceMax", absolute(x), [-2, -1], True)
    unit = where(largest > 0, largest, 1)
    return where(largest > 0, g.reduce("ReduceL2", x / unit, [-2, -1], True) * unit, 1)


def dot(g: GraphContext, a: Value, b: Any) -> Value:
    return g.reduce("ReduceSum", a * b, [-1], True)


def times_i(g: GraphContext, x: Value) -> Value:
    """For complex numbers that lie along the last axis as real, imaginary, real, ..."""
    parity = g.op("Mod", places := g.arange(x.shape[-1]), 2)
    return g.gather(x, -1, places + 1 - parity * 2) * g.cast(parity * 2 - 1, x.dtype)


def orthogonalize(g: GraphContext, x: Value, width: Size, is_complex: bool = False) -> Value:
    """Rotates pairs of rows until their first `width` columns, whose norm is at most 1, are orthogonal.

    The rows come back in any order, with one more of zeros if their number is odd.
    """
    half = (x.shape[-2] + 1) // 2
    x = g.concat([x, g.full([*x.shape[:-2], 2 * half - x.shape[-2], x.shape[-1]], 0, x.dtype)], -2)
    x = g.assume_shape(x, [*x.shape[:-2], 2 * half, x.shape[-1]])
    # A round-robin tournament: the first row stays and all others move on, so each pair meets once in a sweep.
    spans = (0, 1), (half, half + 1), (1, half - 1), (half + 1, 2 * half), (half - 1, half)
    order = g.narrow(g.concat([g.slice(g.arange(2 * half), 0, *span) for span in spans], 0), 0, 0, 2 * half)
    rounds, eps = 2 * half - 1, torch.finfo(x.dtype).eps

    def rotate(x: Value) -> tuple[Value, Value]:
        """Also tells which pairs were not yet orthogonal."""
        top, bottom = g.narrow(x, -2, 0, half), g.narrow(x, -2, half, half)
        a, b = g.narrow(top, -1, 0, width), g.narrow(bottom, -1, 0, width)
        first, second, shared = dot(g, a, a), dot(g, b, b), dot(g, a, b)
        if is_complex:  # A phase on the second row makes the product real.
            real, imaginary = shared, dot(g, times_i(g, a), b)
            shared = sqrt(real * real + imaginary * imaginary)
            bottom = where(shared > eps**2.5, (bottom * real - times_i(g, bottom) * imaginary) / shared, bottom)
        ratio = (second - first) / (shared + shared)
        tangent = 1 / (absolute(ratio) + sqrt(ratio * ratio + 1))
        tangent = where(absolute(shared) > eps**2.5, where(ratio < 0, -tangent, tangent), 0)
        secant = sqrt(tangent * tangent + 1)
        rotated = g.concat([(top - bottom * tangent) / secant, (bottom + top * tangent) / secant], -2)
        return g.gather(rotated, -2, order), absolute(shared) > sqrt(first) * sqrt(second) * eps**0.8 + eps**2.5

    def step(k: Size, x: Value, calm_rounds: Value) -> Sequence[Value]:
        x, is_skew = rotate(x)
        return x, where(g.reduce("ReduceSum", g.cast(is_skew, torch.float32)) > 0, 0, calm_rounds + 1)

    if half == 1 or not g.has("Loop"):
        if (sweeps := next((n for most, n in _FIXED_SWEEPS.items() if int(2 * half) <= most), None)) is None:
            refuse(f"Without Loop it is written out, for matrices of up to {max(_FIXED_SWEEPS)} rows or columns.")
        for _ in range((sweeps + (x.dtype == torch.float64)) * rounds):
            x = rotate(x)[0]
        return x
    dims.assume_at_least(rounds, 0)
    return repeat_while(g, rounds * _MOST_SWEEPS, [x, g.constant(0)], step, lambda _, calm: calm < rounds)[0]
