"""Comparisons, logical operators, `where` and `masked_fill`."""

import math
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder.values import Scalar
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, symbolic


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


for _op_type in ("And", "Or", "Xor", "Not"):
    symbolic(f"aten::logical_{_op_type.lower()}")(partial(_logical, _op_type))


@symbolic("aten::isclose", promote=common(0, 1))
def isclose(
    g: GraphContext, a: Value, b: Value, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False
) -> Value:
    same = g.op("Equal", a, b)
    if equal_nan and a.is_floating:
        same = same | (g.op("IsNaN", a) & g.op("IsNaN", b))
    if rtol == 0 and atol == 0:
        return same
    a, b = (x if x.is_floating else g.cast(x, torch.get_default_dtype()) for x in (a, b))
    error = g.op("Abs", a - b)
    is_near = error <= g.op("Abs", b * rtol) + atol
    return same | ((error < math.inf) & is_near if g.may_be_infinite(error) else is_near)


@symbolic(
    *(f"aten::where.{overload}" for overload in ("self", "ScalarSelf", "ScalarOther", "Scalar")), promote=common(1, 2)
)
def where(g: GraphContext, condition: Value, a: Value, b: Value) -> Value:
    return g.op("Where", g.cast(condition, torch.bool), a, b)


@symbolic("aten::masked_fill")
def masked_fill(g: GraphContext, x: Value, mask: Value, fill: Any) -> Value:
    return g.op("Where", g.cast(mask, torch.bool), g.cast(fill, x.dtype), x)
