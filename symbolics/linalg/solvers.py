"""Inverses, determinants, linear systems and factorizations, for batches of matrices."""

import functools
import math
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.parts import Operand
from torch_onnx_legacy.lowering.iteration import repeat
from torch_onnx_legacy.rewrites.algorithms import gaussian_elimination
from torch_onnx_legacy.rewrites.algorithms.gaussian_elimination import (
    block,
    diagonal_of,
    first_failure,
    line,
    same_batch,
)
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic

from .matmul import identity_like

eliminate = functools.partial(gaussian_elimination.eliminate, repeat=repeat)
substitute = functools.partial(gaussian_elimination.substitute, repeat=repeat)


def _flip(g: GraphContext, x: Value, whether: bool = True) -> Value:
    return g.swap_axes(x, -1, -2) if whether else x


def solve_matrices(g: GraphContext, a: Value, b: Value) -> Value:
    size = a.shape[-1]
    reduced, _ = eliminate(g, g.concat(same_batch(g, a, b), -1), size)
    return substitute(g, g.narrow(reduced, -1, 0, size), g.narrow(reduced, -1, size, b.shape[-1]), upper=True)


@symbolic("aten::linalg_inv", "aten::inverse")
def inverse(g: GraphContext, a: Value) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    return solve_matrices(g, a, identity_like(g, a))


@symbolic("aten::linalg_inv_ex")
def inverse_with_info(g: GraphContext, a: Value, *, check_errors: bool = False) -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    return inverse(g, a), lu_factor_with_info(g, a)[2]


def holds_vectors(a: Operand, b: Operand) -> bool:
    """PyTorch reads `b` as vectors if it has one axis, or the shape of `a` without the last."""
    if b.rank != a.rank - 1 or b.rank == 1:
        return b.rank == 1
    for pair in zip(a.shape, b.shape):
        examples = {dims.example(size) for size in pair}
        if pair[0] != pair[1] and None in examples:
            dims.refuse_dynamic(*pair)
        if len(examples) > 1:
            return False
    return True


@symbolic("aten::linalg_solve")
def solve(g: GraphContext, a: Value, b: Value, *, left: bool = True) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    if holds_vectors(a, b):
        return g.squeeze(solve_matrices(g, _flip(g, a, not left), g.unsqueeze(b, [-1])), [-1])
    return _flip(g, solve_matrices(g, _flip(g, a, not left), _flip(g, b, not left)), not left)


@symbolic("aten::linalg_solve_ex")
def solve_with_info(
    g: GraphContext, a: Value, b: Value, *, left: bool = True, check_errors: bool = False
) -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    return solve(g, a, b, left=left), lu_factor_with_info(g, a)[2]


@symbolic("aten::linalg_tensorsolve")
def tensorsolve(g: GraphContext, a: Value, b: Value, last: list[int] | None = None) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    moved = [axis % a.rank for axis in last or ()]
    a = g.transpose(a, [axis for axis in range(a.rank) if axis not in moved] + moved)
    return g.reshape(solve_matrices(g, g.reshape(a, [b.numel] * 2), g.reshape(b, [b.numel, 1])), a.shape[b.rank :])


