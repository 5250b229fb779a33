"""Fits matrix products and normalizations, by folding their leading axes."""

import math
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.fitting.judging import is_stored, result_shapes
from torch_onnx_legacy.rewrites.fitting.transposing import permuted
from torch_onnx_legacy.rewrites.fitting.views import as_image, first_that_fits, fitting, sizes, view

_MOST_PRODUCTS = 64


@fitting("MatMul")
def _of_matrices(g: Builder, a: Value, b: Value, *, node: NodeSpec) -> Value | None:
    if a.rank > 1 and b.rank > 1:
        return None
    a, b = view(g, a, (1,) * (a.rank == 1) + sizes(a)), view(g, b, sizes(b) + (1,) * (b.rank == 1))
    return view(g, g.op("MatMul", a, b), result_shapes(g, node)[0])


@fitting("MatMul")
def _linear_layer(g: Builder, a: Value, b: Value, *, node: NodeSpec) -> Value | None:
    if min(a.rank, b.rank) < 2 or not is_stored(b) or math.prod(sizes(b)[:-2]) != 1:
        return None
    inner, columns = sizes(b)[-2:]
    rows, weight = int(a.numel) // inner, view(g, b, [inner, columns])

    def build(shape: tuple[int, ...] | None) -> Value:
        if shape is not None:
            return g.op("MatMul", view(g, a, shape), weight)
        image, kernel = permuted(g, a, (1, 1, rows, inner), (0, 3, 1, 2)), g.swap_axes(weight, 0, 1)
        window: dict[str, Any] = {
            "kernel_shape_i": [1, 1],
            "strides_i": [1, 1],
            "pads_i": [0] * 4,
            "dilations_i": [1, 1],
        }
        result = g.op("Conv", image, view(g, kernel, [columns, inner, 1, 1]), **window, group_i=1)
        return permuted(g, result, (1, columns, 1, rows), (0, 2, 3, 1))

    result = first_that_fits(build, [(1, rows, inner), as_image(sizes(a)), (rows, inner), None])
    return None if result is None else view(g, result, result_shapes(g, node)[0])


@fitting("MatMul")
def _of_stacks(g: Builder, a: Value, b: Value, *, node: NodeSpec) -> Value | None:
    if min(a.rank, b.rank) < 2:
        return None
    stack: Any = dims.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count = math.prod(stack)

    def build(leading: tuple[int, ...] | None) -> Value:
        sides = [
            view(g, g.expand(x, [*stack, *x.shape[-2:]]), (*(leading or (1, count)), *sizes(x)[-2:])) for x in (a, b)
        ]
        if leading is not None:
            return g.op("MatMul", *sides)
        pairs = ([view(g, g.narrow(x, 1, index, 1), sizes(x)[2:]) for x in sides] for index in range(count))
        return g.concat([view(g, y := g.op("MatMul", *pair), (1, 1, *sizes(y))) for pair in pairs], 1)

    result = first_that_fits(build, [(1, count), (count,), *[None] * (count <= _MOST_PRODUCTS)])
    return None if result is None else view(g, result, result_shapes(g, node)[0])


@fitting("MatMul")
def _weight_last(g: Builder, a: Value, b: Value) -> Value | None:
    if min(a.rank, b.rank) < 2 or not is_stored(a) or is_stored(b):
        return None
    return g.swap_axes(g.op("MatMul", g.swap_axes(b, -1, -2), g.swap_axes(a, -1, -2)), -1, -2)


@fitting("BatchNormalization InstanceNormalization GlobalAveragePool GlobalMaxPool")
def _by_channel(g: Builder, x: Value, *vectors: Value, node: NodeSpec, **attributes: Any) -> Value | None:
    if x.rank < 2 or node.outputs > 1 or not x.numel:
        return None
    height = math.prod(sizes(x)[2:-1])
    image = view(g, x, (*sizes(x)[:2], height, math.prod(sizes(x)[2:]) // height))
    return view(g, g.node(node.op_type, [image, *vectors], attributes, 1)[0], result_shapes(g, node)[0])


@fitting("LayerNormalization")
def _layer_norm(g: Builder, x: Value, *vectors: Value, axis: int = -1, node: NodeSpec, **more: Any) -> Value | None:
    width = math.prod(sizes(x)[axis:])
    if node.outputs > 1 or any(vector.numel != width for vector in vectors):
        return None
    flat, rows = [view(g, vector, [width]) for vector in vectors], int(x.numel) // width

    def build(shape: tuple[int, ...]) -> Value:
        return view(g, g.node(node.op_type, [view(g, x, shape), *flat], {**more, "axis": -1}, 1)[0], sizes(x))

    return first_that_fits(build, [(1, rows, width), (1, 1, rows, width)])
