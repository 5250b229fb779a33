"""Keeps apart nodes that a runtime would fuse wrongly, mostly by a node between them that changes nothing."""

from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.operands import is_fixed
from torch_onnx_legacy.rewrites.table import When, rule


@rule("Pow Div", fault="power-fusion")
def _unfused_power(g: Builder, a: Value, b: Value, node: NodeSpec) -> Value | None:
    """A number over a tensor is a power too."""
    if node.op_type == "Pow":
        is_power = not is_fixed(a)
    else:
        is_power = is_fixed(a) and not is_fixed(b) and "limited-broadcasting" not in g.options.faults
    return g.op("Reshape", y := g.plain(node.op_type, a, b), list(y.shape)) if is_power else None


@rule("MaxPool", fault="pad-pool-fusion")
def _unfused_pool(g: Builder, x: Value, *, node: NodeSpec, **attributes: Any) -> Any:
    if (pad := x.producer) is None or pad.op_type != "Pad" or x.dtype != torch.float32 or not g.has("Conv"):
        return None
    fill = pad.attributes.get("value", 0) if (given := pad.input(2)) is None else given.const
    if (fill is not None and fill <= torch.finfo(x.dtype).min) or not x.has_rank or not isinstance(x.shape[1], int):
        return None
    ones = [1] * (x.rank - 2)
    same = g.op("Conv", x, g.full([x.shape[1], 1, *ones], 1, x.dtype), kernel_shape_i=ones, group_i=x.shape[1])
    return g.node("MaxPool", [same], attributes, node.outputs)


@rule("MatMul", fault="product-fusion")
def _unfused_product(g: Builder, a: Value, b: Value) -> Value | None:
    return None if is_fixed(b) else g.op("Reshape", y := g.plain("MatMul", a, b), list(y.shape))


@rule("Concat", fault="piece-fusion")
def _pieces_without_numbers(g: Builder, *pieces: Value, axis: int) -> Value | None:
    def spelled_out(piece: Value) -> Value:
        if (step := piece.producer) is None or step.op_type not in ("Add", "Sub", "Mul", "Div"):
            return piece
        numbers = [x.const if x.numel == 1 else None for x in step.inputs]
        if all(number is None for number in numbers) or not dims.is_static(piece.shape):
            return piece
        operands = [x if n is None else g.constant(n.expand(piece.shape)) for x, n in zip(step.inputs, numbers)]
        return g.plain(step.op_type, *operands)

    is_cut = any(x.producer and x.producer.op_type in ("Slice", "Split") for x in pieces)
    return g.plain("Concat", *map(spelled_out, pieces), axis=axis) if is_cut else None


@rule("MatMul", When.ALWAYS)
def _times_a_column(g: Builder, a: Value, b: Value) -> Value | None:
    """ONNX Runtime fuses a Transpose, even from several nodes before, into a product that is wrong for a vector `b`."""
    if a.producer is None or not (a.has_rank and b.has_rank) or a.rank < 2 or b.rank != 1 or not a.is_floating:
        return None
    return g.squeeze(g.op("MatMul", a, g.unsqueeze(b, [1])), [-1])


@rule("Div", When.ALWAYS)
def _one_over_integer(g: Builder, a: Value, b: Value) -> Value | None:
    """ONNX Runtime's optimizer turns `1 / b * c` into `c / b`, for integers too."""
    if a.is_floating or a.const is None or a.numel != 1 or a.const.item() != 1:
        return None
    return g.op("Where", g.op("Equal", g.op("Abs", b), a), b, 0)
