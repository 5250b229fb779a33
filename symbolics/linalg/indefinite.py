"""The LDL factorization of symmetric matrices, with Bunch and Kaufman's pivots as LAPACK stores them."""

import math
from collections.abc import Sequence

import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.iteration import repeat
from torch_onnx_legacy.rewrites.algorithms.gaussian_elimination import diagonal_of, first_failure, line, positions
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic

from .solvers import solve_matrices
from .spectra import from_triangle

_ALPHA = (1 + math.sqrt(17)) / 8


def _picked(g: GraphContext, x: Value, is_picked: Value, axis: int) -> Value:
    return g.reduce("ReduceSum", where(is_picked, x, 0), [axis], True)


def _exchanged(g: GraphContext, x: Value, first: Value, second: Value) -> Value:
    """Two rows, and the same two columns, which each matrix chooses for itself."""
    for axis, places in zip((-2, -1), positions(g, x)):
        is_first, is_second = equal(places, first), equal(places, second)
        x = where(is_first, _picked(g, x, is_second, axis), where(is_second, _picked(g, x, is_first, axis), x))
    return x


@symbolic("aten::linalg_ldl_factor_ex")
def ldl_factor_with_info(
    g: GraphContext, a: Value, *, hermitian: bool = False, check_errors: bool = False
) -> tuple[Value, Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    (rows, columns), flip = positions(g, a), lambda x: g.swap_axes(x, -1, -2)

    def step(k: Size, x: Value, pivots: Value) -> Sequence[Value]:
        """`pivots` is a row, with 0 where a column is still to come."""
        is_done, column = ~equal(line(g, pivots, -1, k), 0), absolute(line(g, x, -1, k))
        own, below = line(g, column, -2, k), where(rows > k, column, 0)
        largest, other = g.reduce("ReduceMax", below, [-2], True), g.op("ArgMax", below, axis_i=x.rank - 2)
        row = absolute(_picked(g, x, equal(rows, other), -2))
        widest = g.reduce("ReduceMax", where((columns < k) | equal(columns, other), 0, row), [-1], True)
        stays = ~(own < largest * _ALPHA) | ~(own < largest * _ALPHA * (largest / widest))
        is_pair = ~stays & (_picked(g, row, equal(columns, other), -1) < widest * _ALPHA)
        other, last = where(stays, k, other), g.cast(is_pair, torch.int64) + k
        y = where(columns < k, x, _exchanged(g, x, last, other))
        first, second = line(g, y, -1, k), _picked(g, y, equal(columns, last), -1)
        p, q, r = line(g, first, -2, k), line(g, second, -2, k), _picked(g, second, equal(rows, last), -2)
        u = where(is_pair, (first * r - second * q) / (p * r - q * q), where(equal(p, 0), 0, first / p))
        v = where(is_pair, (second * p - first * q) / (p * r - q * q), 0)
        factors = where(equal(columns, k), u, where(columns < k, y, v))
        y = where(rows > last, where(columns > last, y - u * flip(first) - v * flip(second), factors), y)
        found = where((columns < k) | (columns > last), pivots, where(is_pair, -1 - other, other + 1))
        return where(is_done, x, y), where(is_done, pivots, found)

    start = [from_triangle(g, a), g.full([*a.shape[:-2], 1, a.shape[-1]], 0, torch.int64)]
    factors, pivots = repeat(g, a.shape[-1], start, step)
    pivots = g.squeeze(pivots, [-2])
    info = first_failure(g, (pivots > 0) & equal(diagonal_of(g, factors), 0))
    return where(rows < columns, 0, factors), g.cast(pivots, torch.int32), info


@symbolic("aten::linalg_ldl_factor")
def ldl_factor(g: GraphContext, a: Value, *, hermitian: bool = False) -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    return ldl_factor_with_info(g, a)[:2]


@symbolic("aten::linalg_ldl_solve")
def ldl_solve(g: GraphContext, factors: Value, pivots: Value, b: Value, *, hermitian: bool = False) -> Value:
    """Multiplies the factors out again, and solves that system."""
    (rows, columns), size = positions(g, factors), factors.shape[-1]
    pivots = g.unsqueeze(g.cast(pivots, torch.int64), [-2])
    in_pair = g.cast(pivots < 0, torch.int64)
    opens_pair = in_pair * g.op("Mod", g.call("aten::cumsum", in_pair, -1), 2)
    ends = columns + opens_pair  # The last row of each column's block of D.
    partners = where((pivots < 0) & equal(opens_pair, 0), columns, absolute(pivots) - 1)

    def step(k: Size, x: Value) -> Sequence[Value]:
        k = size - 1 - k
        column = where(rows > line(g, ends, -1, k), line(g, factors, -1, k), 0)
        x = x + column * line(g, x, -2, k)
        x = x + line(g, x, -1, k) * g.swap_axes(column, -1, -2)
        return [_exchanged(g, x, line(g, ends, -1, k), line(g, partners, -1, k))]

    return solve_matrices(g, repeat(g, size, [from_triangle(g, where(rows > ends, 0, factors))], step)[0], b)
