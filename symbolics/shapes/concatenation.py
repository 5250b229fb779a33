"""Concatenation and stacking."""

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, parse_args, symbolic

from .reshaping import at_least_rank


@symbolic("aten::cat", promote=common(0))
@parse_args("none", "i")
def cat(g: GraphContext, tensors: list[Value], dim: int = 0) -> Value:
    rank = max(tensor.rank for tensor in tensors)
    return g.concat([tensor for tensor in tensors if tensor.rank == rank], dim)  # An empty vector fits any rank.


@symbolic("aten::stack", promote=common(0))
@parse_args("none", "i")
def stack(g: GraphContext, tensors: list[Value], dim: int = 0) -> Value:
    return g.stack(tensors, dim)


@symbolic("aten::hstack", promote=common(0))
def hstack(g: GraphContext, tensors: list[Value]) -> Value:
    return cat(g, at_least_rank(1, g, tensors), int(tensors[0].rank > 1))


@symbolic("aten::column_stack", promote=common(0))
def column_stack(g: GraphContext, tensors: list[Value]) -> Value:
    return cat(g, [g.unsqueeze(x, range(x.rank, 2)) for x in tensors], 1)


symbolic("aten::vstack", promote=common(0))(lambda g, tensors: cat(g, at_least_rank(2, g, tensors), 0))
symbolic("aten::dstack", promote=common(0))(lambda g, tensors: cat(g, at_least_rank(3, g, tensors), 2))
