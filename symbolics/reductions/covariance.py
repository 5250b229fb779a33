"""Covariance and correlation matrices."""

from torch_onnx_legacy.lowering.promotion import result_type
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, symbolic


@symbolic("aten::cov", promote=floating(0))
def cov(
    g: GraphContext, x: Value, *, correction: int = 1, fweights: Value | None = None, aweights: Value | None = None
) -> Value:
    x = x if aweights is None else g.cast(x, result_type([x, aweights]))
    rows = g.unsqueeze(x, range(2 - x.rank))
    counts, trust = (
        g.full(rows.shape[1:], 1, x.dtype) if w is None else g.cast(w, x.dtype) for w in (fweights, aweights)
    )
    weights = counts * trust
    total = g.reduce("ReduceSum", weights)
    centred = rows - g.reduce("ReduceSum", rows * weights, [1], keepdim=True) / total
    freedom = g.op("Max", total - g.scale(g.reduce("ReduceSum", weights * trust) / total, correction), 0)
    matrix = g.op("MatMul", centred, g.swap_axes(centred * weights, 0, 1)) / freedom
    return g.call("aten::squeeze", matrix)


@symbolic("aten::corrcoef", promote=floating(0))
def corrcoef(g: GraphContext, x: Value) -> Value:
    matrix = cov(g, x)
    if not matrix.rank:
        return matrix / matrix
    spread = g.op("Sqrt", g.call("aten::diagonal", matrix, 0, 0, 1))
    return g.call("aten::clamp", matrix / g.unsqueeze(spread, [1]) / spread, -1.0, 1.0)
