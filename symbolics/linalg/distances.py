"""Distances between all pairs of points."""

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic

_MOST_DIRECT_POINTS = 25  # With more, PyTorch takes Euclidean distances from a matrix product.
_MOST_DIRECT_FEATURES = 8


def _lengths(g: GraphContext, differences: Value, p: float) -> Value:
    return g.call("aten::linalg_vector_norm", differences, p, [-1], False)


@symbolic("aten::cdist", "aten::_cdist_forward")
@parse_args("v", "v", "f", "i")
def cdist(g: GraphContext, a: Value, b: Value, p: float = 2.0, mode: int | None = None) -> Value:
    """Takes memory for the difference of every pair of points, unless `p` is 2 and the inputs are large."""
    counts = a.shape[-2], b.shape[-2]
    if p == 2 and mode != 2:
        if mode == 1 or any(dims.at_least(count, _MOST_DIRECT_POINTS + 1) for count in counts):
            return euclidean(g, a, b)
        if not dims.is_static(counts) and not dims.at_least(_MOST_DIRECT_FEATURES, a.shape[-1]):
            # PyTorch's method depends on the count. In float64 the product is as accurate as its better one.
            return g.cast(euclidean(g, g.cast(a, torch.float64), g.cast(b, torch.float64)), a.dtype)
    return _lengths(g, g.unsqueeze(a, [-2]) - g.unsqueeze(b, [-3]), p)


@symbolic("aten::_euclidean_dist")
def euclidean(g: GraphContext, a: Value, b: Value) -> Value:
    b = g.swap_axes(b, -1, -2)
    squares = g.reduce("ReduceSum", a * a, [-1], True) + g.reduce("ReduceSum", b * b, [-2], True)
    return g.op("Sqrt", g.clip(squares - g.call("aten::matmul", a * 2, b), 0))


@symbolic("aten::pdist", "aten::_pdist_forward")
@parse_args("v", "f")
def pdist(g: GraphContext, x: Value, p: float = 2.0) -> Value:
    points = g.arange(x.shape[0])
    is_pair = g.unsqueeze(points, [1]) < points
    pairs = g.op("NonZero", is_pair) if is_pair.const is None else g.constant(is_pair.const.nonzero().T)
    first, second = (g.op("Gather", x, g.gather(pairs, 0, side), axis_i=0) for side in (0, 1))
    return _lengths(g, first - second, p)
