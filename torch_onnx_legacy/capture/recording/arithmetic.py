"""Turns the tracer's arithmetic on sizes into `number::` operators, which compute as Python does.

The tracer hands out sizes as int64 tensors, so `size * 0.7` is computed in float32 and not in float64:
`int(90 * 0.7)` is 62 in Python and 63 there.
"""

from typing import Any

from torch_onnx_legacy.source.graph import Operator, Var
from torch_onnx_legacy.source.numbers import NUMBER_OPERATORS

_SAME_NAME = ("mul", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
_PLAIN = {
    **{f"aten::{name}": name for name in _SAME_NAME},
    "aten::floor_divide": "floordiv",
    "aten::remainder": "mod",
    "aten::bitwise_left_shift": "lshift",
    "aten::bitwise_right_shift": "rshift",
}
_LOGICAL = {"aten::bitwise_and": "and", "aten::bitwise_or": "or"}
_SIGNS = {"number::eq": "==", "number::ne": "!=", "number::gt": ">"}
_RECIPROCAL = NUMBER_OPERATORS["truediv"]


def example(arg: Any) -> Any:
    """A number's value on the example; None for anything else."""
    return arg.number if isinstance(arg, Var) else arg if isinstance(arg, (int, float)) else None


def comparison(arg: Any) -> str:
    """In the words of `turning.decide`."""
    node = arg.producer if isinstance(arg, Var) else None
    if node is None or node.operator.name not in _SIGNS:
        return ""
    return _SIGNS[node.operator.name] + ("" if isinstance(node.args[1], Var) else f" {node.args[1]}")


def as_number_operation(operator: Operator, args: list[Any]) -> tuple[Operator, list[Any]] | None:
    """The same call on Python numbers, if its operands are numbers and Python has that operation."""
    if not args or example(args[0]) is None or any(isinstance(arg, Var) and arg.number is None for arg in args):
        return None
    found = _translate(operator.name, args)
    return (NUMBER_OPERATORS[found[0]], found[1]) if found else None


def _translate(name: str, args: list[Any]) -> tuple[str, list[Any]] | None:
    node = args[0].producer if isinstance(args[0], Var) else None
    if name == "aten::mul" and node and node.operator is _RECIPROCAL and node.args[0] is _ONE:
        return "truediv", [args[1], node.args[1]]  # `2 / size` is traced as `size.reciprocal() * 2`.
    if name in _PLAIN:
        return _PLAIN[name], args
    if name in _LOGICAL and all(isinstance(example(arg), bool) for arg in args):
        return _LOGICAL[name], args
    if name in ("aten::add", "aten::sub") and args[2] == 1:
        return name.removeprefix("aten::"), args[:2]
    if name == "aten::rsub" and args[2] == 1:
        return "sub", [args[1], args[0]]
    if name == "aten::reciprocal":
        return "truediv", [_ONE, args[0]]
    if name == "aten::div" and args[2:] in ([], [None], ["floor"]):
        return "floordiv" if args[2:] == ["floor"] else "truediv", args[:2]
    return None


_ONE = float("1")  # An object of its own, so that it is known by identity from a 1.0 in the model's code.
