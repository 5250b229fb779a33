"""Singular values and symmetric eigenvalues, and what rests on them: pseudo-inverses, ranks and least squares."""

import math
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.parts import Complex, Operand
from torch_onnx_legacy.rewrites.algorithms.gaussian_elimination import diagonal_of, positions
from torch_onnx_legacy.rewrites.algorithms.primitives import equal, maximum, sqrt, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.orientation import OFFSET

from .jacobi import dot, magnitude, orthogonalize, times_i, widened
from .matmul import identity_like
from .reflections import basis, reflectors
from .solvers import holds_vectors


def _flip(g: GraphContext, x: Value, whether: bool = True) -> Value:
    return g.swap_axes(x, -1, -2) if whether else x


def _is_wide(a: Value) -> bool:
    """Only speed depends on it: the rotations are of the static axis, or else of the shorter one."""
    height, width = a.shape[-2:]
    return isinstance(height, int) and not dims.at_least(height, width)


def _sorted_rows(g: GraphContext, x: Value, keys: Value, count: Size) -> tuple[Value, Value]:
    """The largest keys, and their rows."""
    keys, order = g.top_k(g.squeeze(keys, [-1]), count, -1)
    rows = g.call("aten::gather", x, -2, g.expand(g.unsqueeze(order, [-1]), [*order.shape, x.shape[-1]]))
    return keys, rows


def _rotated(g: GraphContext, a: Value) -> tuple[Value, Value, Value, Value]:
    """For `a / scale = U S V^T`: the scale, S with one value for each column, and the rows of `S U^T` and of `V^T`."""
    (height, width), scale = a.shape[-2:], magnitude(g, a)
    rows = _flip(g, a / scale)
    identity = identity_like(g, g.full([*rows.shape[:-1], width], 0, a.dtype))
    x = orthogonalize(g, g.concat([rows, identity], -1), height)
    left, right = (g.reduce("ReduceL2", g.narrow(x, -1, *span), [-1], True) for span in ((0, height), (height, width)))
    values, x = _sorted_rows(g, x / maximum(right, 0.5), where(right > 0.5, left / right, -1), width)
    return scale, values, g.narrow(x, -1, 0, height), g.narrow(x, -1, height, width)


def _weights(g: GraphContext, count: Size, dtype: torch.dtype) -> Value:
    return 1 / (g.cast(g.arange(count), dtype) + OFFSET)


def _signs(g: GraphContext, rows: Value) -> Value:
    """See `tensors/orientation.py`."""
    return where(dot(g, rows, _weights(g, rows.shape[-1], rows.dtype)) < 0, g.constant(-1, rows.dtype), 1)


@symbolic("aten::linalg_svdvals")
def singular_values(g: GraphContext, a: Value, *, driver: Any = None) -> Value:
    """A Loop. Without one, up to 16 rows or columns."""
    count = dims.minimum(*a.shape[-2:])
    if 0 in a.shape:
        return g.full([*a.shape[:-2], count], 0, a.dtype)
    scale, values, *_ = _rotated(g, _flip(g, widened(g, a), _is_wide(a)))
    return g.cast(g.narrow(values, -1, 0, count) * g.squeeze(scale, [-1]), a.dtype)


@symbolic("aten::linalg_svd")
def svd(g: GraphContext, a: Value, full: bool = True, *, driver: Any = None) -> tuple[Value, Value, Value]:
    """A Loop. Without one, up to 16 rows or columns."""
    count, tall = dims.minimum(*a.shape[-2:]), _flip(g, widened(g, a), _is_wide(a))
    scale, values, scaled, right = _rotated(g, tall)
    # Reflections, and no division by the values, so that U is orthogonal at any rank.
    factors, weights = reflectors(g, _flip(g, scaled))
    left = _flip(g, basis(g, factors, weights, tall.shape[-2] if full else count))
    firsts = [g.narrow(rows, -2, 0, count) for rows in (left, right)]
    firsts[0] = where(g.unsqueeze(diagonal_of(g, factors), [-1]) < 0, -firsts[0], firsts[0])
    signs, results = _signs(g, firsts[not _is_wide(a)]), []
    for first, rows in zip(firsts, (left, right)):
        further = g.narrow(rows, -2, count, rows.shape[-2] - count if full else 0)
        whole = g.concat([first * signs, *([further * _signs(g, further)] if further.shape[-2] != 0 else [])], -2)
        results.append(g.cast(g.assume_shape(whole, (rows if full else first).shape), a.dtype))
    ut, vh = results[::-1] if _is_wide(a) else results
    return _flip(g, ut), g.cast(g.narrow(values, -1, 0, count) * g.squeeze(scale, [-1]), a.dtype), vh


@symbolic("aten::_linalg_svd")
def svd_if_asked(g: GraphContext, a: Value, full: bool = False, vectors: bool = True, *, driver: Any = None) -> Any:
    """A Loop. Without one, up to 16 rows or columns."""
    return svd(g, a, full) if vectors else (nothing := g.full([0], 0, a.dtype), singular_values(g, a), nothing)


