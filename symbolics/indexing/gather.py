"""Reading elements by tensors of indices and by masks."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.values import Origin
from torch_onnx_legacy.rewrites.algorithms.coordinates import gather_elements, true_positions, with_axis
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, refuse, symbolic

MASK_DTYPES = (torch.bool, torch.uint8)


@symbolic("aten::index_select")
@parse_args("v", "i", "v")
def index_select(g: GraphContext, x: Value, dim: int, index: Value) -> Value:
    return g.op("Gather", x, with_axis(g, index), axis_i=axis_of(x.rank, dim)) if x.rank else x


@symbolic("aten::gather")
@parse_args("v", "i", "v")
def gather(g: GraphContext, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if index.numel == 0 or max(index.rank, 1) != max(x.rank, 1):  # Only an empty index may have another rank.
        return g.full(index.shape, 0, x.dtype)
    return g.reshape(gather_elements(g, with_axis(g, x), axis_of(x.rank, dim), with_axis(g, index)), index.shape)


@symbolic("aten::take")
def take(g: GraphContext, x: Value, index: Value) -> Value:
    return g.gather(g.flatten(x), 0, index)


@symbolic("aten::take_along_dim")
@parse_args("v", "v", "i")
def take_along_dim(g: GraphContext, x: Value, index: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(g, x, g.flatten(index))
    axis = axis_of(x.rank, dim)

    def widened(value: Value, other: Value) -> Value:
        return g.op("Expand", value, [1 if i == axis else size for i, size in enumerate(other.shape)])

    return gather(g, widened(x, index), axis, widened(g.wrap_index(index, x.shape[axis]), x))


@symbolic("aten::masked_select")
def masked_select(g: GraphContext, x: Value, mask: Value) -> Value:
    x, mask = g.broadcast(x, mask)
    return g.op("Gather", g.flatten(x), true_positions(g, mask))


def _coordinates(g: GraphContext, x: Value) -> Value:
    """A row for each axis, and a column for each element that is not zero."""
    return g.constant(x.const.nonzero().T) if x.const is not None else g.op("NonZero", g.cast(x, torch.bool))


@symbolic("aten::nonzero", "aten::argwhere")
def nonzero(g: GraphContext, x: Value) -> Value:
    return g.narrow(g.transpose(_coordinates(g, with_axis(g, x)), [1, 0]), 1, 0, x.rank)


@symbolic("aten::nonzero_numpy", "aten::where.default")
def nonzero_by_axis(g: GraphContext, x: Value) -> list[Value]:
    coordinates = _coordinates(g, with_axis(g, x))
    return [g.gather(coordinates, 0, row) for row in range(max(x.rank, 1))]


@symbolic("aten::nonzero_static")
def nonzero_static(g: GraphContext, x: Value, *, size: Size, fill_value: int = -1) -> Value:
    if not x.rank:
        return g.full([size, 0], 0, torch.int64)
    return g.narrow(g.concat([nonzero(g, x), g.full([size, x.rank], fill_value, torch.int64)], 0), 0, 0, size)


class Selection:
    """Advanced indexing as one index into one axis of `merged`, in which the indexed axes have become one."""

    def __init__(self, g: GraphContext, x: Value, indices: list[Value | None]) -> None:
        self._g = g
        by_axis = _indices_by_axis(g, indices)
        axes = list(by_axis)
        self.axis, self._order = axes[0], list(range(x.rank))
        if axes[-1] - axes[0] >= len(axes):  # Indexed axes that are not neighbours go to the front of the result.
            self.axis, self._order = 0, axes + [axis for axis in range(x.rank) if axis not in axes]
        self._moved = g.transpose(x, self._order)
        self.merged = g.flatten(self._moved, self.axis, self.axis + len(axes) - 1)
        self.index = by_axis[axes[0]]
        """It can be negative only if there is no other."""
        if len(axes) > 1:
            first, *others = (g.wrap_index(index, x.shape[axis]) for axis, index in by_axis.items())
            pairs = zip(others, axes[1:])
            self.index = functools.reduce(lambda flat, pair: g.scale(flat, x.shape[pair[1]]) + pair[0], pairs, first)

    def shape_with(self, *sizes: Size) -> dims.Shape:
        return *self.merged.shape[: self.axis], *sizes, *self.merged.shape[self.axis + 1 :]

    def restore(self, merged: Value) -> Value:
        inverse = [self._order.index(axis) for axis in range(len(self._order))]
        return self._g.transpose(self._g.reshape(merged, self._moved.shape), inverse)


def _indices_by_axis(g: GraphContext, indices: list[Value | None]) -> dict[int, Value]:
    """The index tensor of each indexed axis. A mask stands for the coordinates of its true elements."""
    spelled: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in MASK_DTYPES:
            spelled.append(index)
        elif not index.rank:
            refuse("A 0-d mask adds an axis. Index with mask[None] into x[None] instead.")
        else:
            spelled += nonzero_by_axis(g, index)
    return {axis: index for axis, index in enumerate(spelled) if index is not None}


def _axis_by_axis(g: GraphContext, x: Value, indices: list[Any]) -> Value | None:
    """x[rows[:, None], columns] with ranges of dynamic lengths, as transformers read their masks, takes two Gathers."""
    if not 1 < len(indices) == x.rank or any(i is None or i.dtype != torch.int64 for i in indices):
        return None
    rank = max(index.rank for index in indices)
    long = [[axis for axis in range(-index.rank, 0) if index.shape[axis] != 1] for index in indices]
    places = [rank + axes[0] for axes in long if len(axes) == 1]
    if max(index.origin for index in indices) is not Origin.SIZE or len(places) < x.rank or places != sorted({*places}):
        return None
    for axis, (index, place) in enumerate(zip(indices, places)):
        x = g.gather(x, axis, g.squeeze(index, [own for own in range(-index.rank, 0) if own != place - rank]))
    return g.unsqueeze(x, [axis for axis in range(rank) if axis not in places])


@symbolic("aten::index", "aten::_unsafe_index")
def index(g: GraphContext, x: Value, indices: list[Value | None]) -> Value:
    if all(index is None for index in indices):
        return x
    if (result := _axis_by_axis(g, x, indices)) is not None:
        return result
    selection = Selection(g, x, indices)
    return g.gather(selection.merged, selection.axis, selection.index)
