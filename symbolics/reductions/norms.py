"""Vector and matrix norms."""

import math
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import axis_of
from torch_onnx_legacy.rewrites.algorithms.accumulation import accumulate, reduced_count
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, parse_args, symbolic

from .sums_and_extremes import Axes, amax, amin, sum_


@symbolic("aten::linalg_vector_norm", "aten::norm")
@parse_args("v", "f", "is", "b")
def vector_norm(
    g: GraphContext,
    x: Value,
    order: float | None = 2,
    axes: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    def norm(x: Value) -> Value:
        if order is None or order in (1, 2):
            return g.reduce("ReduceL1" if order == 1 else "ReduceL2", x, axes or None, keepdim)
        if order == 0:
            return g.cast(sum_(g, g.cast(x, torch.bool), axes, keepdim), x.dtype)
        if order == -math.inf:
            return amin(g, g.op("Abs", x), axes, keepdim)
        if order == math.inf:
            largest = amax(g, g.op("Abs", x), axes, keepdim)
            return largest if dims.at_least(reduced_count(x, axes), 1) else g.op("Max", largest, 0)
        return g.op("Pow", sum_(g, g.op("Pow", g.op("Abs", x), order), axes, keepdim), 1 / order)

    return accumulate(g, x, dtype, norm)


symbolic("aten::frobenius_norm")(lambda g, x, axes=None, keepdim=False: vector_norm(g, x, 2, axes, keepdim))
symbolic("aten::dist", promote=common(0, 1))(lambda g, a, b, order=2: vector_norm(g, a - b, order))


@symbolic("aten::linalg_matrix_norm")
@parse_args("v", "none", "is", "b")
def matrix_norm(
    g: GraphContext, x: Value, order: Any, axes: list[int], keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    """The orders 2, -2 and "nuc" take the Loop of `linalg_svdvals`."""
    if order == "fro":
        return vector_norm(g, x, 2, axes, keepdim, dtype=dtype)
    if order == "nuc" or abs(order := g.require_constant(order)) == 2:
        last = [axis_of(x.rank, axis) for axis in axes]
        matrices = g.transpose(g.cast(x, dtype), [axis for axis in range(x.rank) if axis not in last] + last)
        values = g.call("aten::linalg_svdvals", matrices)
        result = sum_(g, values, [-1]) if order == "nuc" else g.gather(values, -1, 0 if order > 0 else -1)
        return g.unsqueeze(result, last) if keepdim else result
    summed, compared = (axis_of(x.rank, axis) for axis in (axes[::-1] if math.isinf(order) else axes))
    sums = vector_norm(g, x, 1, [summed], True, dtype=dtype)
    result = vector_norm(g, sums, math.copysign(math.inf, order), [compared], True)
    return result if keepdim else g.squeeze(result, axes)


symbolic("aten::nuclear_norm.default")(lambda g, x, keepdim=False: matrix_norm(g, x, "nuc", [0, 1], keepdim))
symbolic("aten::nuclear_norm.dim")(lambda g, x, axes, keepdim=False: matrix_norm(g, x, "nuc", axes, keepdim))


@symbolic("aten::linalg_norm")
@parse_args("v", "none", "is", "b")
def linalg_norm(
    g: GraphContext,
    x: Value,
    order: Any = None,
    axes: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    """The matrix orders 2, -2 and "nuc" take the Loop of `linalg_svdvals`."""
    if order is not None and len(axes or x.shape) == 2:
        return matrix_norm(g, x, order, axes or [0, 1], keepdim, dtype=dtype)
    return vector_norm(g, x, order, axes, keepdim, dtype=dtype)


@symbolic("aten::renorm")
@parse_args("v", "f", "i")
def renorm(g: GraphContext, x: Value, order: float, dim: int, largest: Any) -> Value:
    def shrink(x: Value) -> Value:
        norms = vector_norm(g, x, order, [axis for axis in range(x.rank) if axis != axis_of(x.rank, dim)], True)
        return x * g.op("Where", norms > largest, largest / (norms + 1e-7), 1)

    return accumulate(g, x, None, shrink)