@symbolic("aten::svd")
def old_svd(g: GraphContext, a: Value, some: bool = True, vectors: bool = True) -> tuple[Value, Value, Value]:
    """A Loop. Without one, up to 16 rows or columns."""
    if not vectors:
        u, v = (g.full([*a.shape[:-2], size, size], 0, a.dtype) for size in a.shape[-2:])
        return u, singular_values(g, a), v
    u, values, vh = svd(g, a, not some)
    return u, values, _flip(g, vh)


def from_triangle(g: GraphContext, a: Any, side: str = "L") -> Any:
    """The matrix that one triangle of `a` stands for."""
    rows, columns = positions(g, a)
    is_read = rows > columns if side.upper() == "L" else rows < columns
    if not isinstance(a, Complex):
        return where(is_read, a, _flip(g, a))
    imaginary = where(is_read, a.imag, 0)
    return Complex(from_triangle(g, a.real, side), imaginary - _flip(g, imaginary))


@symbolic("aten::linalg_eigh", "complex::linalg_eigh")
def eigh(g: GraphContext, a: Operand, side: str = "L") -> tuple[Value, Any]:
    """A Loop. Without one, up to 16 rows."""
    is_complex, size, whole = isinstance(a, Complex), a.shape[-1], from_triangle(g, a, side)
    identity = identity_like(g, whole.real if is_complex else whole)
    if is_complex:  # Row by row, the matrix's columns.
        whole = g.flatten(g.stack([whole.real, -whole.imag], -1), -2)
        identity = g.flatten(g.stack([identity, identity * 0], -1), -2)
    dtype, width, whole, identity = whole.dtype, whole.shape[-1], widened(g, whole), widened(g, identity)
    scale = magnitude(g, whole)
    # With no negative eigenvalue left, the singular vectors are the eigenvectors.
    x = orthogonalize(g, g.concat([(whole / scale + identity) / 2, identity], -1), width, is_complex)
    vectors = g.narrow(x, -1, width, width)
    lengths = g.reduce("ReduceL2", vectors, [-1], True)
    vectors = vectors / maximum(lengths, 0.5)
    operator = g.flatten(g.stack([whole, times_i(g, whole)], -2), -3, -2) if is_complex else whole
    values = dot(g, g.op("MatMul", vectors, operator), vectors)
    values, vectors = _sorted_rows(g, vectors, where(lengths > 0.5, -values, scale * -2), size)
    if not is_complex:
        return g.cast(-values, dtype), g.cast(_flip(g, vectors * _signs(g, vectors)), dtype)
    real, imaginary = (g.slice(vectors, -1, part, None, 2) for part in (0, 1))
    cosine, sine = (dot(g, part, _weights(g, size, part.dtype)) for part in (real, imaginary))
    cosine = where(equal(cosine * cosine + sine * sine, 0), 1, cosine)
    turned = real * cosine + imaginary * sine, imaginary * cosine - real * sine
    parts = tuple(g.assume_shape(_flip(g, part / sqrt(cosine * cosine + sine * sine)), a.shape) for part in turned)
    return g.cast(-values, dtype), Complex(g.cast(parts[0], dtype), g.cast(parts[1], dtype))


@symbolic("aten::linalg_eigvalsh", "complex::linalg_eigvalsh")
def eigenvalues(g: GraphContext, a: Operand, side: str = "L") -> Value:
    """A Loop. Without one, up to 16 rows."""
    return eigh(g, a, side)[0]


@symbolic("aten::_linalg_eigh")
def eigh_if_asked(g: GraphContext, a: Value, side: str = "L", vectors: bool = True) -> Any:
    """A Loop. Without one, up to 16 rows."""
    return eigh(g, a, side) if vectors else (eigenvalues(g, a, side), g.full([0], 0, a.dtype))


@symbolic("aten::linalg_matrix_sqrth")
def square_root(g: GraphContext, a: Value) -> Value:
    """A Loop. Without one, up to 16 rows."""
    values, vectors = eigh(g, a)
    return g.op("MatMul", vectors * g.unsqueeze(sqrt(maximum(values, 0)), [-2]), _flip(g, vectors))


@symbolic("aten::linalg_polar")
def polar(g: GraphContext, a: Value) -> tuple[Value, Value]:
    """A Loop. Without one, up to 16 rows or columns."""
    u, values, vh = svd(g, a, False)
    return g.op("MatMul", u, vh), g.op("MatMul", _flip(g, vh) * g.unsqueeze(values, [-2]), vh)


def relative_tolerance(g: GraphContext, a: Operand, atol: Any, rtol: Any) -> Any:
    """`rtol`, or PyTorch's default for it."""
    default = g.tensor(dims.maximum(*a.shape[-2:]), torch.float32) * torch.finfo(a.dtype).eps
    return rtol if rtol is not None else default if atol is None else where(g.tensor(atol) > 0, 0, default)


