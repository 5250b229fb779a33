"""Comparisons, logic on truth values, and choosing by them."""

from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, refuse, symbolic


def _compare(op_type: str, g: GraphContext, a: Value, b: Value) -> Value:
    return g.op(op_type, a, b)


_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name, _op_type in _COMPARISONS.items():
    symbolic(f"aten::{_name}", promote=common(0, 1))(partial(_compare, _op_type))


@symbolic("aten::ne", promote=common(0, 1))
def not_equal(g: GraphContext, a: Value, b: Value) -> Value:
    return ~g.op("Equal", a, b)


def _logical(op_type: str, g: GraphContext, *operands: Value) -> Value:
    return g.op(op_type, *(g.cast(x, torch.bool) for x in operands))


def _bitwise(op_type: str, g: GraphContext, a: Value, b: Value) -> Value:
    if a.dtype != torch.bool and g.opset < 18:
        refuse("This opset has no bitwise operators on integers.")
    return g.op(op_type if a.dtype == torch.bool else f"Bitwise{op_type}", a, b)


for _op_type in ("And", "Or", "Xor", "Not"):
    symbolic(f"aten::logical_{_op_type.lower()}")(partial(_logical, _op_type))
for _op_type in ("And", "Or", "Xor"):
    symbolic(f"aten::bitwise_{_op_type.lower()}", promote=common(0, 1))(partial(_bitwise, _op_type))


@symbolic("aten::bitwise_not")
def bitwise_not(g: GraphContext, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else -1 - x


@symbolic(
    *(f"aten::where.{overload}" for overload in ("self", "ScalarSelf", "ScalarOther", "Scalar")), promote=common(1, 2)
)
def where(g: GraphContext, condition: Value, a: Value, b: Value) -> Value:
    return g.op("Where", g.cast(condition, torch.bool), a, b)


@symbolic("aten::masked_fill")
def masked_fill(g: GraphContext, x: Value, mask: Value, fill: Any) -> Value:
    return g.op("Where", g.cast(mask, torch.bool), g.cast(fill, x.dtype), x)
