"""Reading elements by tensors of indices."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.lowering.dims import Size
from torch_onnx_legacy.lowering.versioned import axis_of
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, refuse, symbolic

from .aliasing import fit


@symbolic("aten::embedding")
def embedding(g: GraphContext, weight: Value, indices: Value, *_: Any) -> Value:
    return g.op("Gather", weight, indices)


@symbolic("aten::index_select")
@parse_args("v", "i", "v")
def index_select(g: GraphContext, x: Value, dim: int, index: Value) -> Value:
    return g.op("Gather", x, g.reshape(index, [index.numel]), axis_i=axis_of(x.rank, dim)) if x.rank else x


@symbolic("aten::gather", since=11)
@parse_args("v", "i", "v")
def gather(g: GraphContext, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    x, vector = (value if value.rank else g.unsqueeze(value, [0]) for value in (x, index))
    return g.reshape(g.op("GatherElements", x, vector, axis_i=axis_of(x.rank, dim)), index.shape)


def indices_by_axis(g: GraphContext, indices: list[Value | None]) -> dict[int, Value]:
    """The index tensor of each indexed axis. A mask stands for the coordinates of its true elements."""
    by_axis, axis = {}, 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            coordinates = g.op("NonZero", index)
            by_axis.update({axis + row: g.gather(coordinates, 0, row) for row in range(index.rank)})
            axis += index.rank
        else:
            by_axis.update({} if index is None else {axis: index})
            axis += 1
    return by_axis


def flat_index(g: GraphContext, x: Value, by_axis: dict[int, Value]) -> Value:
    """The index into the indexed axes, once they are merged into one."""
    wrapped = [(g.wrap_index(index, x.shape[axis]), x.shape[axis]) for axis, index in by_axis.items()]
    return functools.reduce(lambda flat, pair: g.scale(flat, pair[1]) + pair[0], wrapped[1:], wrapped[0][0])


@symbolic("aten::index", "aten::_unsafe_index")
def index(g: GraphContext, x: Value, indices: list[Value | None]) -> Value:
    by_axis = indices_by_axis(g, indices)
    axes = list(by_axis)
    if len(axes) < 2:
        return g.gather(x, axes[0], by_axis[axes[0]]) if axes else x
    flat, first = flat_index(g, x, by_axis), axes[0]
    if axes[-1] - first >= len(axes):  # Indexed axes that are not neighbours go to the front of the result.
        x, first = g.transpose(x, axes + [axis for axis in range(x.rank) if axis not in axes]), 0
    return g.op("Gather", g.flatten(x, first, first + len(axes) - 1), flat, axis_i=first)


def _triangle(upper: bool, g: GraphContext, x: Value, diagonal: Size = 0) -> Value:
    return g.op("Trilu", x, None if diagonal == 0 else diagonal, upper_i=upper)


symbolic("aten::triu")(functools.partial(_triangle, True))
symbolic("aten::tril")(functools.partial(_triangle, False))


@symbolic("aten::index_put", "aten::_index_put_impl")
@parse_args("v", "none", "v", "b")
def index_put(g: GraphContext, x: Value, indices: list[Value | None], values: Value, accumulate: bool = False) -> Value:
    if accumulate:
        refuse("Accumulating writes have no exact form.")
    values = g.cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and values.numel == 1:
        axis, mask = given[0]
        mask = g.unsqueeze(mask, range(mask.rank, x.rank - axis))
        return g.assume_shape(g.op("Where", mask, g.reshape(values, []), x), x.shape)
    where = index(g, g.call("alias::positions", x), indices)
    return g.call("alias::put", x, where, fit(g, values, where.shape))
