"""Diagonals and triangles of matrices."""

import functools
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.rewrites.algorithms.coordinates import along
from torch_onnx_legacy.rewrites.algorithms.scatter_reductions import scatter_along
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic


def _triangle(upper: bool, g: GraphContext, x: Value, diagonal: Size = 0) -> Value:
    return g.op("Trilu", x, None if diagonal == 0 else g.tensor(diagonal), upper_i=upper)


symbolic("aten::triu")(functools.partial(_triangle, True))
symbolic("aten::tril")(functools.partial(_triangle, False))


def _matrices_last(rank: int, first: int, second: int) -> list[int]:
    pair = [axis_of(rank, first), axis_of(rank, second)]
    return [axis for axis in range(rank) if axis not in pair] + pair


def _places(g: GraphContext, rows: Size, columns: Size, offset: Size) -> Value:
    """Where a diagonal lies in a flattened matrix."""
    row, column = dims.maximum(-offset, 0), dims.maximum(offset, 0)
    places = g.arange(dims.maximum(dims.minimum(rows - row, columns - column), 0)) * (columns + 1)
    return places if offset == 0 else places + (row * columns + column)


@symbolic("aten::diagonal")
@parse_args("v", "none", "i", "i")
def diagonal(g: GraphContext, x: Value, offset: Size = 0, first: int = 0, second: int = 1) -> Value:
    x = g.transpose(x, _matrices_last(x.rank, first, second))
    return g.op("Gather", g.flatten(x, -2), _places(g, x.shape[-2], x.shape[-1], offset), axis_i=x.rank - 2)


symbolic("aten::linalg_diagonal")(lambda g, x, *args: diagonal(g, x, *args))


@symbolic("aten::diagonal_scatter")
@parse_args("v", "v", "none", "i", "i")
def diagonal_scatter(
    g: GraphContext, x: Value, source: Value, offset: Size = 0, first: int = 0, second: int = 1
) -> Value:
    order = _matrices_last(x.rank, first, second)
    x = g.transpose(x, order)
    places = _places(g, x.shape[-2], x.shape[-1], offset)
    written = scatter_along(g, g.flatten(x, -2), x.rank - 2, places, g.cast(source, x.dtype))
    return g.transpose(g.reshape(written, x.shape), [order.index(axis) for axis in range(x.rank)])


@symbolic("aten::diag_embed")
@parse_args("v", "none", "i", "i")
def diag_embed(g: GraphContext, x: Value, offset: Size = 0, first: int = -2, second: int = -1) -> Value:
    side = x.shape[-1] + dims.maximum(offset, -offset)
    sizes = dict(zip(_matrices_last(x.rank + 1, first, second), (*x.shape[:-1], side, side)))
    return diagonal_scatter(g, g.full([sizes[axis] for axis in sorted(sizes)], 0, x.dtype), x, offset, first, second)


@symbolic("aten::diag")
def diag(g: GraphContext, x: Value, offset: Size = 0) -> Value:
    return (diag_embed if x.rank == 1 else diagonal)(g, x, offset)


symbolic("aten::diagflat")(lambda g, x, offset=0: diag_embed(g, g.flatten(x), offset))
symbolic("aten::trace")(lambda g, x: g.call("aten::sum", diagonal(g, x)))


@symbolic("aten::fill_diagonal")
def fill_diagonal(g: GraphContext, x: Value, fill: Any, wrap: bool = False) -> Value:
    first, *others = (along(g, x.shape, axis) for axis in range(x.rank))
    if wrap and x.rank == 2:
        first = g.op("Mod", first, x.shape[1] + 1)
    on_diagonal = functools.reduce(lambda a, b: a & b, (g.op("Equal", first, other) for other in others))
    return g.op("Where", on_diagonal, g.tensor(fill, x.dtype), x)
