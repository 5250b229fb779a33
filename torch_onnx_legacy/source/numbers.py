"""Operators on Python numbers: sizes, numeric arguments, and what is computed from them."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch_onnx_legacy.source.graph import Operator

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")},
    **{name: getattr(operator, name) for name in ("abs", "eq", "ne", "lt", "le", "gt", "ge", "lshift", "rshift")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "round": round,
    "float": float,
    "min": min,
    "max": max,
}

NUMBER_OPERATORS = {name: Operator(f"number::{name}", function=function) for name, function in _FUNCTIONS.items()}
SIZE = Operator("number::size")
"""(tensor, axis)"""
NUMEL = Operator("number::numel")
"""(tensor)"""
SIZE_READS = (SIZE.name, NUMEL.name)
"""They need a tensor's shape, and none of its elements."""
ITEM = Operator("number::item")
"""(tensor of one element)"""
