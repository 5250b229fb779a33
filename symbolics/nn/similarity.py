"""`F.cosine_similarity` and `F.pairwise_distance`."""

from torch_onnx_legacy.builder.values import Scalar
from torch_onnx_legacy.rewrites.algorithms.primitives import maximum
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, symbolic


@symbolic("aten::cosine_similarity", promote=floating(0, 1, wide=True))
def cosine_similarity(g: GraphContext, a: Value, b: Value, dim: int = 1, eps: Scalar = 1e-8) -> Value:
    if a.rank != b.rank or not a.rank or a.shape[dim] != b.shape[dim]:  # The norms are those after broadcasting.
        a, b = g.broadcast(a, b)
    a, b = (x / maximum(g.call("aten::linalg_vector_norm", x, 2, [dim], True), eps) for x in (a, b))
    return g.call("aten::sum", a * b, [dim])


@symbolic("aten::pairwise_distance")
def pairwise_distance(
    g: GraphContext, a: Value, b: Value, order: Scalar = 2, eps: Scalar = 1e-6, keepdim: bool = False
) -> Value:
    return g.call("aten::linalg_vector_norm", g.call("aten::add", g.call("aten::sub", a, b), eps), order, [-1], keepdim)
