"""Fits elementwise operators: by folding the axes that broadcast alike, and else by spelling the broadcast out."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.options.targets.forms import BROADCASTING, UNARY
from torch_onnx_legacy.rewrites.fitting.judging import is_stored, result_shapes
from torch_onnx_legacy.rewrites.fitting.views import as_image, first_that_fits, fitting, reshaped_from, sizes, view

_COMMUTING = ("Add", "Mul", "Max", "Min", "Equal", "And", "Or", "Xor")
_MOST_COPIED = 1 << 22  # Elements of a weight that is stored in the result's shape.


@fitting(f"{UNARY} {BROADCASTING}")
def _in_another_shape(g: Builder, *inputs: Any, node: NodeSpec, **attributes: Any) -> Value | None:
    count = len(inputs) if node.op_type in BROADCASTING.split() else 1
    if any(x in g.fitting.twins for x in inputs) or 0 in (shape := result_shapes(g, node)[0]):
        return None

    def build(shapes: Sequence[Any]) -> Value:
        operands = [view(g, x, () if is_stored(x) and x.numel == 1 else own) for x, own in zip(inputs, shapes)]
        orders = [operands, operands[::-1]][: 1 + (node.op_type in _COMMUTING)]
        result = first_that_fits(lambda own: g.node(node.op_type, [*own, *inputs[count:]], attributes, 1), orders[1:])
        return view(g, (result or g.node(node.op_type, [*operands, *inputs[count:]], attributes, 1))[0], shape)

    return first_that_fits(build, _shapes(g, inputs[:count], shape))


def _shapes(g: Builder, inputs: Sequence[Value], shape: Sequence[int]) -> Iterator[list[Any]]:
    """Shapes for the inputs in which they broadcast as they do now, those that need the fewest reshapes first."""
    aligned = [(1,) * (len(shape) - x.rank) + sizes(x) for x in inputs]
    columns = [column for column in zip(*aligned) if set(column) != {1}]
    runs = itertools.groupby(columns, key=lambda column: [size == 1 for size in column])
    folded = [[math.prod(own) for own in zip(*run)] for _, run in runs]
    if len(folded) <= 1:
        first = next((x for x in inputs if not is_stored(x) and x.numel == math.prod(shape)), inputs[0])
        for whole in (*(source.shape for source in reshaped_from(g, first)), as_image(shape)):
            yield [whole if x.numel == first.numel else (1,) * len(whole) for x in inputs]
    yield [(1,) * (4 - len(shape)) + own for own in aligned]
    yield aligned
    for places in itertools.combinations((1, 2, 3) if len(folded) < 4 else range(4), len(folded)):
        at = dict(zip(places, folded))
        yield [[at[axis][index] if axis in at else 1 for axis in range(4)] for index in range(len(inputs))]


@fitting(BROADCASTING.replace("PRelu", ""))
def _expanded_first(g: Builder, *inputs: Value, node: NodeSpec, **attributes: Any) -> Value | None:
    shape = result_shapes(g, node)[0]

    def build(keeps_numbers: bool) -> Value:
        operands = [x if keeps_numbers and is_stored(x) and x.numel == 1 else _copied(g, x, shape) for x in inputs]
        return g.node(node.op_type, operands, attributes, 1)[0]

    is_large = math.prod(shape) > _MOST_COPIED and any(is_stored(x) and x.numel != 1 for x in inputs)
    return None if is_large else first_that_fits(build, (True, False))


@fitting("Sub Mul Div Max Min Equal Less Greater LessOrEqual GreaterOrEqual")
def _weights_as_tensors(g: Builder, *inputs: Value, node: NodeSpec, **attributes: Any) -> Value | None:
    """A weight is added to zeros that are computed, for a target that takes only such operands."""
    x = next((x for x in inputs if not is_stored(x) and x.shape == tuple(result_shapes(g, node)[0])), None)
    if x is None or not x.is_floating or g.may_be_infinite(x) or g.may_be_nan(x):
        return None
    operands = [x * 0 + y if is_stored(y) and y.dtype == x.dtype else y for y in inputs]
    return g.node(node.op_type, operands, attributes, 1)[0]


def _copied(g: Builder, x: Value, shape: Sequence[int]) -> Value:
    return g.constant(x.const.expand(shape)) if x.const is not None else g.expand(x, shape)
