"""Casts, and operators that change only how or where a tensor is stored."""

from typing import Any

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


@symbolic(
    *("aten::alias", "aten::clone", "aten::contiguous", "aten::detach", "aten::lift_fresh", "aten::lift_fresh_copy"),
    *("aten::positive", "aten::resolve_conj", "aten::resolve_neg"),
)
def identity(g: GraphContext, x: Value) -> Value:
    return x


@symbolic("aten::to", "aten::_to_copy")
def to(g: GraphContext, x: Any, *options: Any, dtype: torch.dtype | None = None, **_: Any) -> Value:
    # The overloads differ in where the dtype stands, or the tensor to take it from.
    given = (option.dtype if isinstance(option, Value) else option for option in options)
    return g.cast(x, dtype or next((option for option in given if isinstance(option, torch.dtype)), None))


@symbolic("aten::type_as")
def type_as(g: GraphContext, x: Value, other: Value) -> Value:
    return g.cast(x, other.dtype)
