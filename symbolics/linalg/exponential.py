"""The matrix exponential, by scaling and squaring."""

from collections.abc import Sequence

import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.iteration import repeat
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic

from .jacobi import widened
from .matmul import identity_like

_DEGREES = {torch.float32: 11, torch.float64: 18}
"""Of a Taylor polynomial whose error is below rounding, up to a norm of 1."""
_MOST_WITHOUT_LOOP = 32


@symbolic("aten::linalg_matrix_exp", "aten::matrix_exp")
def matrix_exp(g: GraphContext, a: Value) -> Value:
    """A Loop. Without one, a matrix whose norm is above 4e9 gives NaN."""
    if 0 in a.shape:
        return a
    x = widened(g, a)
    norm = g.reduce("ReduceMax", g.reduce("ReduceSum", absolute(x), [-2], True), [-1], True)
    norm = where((norm > 1) & (norm < torch.inf), norm, 1)
    halvings = g.op("Ceil", g.call("aten::log2", norm))
    x, result = x * g.op("Pow", g.constant(0.5, x.dtype), halvings), identity_like(g, x)
    identity = result
    for k in range(_DEGREES[x.dtype], 0, -1):
        result = identity + g.op("MatMul", x, result) / k

    def square(k: Size, power: Value) -> Sequence[Value]:
        return [where(halvings > g.tensor(k, x.dtype), g.op("MatMul", power, power), power)]

    count: Size = _MOST_WITHOUT_LOOP
    if g.has("Loop"):
        count = g.as_size(g.cast(g.reduce("ReduceMax", g.pad(g.flatten(halvings), [1], [0])), torch.int64))
    else:
        result = where(halvings > count, torch.nan, result)
    return g.cast(repeat(g, count, [result], square)[0], a.dtype)
