"""Gives each operator one name in the source graph: `aten::clip` becomes `aten::clamp`, `aten::concat` `aten::cat`."""

import dataclasses
import functools
from typing import Any

import torch

from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.source.graph import Operator, Var
from torch_onnx_legacy.tensors.dtypes import SCALAR_TYPES

_SYNONYMS = {
    f"aten::{spelling}": name
    for name, spellings in {
        "abs": ["absolute"],
        "clamp": ["clip"],
        "cat": ["concat", "concatenate"],
        "div": ["divide", "true_divide"],
        "mul": ["multiply"],
        "sub": ["subtract"],
        "neg": ["negative"],
        "trunc": ["fix"],
        "gt": ["greater"],
        "ge": ["greater_equal"],
        "lt": ["less"],
        "le": ["less_equal"],
        "ne": ["not_equal"],
        "transpose": ["swapaxes", "swapdims"],
        "movedim": ["moveaxis"],
        "matmul": ["linalg_matmul"],
        "vstack": ["row_stack"],
        "outer": ["ger"],
        "bitwise_and": ["__and__"],
        "bitwise_or": ["__or__"],
        "bitwise_xor": ["__xor__"],
        "bitwise_left_shift": ["__lshift__"],
        "bitwise_right_shift": ["__rshift__"],
        "sigmoid": ["special_expit"],
        **{name: [f"arc{name[1:]}"] for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")},
        **{name: [f"special_{name}"] for name in ("erf", "erfc", "erfinv", "expm1", "log1p", "exp2", "logit", "round")},
        **{name: [f"special_{name}"] for name in ("softmax", "log_softmax", "logsumexp", "sinc", "digamma", "i0")},
        "lgamma": ["special_gammaln"],
    }.items()
    for spelling in spellings
}
_IN_PLACE_SYNONYMS = {
    (name.replace("::__", "::__i") if name.endswith("__") else f"{name}_"): f"{plain}_"
    for name, plain in _SYNONYMS.items()
}
_renamed: dict[Operator, Operator] = {}


def usual_name(name: str) -> str:
    """The name under which the source graph has an operator."""
    return f"aten::{_SYNONYMS[name]}" if name in _SYNONYMS else name


def normalize(operator: Operator, args: list[Any]) -> tuple[Operator, list[Any]]:
    """`rename`, after undoing what the tracer adds to an assignment such as `x[0] = y`."""
    name = operator.name
    if name == "aten::copy_":
        return operator, [args[0], _assigned(args[1]), *args[2:]]
    if name == "aten::index_put_":
        return operator, [*args[:2], _assigned(args[2]), *args[3:]]
    if name == "aten::view" and not operator.parameters:  # TorchScript does not know the overload with a dtype.
        return operator_of(torch.ops.aten.view.dtype), [args[0], SCALAR_TYPES[args[1]]]
    return rename(operator, args)


def rename(operator: Operator, args: list[Any]) -> tuple[Operator, list[Any]]:
    """The operator under its usual name, with the arguments that it takes there."""
    name = operator.name
    if name == "aten::_convolution":
        return operator_of(torch.ops.aten.convolution.default), args[:9]
    if name == "aten::_native_batch_norm_legit" and operator.overload != "no_stats":
        return operator_of(
            torch.ops.aten.native_batch_norm.default
        ), args  # Its update of the statistics is undeclared.
    if name == "aten::_batch_norm_with_update":
        return _with_undeclared_update(operator), args
    if synonym := _SYNONYMS.get(name) or _IN_PLACE_SYNONYMS.get(name):
        if operator not in _renamed:
            _renamed[operator] = _same_overload(operator, synonym)
        return _renamed[operator], args
    return operator, args


@functools.cache
def _with_undeclared_update(operator: Operator) -> Operator:
    plain = (p._replace(is_viewed=False, is_written=False) for p in operator.parameters)
    return dataclasses.replace(operator, parameters=tuple(plain))


def _same_overload(operator: Operator, name: str) -> Operator:
    packet = getattr(torch.ops.aten, name, None)
    overloads = (operator_of(getattr(packet, overload)) for overload in (packet.overloads() if packet else ()))
    types = [p.type for p in operator.parameters]
    return next((other for other in overloads if [p.type for p in other.parameters] == types), operator)


def _assigned(value: Any) -> Any:
    """The right side of `x[...] = value`, without the `view` and `expand` in which indexing fixes the example's sizes.

    Assignment drops leading axes of one and broadcasts by itself.
    """
    for name in ("aten::expand", "aten::view"):
        node = value.producer if isinstance(value, Var) else None
        if node is None or node.operator.name != name or not isinstance(sizes := node.args[1], list):
            continue
        source = node.args[0]
        if not isinstance(source, Var) or any(isinstance(size, Var) or size < 0 for size in sizes):
            continue
        before = list(source.hint.sizes) if source.hint else []
        dropped = len(before) - len(sizes)
        if name == "aten::expand" or (dropped >= 0 and before == [1] * dropped + sizes):
            value = source
    return value