def _counted(g: GraphContext, a: Value, values: Value, atol: Any, rtol: Any) -> Value:
    """Which singular values are above PyTorch's threshold."""
    bounds = 0.0 if atol is None else atol, relative_tolerance(g, a, atol, rtol)
    atol, rtol = (g.unsqueeze(g.tensor(bound, values.dtype), [-1]) for bound in bounds)
    return values > maximum(atol, rtol * g.narrow(values, -1, 0, 1))


def _inverse_and_rank(g: GraphContext, a: Value, atol: Any, rtol: Any) -> tuple[Value, Value]:
    """The pseudo-inverse is still in the wider dtype."""
    count = dims.minimum(*a.shape[-2:])
    if count == 0:
        return widened(g, _flip(g, a)), g.full(a.shape[:-2], 0, torch.int64)
    scale, values, *rows = _rotated(g, _flip(g, widened(g, a), _is_wide(a)))
    values, (scaled, right) = g.narrow(values, -1, 0, count), (g.narrow(x, -2, 0, count) for x in rows)
    counted = _counted(g, a, values * g.squeeze(scale, [-1]), atol, rtol)
    factors = g.unsqueeze(where(counted, 1 / values, 0), [-1])
    inverse = g.op("MatMul", _flip(g, right * factors), scaled * factors) / scale
    return _flip(g, inverse, _is_wide(a)), g.call("aten::sum", counted, [-1])


@symbolic("aten::linalg_pinv.atol_rtol_tensor", "aten::linalg_pinv.atol_rtol_float")
def pseudo_inverse(g: GraphContext, a: Value, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Value:
    """A Loop. Without one, up to 16 rows or columns."""
    return g.cast(_inverse_and_rank(g, from_triangle(g, a) if hermitian else a, atol, rtol)[0], a.dtype)


@symbolic("aten::linalg_matrix_rank.atol_rtol_tensor", "aten::linalg_matrix_rank.atol_rtol_float")
def rank(g: GraphContext, a: Value, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Value:
    """A Loop. Without one, up to 16 rows or columns."""
    return _inverse_and_rank(g, from_triangle(g, a) if hermitian else a, atol, rtol)[1]


symbolic("aten::linalg_pinv", "aten::pinverse")(lambda g, a, rcond, *more: pseudo_inverse(g, a, 0.0, rcond, *more))
symbolic("aten::linalg_matrix_rank")(lambda g, a, tolerance, *more: rank(g, a, tolerance, 0.0, *more))


@symbolic("aten::linalg_lstsq")
def least_squares(g: GraphContext, a: Value, b: Value, rcond: Any = None, *, driver: str | None = None) -> Any:
    """A Loop. Without one, up to 16 rows or columns. An `rcond` needs the driver "gelsd" or "gelss"."""
    driver, (height, width) = (driver or "gelsy").lower(), a.shape[-2:]
    rcond = None if rcond is None else g.require_constant(rcond)
    if driver == "gelsy" and rcond is not None and rcond > 100 * torch.finfo(a.dtype).eps:
        refuse('The driver "gelsy" cuts off at rcond by an estimate of its own. Pass driver="gelsd".')
    rcond = 0.0 if driver == "gels" else torch.finfo(a.dtype).eps / 2 if rcond and rcond < 0 else rcond
    inverse, ranks = _inverse_and_rank(g, a, 0.0, rcond)
    sides = widened(g, g.unsqueeze(b, [-1]) if (is_vector := holds_vectors(a, b)) else b)
    solution, residuals = g.call("aten::matmul", inverse, sides), g.full([0], 0, a.dtype)
    if driver != "gelsy" and not g.decide(dims.maximum(height - width, 0), 0, "has residuals only with more rows"):
        errors = g.reduce("ReduceSumSquare", g.call("aten::matmul", widened(g, a), solution) - sides, [-2])
        residuals = g.cast(errors, a.dtype)
        if driver != "gels":  # They are empty unless every matrix has full rank.
            is_full = g.as_size(g.cast(g.call("aten::all", equal(ranks, width)), torch.int64))
            dims.assume_at_least(is_full, 0)
            residuals = g.slice(residuals, 0, 0, residuals.shape[0] * is_full)
    batch = solution.shape[:-2]
    values = singular_values(g, a) if driver in ("gelsd", "gelss") else g.full([0], 0, a.dtype)
    return (
        g.cast(g.squeeze(solution, [-1]) if is_vector else solution, a.dtype),
        residuals,
        g.full([0], 0, torch.int64) if driver == "gels" else g.expand(ranks, batch),
        g.expand(values, [*batch, values.shape[-1]]) if driver in ("gelsd", "gelss") else values,
    )


@symbolic("aten::linalg_cond")
def condition_number(g: GraphContext, a: Value, order: Any = None) -> Value:
    """A Loop for the orders 2, -2 and "nuc"."""
    if order is None or order in (2, -2):
        largest, least = (g.gather(singular_values(g, a), -1, end) for end in (0, -1))
        return least / largest if order == -2 else largest / least
    inverse, info = g.call("aten::linalg_inv_ex", a)
    norms = [g.call("aten::linalg_matrix_norm", x, order, [-2, -1]) for x in (a, inverse)]
    return where(info > 0, math.inf, norms[0] * norms[1])
