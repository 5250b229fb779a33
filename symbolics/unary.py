"""Elementwise functions of one tensor."""

from functools import partial

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, symbolic


def _node(op_type: str, g: GraphContext, x: Value) -> Value:
    return g.op(op_type, x)


for _op_type in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Tanh", "Exp", "Log", "Sqrt", "Erf", "Reciprocal"):
    symbolic(f"aten::{_op_type.lower()}", promote=floating(0))(partial(_node, _op_type))
for _op_type in ("Abs", "Neg"):
    symbolic(f"aten::{_op_type.lower()}")(partial(_node, _op_type))


def _rounding(op_type: str, g: GraphContext, x: Value) -> Value:
    return g.op(op_type, x) if x.is_floating else x


for _op_type in ("Floor", "Ceil", "Round"):
    symbolic(f"aten::{_op_type.lower()}.default")(partial(_rounding, _op_type))


@symbolic("aten::trunc")
def trunc(g: GraphContext, x: Value) -> Value:
    return g.op("Where", x < 0, g.op("Ceil", x), g.op("Floor", x)) if x.is_floating else x


@symbolic("aten::rsqrt", promote=floating(0))
def rsqrt(g: GraphContext, x: Value) -> Value:
    return g.op("Reciprocal", g.op("Sqrt", x))


@symbolic("aten::square")
def square(g: GraphContext, x: Value) -> Value:
    x = g.cast(x, torch.int64 if x.dtype == torch.bool else None)
    return x * x


@symbolic("aten::isnan")
def isnan(g: GraphContext, x: Value) -> Value:
    return g.op("IsNaN", x) if x.is_floating else g.full(x.shape, False, torch.bool)


@symbolic("aten::isinf")
def isinf(g: GraphContext, x: Value) -> Value:
    return g.op("IsInf", x) if x.is_floating else g.full(x.shape, False, torch.bool)
