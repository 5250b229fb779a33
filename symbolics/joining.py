"""Concatenation and stacking."""

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, parse_args, symbolic


@symbolic("aten::cat", promote=common(0))
@parse_args("none", "i")
def cat(g: GraphContext, tensors: list[Value], dim: int = 0) -> Value:
    rank = max(tensor.rank for tensor in tensors)
    return g.concat([tensor for tensor in tensors if tensor.rank == rank], dim)  # An empty vector fits any rank.


@symbolic("aten::stack", promote=common(0))
@parse_args("none", "i")
def stack(g: GraphContext, tensors: list[Value], dim: int = 0) -> Value:
    return g.stack(tensors, dim)
