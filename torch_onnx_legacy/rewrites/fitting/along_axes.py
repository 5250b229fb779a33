"""Fits the operators that work along axes: one axis at a time, each as an axis of an image that the target takes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.fitting.judging import is_stored, result_shapes
from torch_onnx_legacy.rewrites.fitting.transposing import permuted
from torch_onnx_legacy.rewrites.fitting.views import first_that_fits, fitting, sizes, view
from torch_onnx_legacy.rewrites.operands import fixed_ints

_MOST_RUNS = 16
_LARGEST_MATRIX = 1 << 22


def along(
    g: Builder, inputs: Sequence[Value], first: int, last: int, build: Callable[..., Any], shapes: Sequence[Any]
) -> list[Value] | None:
    """Calls `build(axis, *images)`, in which that axis stands for the axes from `first` to `last`.

    Its results, which have that axis in any length, get `shapes`.
    """
    x = inputs[0]
    first, last = first % x.rank, last % x.rank
    outer, inner = math.prod(sizes(x)[:first]), math.prod(sizes(x)[last + 1 :])
    if not outer * inner:
        return None

    def attempt(place: tuple[int, Sequence[int], Sequence[int]]) -> list[Value]:
        axis, around, order = place
        own = [[*around[:axis], int(y.numel) // (outer * inner), *around[axis:]] for y in inputs]
        results = build(order.index(axis), *(permuted(g, y, shape, order) for y, shape in zip(inputs, own)))
        back = [order.index(index) for index in range(len(order))]
        results = [results] if isinstance(results, Value) else results
        return [view(g, permuted(g, y, sizes(y), back), shape) for y, shape in zip(results, shapes)]

    same, height = range(4), sizes(x)[first - 1] if first else 1
    places = [
        *[(3, (1, outer // height, height), same)] * (inner == 1),
        *[(1, (1, inner // sizes(x)[-1] or 1, min(sizes(x)[-1], inner)), same)] * (outer == 1 and inner > 1),
        *((2, (1, outer, inner), order) for order in (same, (0, 1, 3, 2), (0, 2, 1, 3))),
        *[(1, (outer,), range(2))] * (inner == 1),
    ]
    return first_that_fits(attempt, places)


@fitting("Softmax LogSoftmax")
def _softmax(g: Builder, x: Value, axis: int | None = None, *, node: NodeSpec) -> Any:
    first = axis if axis is not None else -1 if g.opset >= 13 else 1
    last = first if g.opset >= 13 else -1
    return along(g, [x], first, last, lambda axis, y: g.softmax(node.op_type, y, axis), [x.shape])


@fitting("ArgMax ArgMin TopK CumSum GatherElements Split Concat")
def _on_another_axis(g: Builder, *inputs: Value, node: NodeSpec, **attributes: Any) -> Any:
    op_type, x = node.op_type, inputs[0]
    count = {"Concat": len(inputs), "GatherElements": 2}.get(op_type, 1)
    axis = attributes.get("axis", -1 if op_type == "TopK" else 0)
    axis = (g.require_constant(inputs[1]) if op_type == "CumSum" else axis) % x.rank
    if len({(*y.shape[:axis], *y.shape[axis + 1 :]) for y in inputs[:count]}) > 1:
        return None

    def build(axis: int, *images: Value) -> Sequence[Value]:
        if op_type == "CumSum":
            return g.node(op_type, [*images, g.constant(axis)], attributes, 1)
        kept = {"keepdims": 1} if op_type.startswith("Arg") else {}
        return g.node(op_type, [*images, *inputs[count:]], {**attributes, "axis": axis, **kept}, node.outputs)

    return along(g, inputs[:count], axis, axis, build, result_shapes(g, node))


@fitting("Concat")
def _without_weights(g: Builder, *inputs: Value, axis: int) -> Value | None:
    """The tensors are padded with zeros, to which the weights are added."""
    axis %= inputs[0].rank
    if not any(map(is_stored, inputs)) or len(computed := [x for x in inputs if not is_stored(x)]) != 1:
        return None
    (x,), place = computed, inputs.index(computed[0])
    before, after = (sum(sizes(y)[axis] for y in side) for side in (inputs[:place], inputs[place + 1 :]))
    weights = g.concat([g.full(y.shape, 0, y.dtype) if y is x else y for y in inputs], axis)
    return _padded(g, before, after, axis, x) + weights


def _axes_of(g: Builder, x: Value, axes: Any) -> list[int]:
    return sorted(axis % x.rank for axis in fixed_ints(axes) or range(x.rank))


@fitting("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2")
def _reduce(g: Builder, x: Value, axes: Any = None, keepdims: int = 1, *, node: NodeSpec, **flags: int) -> Any:
    chosen, shapes = [axis for axis in _axes_of(g, x, axes) if x.shape[axis] != 1], result_shapes(g, node)
    if any(flags.values()):
        return None
    if not chosen:
        return view(g, g.op("Abs", x) if node.op_type == "ReduceL2" else x, shapes[0])
    if math.prod(sizes(x)[chosen[0] : chosen[-1] + 1]) == math.prod(sizes(x)[axis] for axis in chosen):
        return along(g, [x], chosen[0], chosen[-1], lambda axis, y: g.reduce(node.op_type, y, [axis], True), shapes)
    return view(g, functools.reduce(lambda y, axis: g.reduce(node.op_type, y, [axis], True), chosen, x), shapes[0])


@fitting("ReduceLogSumExp")
def _log_sum_exp(g: Builder, x: Value, axes: Any = None, *, node: NodeSpec, **_: int) -> Value | None:
    if g.may_be_infinite(x):
        return None
    peak = g.reduce("ReduceMax", x, chosen := _axes_of(g, x, axes), True)
    total = g.reduce("ReduceSum", g.op("Exp", x - peak), chosen, True)
    return view(g, g.op("Log", total) + peak, result_shapes(g, node)[0])


@fitting("ReduceMax")
def _greatest_by_pool(g: Builder, x: Value, axes: Any = None, keepdims: int = 1, **_: int) -> Value | None:
    if x.rank != 4 or not keepdims or (chosen := _axes_of(g, x, axes))[0] < 2 or not x.is_floating:
        return None
    kernel = [x.shape[axis] if axis in chosen else 1 for axis in (2, 3)]
    return g.op("MaxPool", x, kernel_shape_i=kernel, strides_i=[1, 1], pads_i=[0] * 4)


@fitting("ReduceMax ReduceMin")
def _extreme_by_halves(g: Builder, x: Value, axes: Any = None, *, node: NodeSpec, **_: int) -> Value:
    for axis in _axes_of(g, x, axes):
        while (size := sizes(x)[axis]) > 1:
            halves = (g.narrow(x, axis, start, (size + 1) // 2) for start in (0, size // 2))
            x = g.op(node.op_type.removeprefix("Reduce"), *halves)
    return view(g, x, result_shapes(g, node)[0])


@fitting("Slice")
def _slice(g: Builder, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value | None:
    starts, ends, axes, steps = map(fixed_ints, (starts, ends, axes, steps))
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        kept, axis = range(sizes(x)[axis])[start:end:step], axis % x.rank
        if kept == range(sizes(x)[axis]):
            continue
        if not kept:
            return g.full([*x.shape[:axis], 0, *x.shape[axis + 1 :]], 0, x.dtype) if len(starts) == 1 else None
        if (results := _kept(g, x, axis, kept)) is None:
            return None
        [x] = results
    return x


def _kept(g: Builder, x: Value, axis: int, kept: range) -> list[Value] | None:
    def build(axis: int, y: Value) -> Value:
        end = kept[-1] + (1 if kept.step > 0 else -1)
        return g.slice(y, axis, kept.start, None if end < 0 else end, kept.step if len(kept) > 1 else 1)

    kept = kept if len(kept) > 1 else range(kept[0], kept[0] + 1)
    return along(g, [x], axis, axis, build, [(*x.shape[:axis], len(kept), *x.shape[axis + 1 :])])


@fitting("Gather")
def _gather_by_runs(g: Builder, x: Value, indices: Value, axis: int = 0, *, node: NodeSpec) -> Value | None:
    """Fixed indices that count up in a few runs are slices."""
    if indices.const is None or not indices.numel:
        return None
    places = indices.const.flatten() % sizes(x)[axis]
    runs = places.tensor_split((places.diff() != 1).nonzero().flatten() + 1)
    if len(runs) > _MOST_RUNS:
        return None
    joined = g.concat([g.narrow(x, axis, int(run[0]), len(run)) for run in runs], axis)
    return view(g, joined, result_shapes(g, node)[0])


@fitting("Gather")
def _gather_by_a_list(g: Builder, x: Value, indices: Value, axis: int = 0, *, node: NodeSpec) -> Any:
    shapes, count = result_shapes(g, node), int(indices.numel)
    if indices.const is not None:
        places = g.constant(indices.const.flatten() % sizes(x)[axis])
        return along(g, [x], axis, axis, lambda axis, y: g.op("Gather", y, places, axis_i=axis), shapes)
    if math.prod(sizes(x)[: axis % x.rank]) != 1:
        moved = g.op("Gather", g.move_axis(x, axis, 0), view(g, indices, [count]), axis_i=0)
        return view(g, g.move_axis(moved, 0, axis), shapes[0])
    table = view(g, x, [sizes(x)[axis], int(x.numel) // sizes(x)[axis]])
    return view(g, g.op("Gather", table, view(g, indices, [1, count])), shapes[0])


@fitting("Gather")
def _gather_by_product(g: Builder, x: Value, indices: Value, axis: int = 0, *, node: NodeSpec) -> Value | None:
    if indices.const is None or sizes(x)[axis] * indices.numel > _LARGEST_MATRIX:
        return None
    picks = torch.nn.functional.one_hot(indices.const.long().flatten() % sizes(x)[axis], sizes(x)[axis])
    result = mixed(g, x, axis, picks.T)
    return None if result is None else view(g, result, result_shapes(g, node)[0])


def mixed(g: Builder, x: Value, axis: int, matrix: torch.Tensor) -> Value | None:
    """Weighted sums along an axis. An infinity would spoil even the sums in which it has the weight 0."""
    if not x.is_floating or g.may_be_infinite(x):
        return None
    return g.swap_axes(g.op("MatMul", g.swap_axes(x, axis, -1), g.constant(matrix, x.dtype)), axis, -1)


def _padded(g: Builder, before: int, after: int, axis: int, x: Value, mode: str = "constant", fill: Any = 0) -> Value:
    starts, ends = ([amount * (other == axis) for other in range(x.rank)] for amount in (before, after))
    return g.pad(x, starts, ends, mode, fill)


@fitting("Pad")
def _pad(g: Builder, x: Value, pads: Any, value: Any = None, *axes: Any, mode: str = "constant") -> Value | None:
    amounts, fill = fixed_ints(pads), 0 if value is None else value
    if axes or min(amounts) < 0:
        return None
    for axis, (before, after) in enumerate(zip(amounts, amounts[x.rank :])):
        shape = (*x.shape[:axis], x.shape[axis] + before + after, *x.shape[axis + 1 :])
        build = functools.partial(_padded, g, before, after, mode=mode, fill=fill)
        if before or after:
            if (results := along(g, [x], axis, axis, build, [shape])) is None:
                return None
            [x] = results
    return x


@fitting("Expand Tile")
def _repeat(g: Builder, x: Value, _: Value, *, node: NodeSpec) -> Value | None:
    [result] = result_shapes(g, node)
    if result is None or None in result or 0 in result or is_stored(x):
        return None
    x = view(g, x, (1,) * (len(result) - x.rank) + sizes(x))

    def build(count: int, axis: int, y: Value) -> Value:
        counts = [count if other == axis else 1 for other in range(y.rank)]
        if y.shape[axis] == 1:
            return g.op("Expand", y, [size * times for size, times in zip(y.shape, counts)])
        return g.op("Tile", y, counts)

    for axis in reversed(range(x.rank)):
        if (count := result[axis] // sizes(x)[axis]) > 1:
            shape = (*x.shape[:axis], *result[axis:])
            if (results := along(g, [x], axis, axis, functools.partial(build, count), [shape])) is None:
                return None
            [x] = results
    return x
