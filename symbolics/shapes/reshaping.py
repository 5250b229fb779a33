"""Views that keep every element: reshapes, permutations and broadcasts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.reshaping import reshape
from torch_onnx_legacy.builder.shape_inference import reshaped
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, parse_args, symbolic

# Lean, since transformers have several in each layer, and are not run on an empty batch of empty sequences.
symbolic("aten::view.default", "aten::reshape", "aten::_unsafe_view")(
    lambda g, x, shape: reshape(g, x, shape, is_lean=True)
)
symbolic("aten::view_as", "aten::reshape_as")(lambda g, x, other: g.reshape(x, other.shape))
symbolic("aten::expand_as")(lambda g, x, other: g.expand(x, other.shape))
symbolic("aten::broadcast_tensors")(lambda g, tensors: g.broadcast(*tensors))
symbolic("aten::t", "aten::numpy_T", "aten::matrix_H")(lambda g, x: g.transpose(x, range(x.rank)[::-1]))
symbolic("aten::mT", "aten::mH", "aten::adjoint")(lambda g, x: g.swap_axes(x, -1, -2))
symbolic("aten::_shape_as_tensor")(lambda g, x: g.tensor(list(x.shape), torch.int64))


@symbolic("aten::_reshape_from_tensor")
def reshape_from_tensor(g: GraphContext, x: Value, shape: Value) -> Value:
    return g.reshape(x, [g.as_size(g.gather(shape, 0, axis)) for axis in range(shape.shape[0])])


@symbolic("aten::flatten", "aten::ravel")
@parse_args("v", "i", "i")
def flatten(g: GraphContext, x: Value, start: int = 0, end: int = -1) -> Value:
    return g.flatten(x, start, end)


@symbolic("aten::unflatten")
@parse_args("v", "i", "none")
def unflatten(g: GraphContext, x: Value, dim: int, sizes: list[Size]) -> Value:
    axis = axis_of(x.rank, dim)
    return g.reshape(x, [*x.shape[:axis], *reshaped((x.shape[axis],), sizes), *x.shape[axis + 1 :]])


@symbolic("aten::unsqueeze")
@parse_args("v", "i")
def unsqueeze(g: GraphContext, x: Value, dim: int) -> Value:
    return g.unsqueeze(x, [dim])


@symbolic("aten::squeeze")
@parse_args("v", "is")
def squeeze(g: GraphContext, x: Value, chosen: list[int] | None = None) -> Value:
    axes = [axis_of(x.rank, dim) for dim in (range(x.rank) if chosen is None else chosen) if x.rank]
    return g.squeeze(x, [axis for axis in axes if g.decide(x.shape[axis], 1, "drops an axis if its size is 1")])


@symbolic("aten::permute")
@parse_args("v", "is")
def permute(g: GraphContext, x: Value, order: list[int]) -> Value:
    return g.transpose(x, order)


@symbolic("aten::transpose")
@parse_args("v", "i", "i")
def transpose(g: GraphContext, x: Value, first: int, second: int) -> Value:
    return g.swap_axes(x, first, second)


@symbolic("aten::movedim")
@parse_args("v", "is", "is")
def movedim(g: GraphContext, x: Value, sources: list[int], destinations: list[int]) -> Value:
    moved = {axis_of(x.rank, to): axis_of(x.rank, source) for source, to in zip(sources, destinations)}
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return g.transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.rank)])


@symbolic("aten::expand", "aten::broadcast_to")
def expand(g: GraphContext, x: Value, shape: Sequence[Size]) -> Value:
    return g.expand(x, [x.shape[axis] if size == -1 else size for axis, size in enumerate(shape, -len(shape))])


@symbolic("aten::meshgrid")
def meshgrid(g: GraphContext, vectors: list[Value], *, indexing: str | None = "ij") -> list[Value]:
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].numel for axis in axes]
    lines = (g.unsqueeze(g.flatten(x), range(1, len(axes) - axis)) for x, axis in zip(vectors, axes))
    return [g.expand(line, shape) for line in lines]


def at_least_rank(rank: int, g: GraphContext, x: Any) -> Any:
    # `torch.atleast_2d` and its like, for a tensor or a list of them.
    if isinstance(x, list):
        return [at_least_rank(rank, g, item) for item in x]
    if rank == 3 and x.rank < 3:
        return g.unsqueeze(at_least_rank(2, g, x), [2])
    return g.unsqueeze(x, range(rank - x.rank))


for _rank in (1, 2, 3):
    symbolic(f"aten::atleast_{_rank}d")(functools.partial(at_least_rank, _rank))


def _copy_of(view: str, g: GraphContext, *args: Any) -> Any:
    return g.call(f"aten::{view}", *args)


for _view in (
    "alias detach diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unbind "
    "unfold unsqueeze view.default view.dtype"
).split():
    _name, _dot, _overload = _view.partition(".")
    symbolic(f"aten::{_name}_copy{_dot}{_overload}")(functools.partial(_copy_of, _view))
