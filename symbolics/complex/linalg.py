"""Linear algebra on complex matrices, through real ones in which each `a + bi` is the block `[[a, -b], [b, a]]`."""

from functools import partial
from typing import Any

from torch_onnx_legacy.builder.parts import as_complex, each
from torch_onnx_legacy.lowering.compound import Complex
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic

from ..linalg import solvers, spectra
from ..linalg.matmul import identity_like
from .operands import convert


def _blocks(g: GraphContext, x: Any) -> Value:
    x, (*batch, height, width) = as_complex(g, x), x.shape
    rows = [g.stack(pair, -1) for pair in ((x.real, -x.imag), (x.imag, x.real))]
    return g.reshape(g.stack(rows, -3), [*batch, 2 * height, 2 * width])


def _numbers(g: GraphContext, x: Value) -> Complex:
    *batch, height, width = x.shape
    columns = g.gather(g.reshape(x, [*batch, height // 2, 2, width // 2, 2]), -1, 0)
    return Complex(g.gather(columns, -2, 0), g.gather(columns, -2, 1))


def _on_blocks(name: str, g: GraphContext, a: Complex, *args: Any) -> Complex:
    return _numbers(g, g.call(f"aten::{name}", _blocks(g, a), *args))


for _name in ("linalg_inv", "inverse", "linalg_matrix_exp", "matrix_exp", "linalg_matrix_power", "matrix_power"):
    symbolic(f"complex::{_name}")(partial(_on_blocks, _name))


def _solve_matrices(g: GraphContext, a: Complex, b: Complex, left: bool) -> Complex:
    sides = (g.swap_axes(_blocks(g, x), -1, -1 if left else -2) for x in (a, b))
    return _numbers(g, g.swap_axes(solvers.solve_matrices(g, *sides), -1, -1 if left else -2))


@symbolic("complex::linalg_solve")
def solve(g: GraphContext, a: Complex, b: Complex, *, left: bool = True) -> Complex:
    is_vector = solvers.holds_vectors(a, b)
    b = Complex(*(g.unsqueeze(part, [-1 if left else -2]) for part in b.parts)) if is_vector else b
    result = _solve_matrices(g, a, b, left)
    return Complex(*(g.squeeze(part, [-1 if left else -2]) for part in result.parts)) if is_vector else result


@symbolic("complex::linalg_cholesky")
def cholesky(g: GraphContext, a: Complex, *, upper: bool = False) -> Complex:
    return _on_blocks("linalg_cholesky", g, spectra.from_triangle(g, a, "U" if upper else "L"), upper)


@symbolic("complex::cholesky_solve")
def cholesky_solve(g: GraphContext, b: Complex, factor: Complex, upper: bool = False) -> Complex:
    return _on_blocks("cholesky_solve", g, b, _blocks(g, factor), upper)


@symbolic("complex::linalg_svdvals")
def singular_values(g: GraphContext, a: Complex, *, driver: Any = None) -> Value:
    return g.slice(spectra.singular_values(g, _blocks(g, a)), -1, None, None, 2)


@symbolic("complex::linalg_pinv.atol_rtol_tensor", "complex::linalg_pinv.atol_rtol_float")
def pseudo_inverse(g: GraphContext, a: Complex, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Complex:
    blocks = _blocks(g, spectra.from_triangle(g, a) if hermitian else a)
    return _numbers(g, spectra.pseudo_inverse(g, blocks, atol, spectra.relative_tolerance(g, a, atol, rtol)))


symbolic("complex::linalg_pinv", "complex::pinverse")(
    lambda g, a, rcond, *more: pseudo_inverse(g, a, 0.0, rcond, *more)
)


@symbolic("complex::linalg_matrix_rank.atol_rtol_tensor", "complex::linalg_matrix_rank.atol_rtol_float")
def rank(g: GraphContext, a: Complex, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Value:
    blocks = _blocks(g, spectra.from_triangle(g, a) if hermitian else a)
    return spectra.rank(g, blocks, atol, spectra.relative_tolerance(g, a, atol, rtol)) / 2


@symbolic("complex::linalg_lstsq")
def least_squares(g: GraphContext, a: Complex, b: Complex, rcond: Any = None, *, driver: str | None = None) -> Any:
    """Only with the default `rcond` and `driver`."""
    if rcond is not None or driver not in (None, "gelsy"):
        refuse("For complex matrices, only the default rcond and driver have an ONNX form.")
    is_vector, nothing = solvers.holds_vectors(a, b), g.full([0], 0, a.real.dtype)
    solution = g.call("aten::matmul", pseudo_inverse(g, a), g.call("aten::unsqueeze", b, -1) if is_vector else b)
    ranks = g.expand(rank(g, a), solution.shape[:-2])
    return each(lambda part: g.squeeze(part, [-1] * is_vector), solution), nothing, ranks, nothing


@symbolic("complex::linalg_solve_triangular")
def solve_triangular(
    g: GraphContext, a: Complex, b: Complex, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Complex:
    name, offset = ("aten::triu", int(unitriangular)) if upper else ("aten::tril", -int(unitriangular))
    real, imag = (g.call(name, part, offset) for part in a.parts)
    triangle = Complex(real + identity_like(g, real) if unitriangular else real, imag)
    return _solve_matrices(g, triangle, b, left)


@symbolic("complex::linalg_matrix_norm")
def matrix_norm(
    g: GraphContext, x: Complex, order: Any, axes: list[int], keepdim: bool = False, *, dtype: Any = None
) -> Value:
    x = as_complex(g, convert(g, x, dtype or x.dtype))
    if order not in (2, -2, "nuc"):
        return g.call("aten::linalg_matrix_norm", g.call("aten::abs", x), order, axes, keepdim)
    last = [axis % x.rank for axis in axes]
    matrices = g.call("aten::permute", x, [axis for axis in range(x.rank) if axis not in last] + last)
    norm = g.call("aten::linalg_matrix_norm", _blocks(g, matrices), order, [-2, -1])
    return g.unsqueeze(norm / 2 if order == "nuc" else norm, last * keepdim)
