"""QR by Householder's reflections, with LAPACK's signs."""

from collections.abc import Sequence

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.iteration import repeat
from torch_onnx_legacy.rewrites.algorithms.gaussian_elimination import line, positions
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic

from .matmul import identity_like


def _reflected(g: GraphContext, x: Value, vector: Value, weight: Value) -> Value:
    return x - vector * weight * g.op("MatMul", g.swap_axes(vector, -1, -2), x)


@symbolic("aten::geqrf")
def reflectors(g: GraphContext, a: Value) -> Sequence[Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    (rows, columns), count = positions(g, a), dims.minimum(*a.shape[-2:])

    def step(k: Size, x: Value, weights: Value) -> Sequence[Value]:
        column = line(g, x, -1, k)
        active, head = where(rows < k, 0, column), line(g, column, -2, k)
        is_done = equal(g.reduce("ReduceL1", where(rows > k, column, 0), [-2], True), 0)
        unit = where(is_done, 1, g.reduce("ReduceMax", absolute(active), [-2], True))  # Squares could overflow.
        length = g.reduce("ReduceL2", active / unit, [-2], True) * unit
        target = where(is_done, head, where(head < 0, length, -length))
        gap = where(is_done, 1, head - target)
        vector, weight = where(equal(rows, k), 1, active / gap), where(is_done, 0, -gap / target)
        column = where(rows > k, vector, where(equal(rows, k), target, column))
        x = where(columns > k, _reflected(g, x, vector, weight), where(equal(columns, k), column, x))
        return x, where(equal(g.arange(count), k), g.squeeze(weight, [-1]), weights)

    return repeat(g, count, [a, g.full([*a.shape[:-2], count], 0, a.dtype)], step)


@symbolic("aten::ormqr")
def apply_reflectors(
    g: GraphContext, vectors: Value, weights: Value, x: Value, left: bool = True, transpose: bool = False
) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    if not left:
        return g.swap_axes(apply_reflectors(g, vectors, weights, g.swap_axes(x, -1, -2), True, not transpose), -1, -2)
    rows, count = positions(g, vectors)[0], weights.shape[-1]

    def step(k: Size, x: Value) -> Sequence[Value]:
        k = k if transpose else count - 1 - k
        vector = where(rows > k, line(g, vectors, -1, k), g.cast(equal(rows, k), x.dtype))
        return [_reflected(g, x, vector, g.unsqueeze(line(g, weights, -1, k), [-1]))]

    return repeat(g, count, [x], step)[0]


@symbolic("aten::linalg_householder_product", "aten::orgqr")
def householder_product(g: GraphContext, vectors: Value, weights: Value) -> Value:
    """A Loop above 64 rows, or at a dynamic size."""
    return apply_reflectors(g, vectors, weights, identity_like(g, vectors))


def basis(g: GraphContext, vectors: Value, weights: Value, width: Size) -> Value:
    """The first columns of Q."""
    identity = identity_like(g, g.full([*vectors.shape[:-1], width], 0, vectors.dtype))
    return apply_reflectors(g, vectors, weights, identity)


@symbolic("aten::linalg_qr")
def qr(g: GraphContext, a: Value, mode: str = "reduced") -> tuple[Value, Value]:
    """A Loop above 64 rows, or at a dynamic size."""
    factors, weights = reflectors(g, a)
    width = a.shape[-2] if mode == "complete" else weights.shape[-1]
    q = g.full([0], 0, a.dtype) if mode == "r" else basis(g, factors, weights, width)
    return q, g.call("aten::triu", g.narrow(factors, -2, 0, width), 0)


symbolic("aten::qr")(lambda g, a, some=True: qr(g, a, "reduced" if some else "complete"))