@symbolic("aten::linalg_solve_triangular")
def solve_triangular(
    g: GraphContext, a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    return _flip(g, substitute(g, _flip(g, a, not left), _flip(g, b, not left), upper == left, unitriangular), not left)


@symbolic("aten::triangular_solve")
def triangular_solve(
    g: GraphContext, b: Value, a: Value, upper: bool = True, transpose: bool = False, unit: bool = False
) -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    return substitute(g, _flip(g, a, transpose), b, upper != transpose, unit), same_batch(g, a, b)[0]


@symbolic("aten::linalg_det", "aten::det")
def det(g: GraphContext, a: Value) -> Value:
    """Below opset 11, and in float64, a Loop above 64 rows or at a dynamic size."""
    if 0 in a.shape:
        return g.full(a.shape[:-2], 1, a.dtype)
    if g.has("Det") and a.dtype != torch.float64:
        return g.assume_shape(g.op("Det", a), a.shape[:-2])
    return g.reduce("ReduceProd", gaussian_elimination.signed_pivots(g, a, repeat), [-1])


@symbolic("aten::linalg_slogdet", "aten::slogdet")
def slogdet(g: GraphContext, a: Value) -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    pivots = gaussian_elimination.signed_pivots(g, a, repeat)
    sign = g.call("aten::prod.dim_int", g.call("aten::sign", pivots), -1)
    return sign, g.call("aten::sum", g.op("Log", g.op("Abs", pivots)), [-1])


# What autograd sees: each also gives the factors, which it keeps for the derivative.
@symbolic("aten::_linalg_det")
def det_and_factors(g: GraphContext, a: Value) -> Any:
    return det(g, a), *lu_factor(g, a)


@symbolic("aten::_linalg_slogdet")
def slogdet_and_factors(g: GraphContext, a: Value) -> Any:
    return *slogdet(g, a), *lu_factor(g, a)


@symbolic("aten::_linalg_solve_ex")
def solve_and_factors(g: GraphContext, a: Value, b: Value, *, left: bool = True, check_errors: bool = False) -> Any:
    return solve(g, a, b, left=left), *lu_factor_with_info(g, a)


@symbolic("aten::logdet")
def logdet(g: GraphContext, a: Value) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    sign, magnitude = slogdet(g, a)
    return g.op("Where", sign < 0, math.nan, magnitude)


@symbolic("aten::linalg_cholesky_ex")
def cholesky_with_info(
    g: GraphContext, a: Value, *, upper: bool = False, check_errors: bool = False
) -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    factor, info = gaussian_elimination.lower_cholesky(g, _flip(g, a, upper), repeat)
    return _flip(g, factor, upper), info


@symbolic("aten::linalg_cholesky", "aten::cholesky")
def cholesky(g: GraphContext, a: Value, upper: bool = False) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    return cholesky_with_info(g, a, upper=upper)[0]


@symbolic("aten::cholesky_solve")
def cholesky_solve(g: GraphContext, b: Value, factor: Value, upper: bool = False) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    lower = _flip(g, factor, upper)
    return substitute(g, _flip(g, lower), substitute(g, lower, b, upper=False), upper=True)


@symbolic("aten::cholesky_inverse")
def cholesky_inverse(g: GraphContext, factor: Value, upper: bool = False) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    return cholesky_solve(g, identity_like(g, factor), factor, upper)


@symbolic("aten::linalg_lu_factor_ex")
def lu_factor_with_info(
    g: GraphContext, a: Value, *, pivot: bool = True, check_errors: bool = False
) -> tuple[Value, Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    if not pivot:
        refuse("LU is exported with pivoting only. Pass pivot=True.")
    factors, rows = eliminate(g, a, dims.minimum(*a.shape[-2:]))
    return factors, g.cast(rows + 1, torch.int32), first_failure(g, g.op("Equal", diagonal_of(g, factors), 0))


@symbolic("aten::_lu_with_info")
def old_lu(g: GraphContext, a: Value, pivot: bool = True, check_errors: bool = True) -> tuple[Value, Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    return lu_factor_with_info(g, a, pivot=pivot)


@symbolic("aten::linalg_lu_factor")
def lu_factor(g: GraphContext, a: Value, *, pivot: bool = True) -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    return lu_factor_with_info(g, a, pivot=pivot)[:2]


def _permutation(g: GraphContext, factors: Value, swaps: Value) -> Value:
    """The matrix P of A = P L U, from the rows that each step exchanged, counted from 1."""
    size = factors.shape[-2]
    rows = g.arange(size)

    def exchange(k: Size, places: Value) -> list[Value]:
        """`places` has where each of A's rows has got to."""
        other = g.cast(line(g, swaps, -1, k), torch.int64) - 1
        moved_up = g.op("Where", g.op("Equal", places, other), k, places)
        return [g.op("Where", g.op("Equal", places, k), other, moved_up)]

    [places] = repeat(g, swaps.shape[-1], [g.expand(rows, [*swaps.shape[:-1], size])], exchange)
    return g.cast(g.op("Equal", g.unsqueeze(places, [-1]), rows), factors.dtype)


@symbolic("aten::lu_unpack")
def lu_unpack(
    g: GraphContext, factors: Value, swaps: Value, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Value, Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    height, width = factors.shape[-2:]
    inner, nothing = dims.minimum(height, width), g.full([0], 0, factors.dtype)
    left, top = block(g, factors, (0, height), (0, inner)), block(g, factors, (0, inner), (0, width))
    lower, upper = g.call("aten::tril", left, -1) + identity_like(g, left), g.call("aten::triu", top, 0)
    permutation = _permutation(g, factors, swaps) if unpack_pivots else nothing
    return (permutation, lower, upper) if unpack_data else (permutation, nothing, nothing)


@symbolic("aten::linalg_lu")
def lu(g: GraphContext, a: Value, *, pivot: bool = True) -> Any:
    """A Loop above 64 rows, or at a dynamic size."""
    return lu_unpack(g, *lu_factor(g, a, pivot=pivot))


@symbolic("aten::linalg_lu_solve")
def lu_solve(
    g: GraphContext, factors: Value, swaps: Value, b: Value, *, left: bool = True, adjoint: bool = False
) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    permutation, b = _permutation(g, factors, swaps), _flip(g, b, not left)
    if left != adjoint:
        halfway = substitute(g, factors, g.call("aten::matmul", _flip(g, permutation), b), upper=False, unit=True)
        return _flip(g, substitute(g, factors, halfway, upper=True), not left)
    halfway = substitute(g, _flip(g, factors), b, upper=False)
    shuffled = substitute(g, _flip(g, factors), halfway, upper=True, unit=True)
    return _flip(g, g.call("aten::matmul", permutation, shuffled), not left)


@symbolic("aten::lu_solve")
def old_lu_solve(g: GraphContext, b: Value, factors: Value, swaps: Value) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    return lu_solve(g, factors, swaps, b)
