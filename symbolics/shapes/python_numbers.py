"""Sizes, and arithmetic on Python numbers with Python's own semantics: int64 and float64."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.values import Number, Scalar, python_type
from torch_onnx_legacy.source.numbers import NUMBER_OPERATORS
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, is_constant, symbolic

symbolic("number::size", "aten::size.int", "aten::sym_size.int")(lambda g, x, dim: g.tensor(x).shape[dim])
symbolic("number::numel", "aten::numel", "aten::sym_numel")(lambda g, x: g.tensor(x).numel)


@symbolic("number::item", "aten::item", "aten::_local_scalar_dense")
def item(g: GraphContext, x: Any) -> Scalar:
    return g.as_scalar(x) if isinstance(x, Value) else x


def _number(name: str) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    """Registers a function for the operands that are not all fixed; Python computes the others."""

    def register(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
        @symbolic(f"number::{name}")
        def lower(g: GraphContext, *operands: Scalar) -> Scalar:
            exact: Any = NUMBER_OPERATORS[name].function
            return exact(*operands) if is_constant(operands) else function(g, *operands)

        return function

    return register


def _are_ints(*operands: Scalar) -> bool:
    return all(python_type(operand) is not float for operand in operands)


def _int(g: GraphContext, operand: Any) -> Size:
    return (
        g.as_size(operand.value)
        if isinstance(operand, Number)
        else operand
        if isinstance(operand, Dim)
        else int(operand)
    )


def _float(g: GraphContext, operand: Scalar) -> Value:
    return g.tensor(operand, torch.float64)


def _arithmetic(
    on_ints: Callable[..., Size], on_floats: Callable[..., Value], g: GraphContext, *operands: Scalar
) -> Scalar:
    if _are_ints(*operands):
        return on_ints(*(_int(g, operand) for operand in operands))
    return Number(on_floats(g, *(_float(g, operand) for operand in operands)))


def _node(op_type: str) -> Callable[..., Value]:
    return lambda g, *operands: g.op(op_type, *operands)


_ARITHMETIC: dict[str, tuple[Callable[..., Size], Callable[..., Value]]] = {
    "add": (operator.add, _node("Add")),
    "sub": (operator.sub, _node("Sub")),
    "mul": (operator.mul, _node("Mul")),
    "neg": (operator.neg, _node("Neg")),
    "abs": (lambda a: dims.maximum(a, -a), _node("Abs")),
    "min": (dims.minimum, _node("Min")),
    "max": (dims.maximum, _node("Max")),
    "floordiv": (operator.floordiv, lambda g, a, b: g.call("aten::floor_divide", a, b)),
    "mod": (operator.mod, lambda g, a, b: g.call("aten::remainder", a, b)),
}
for _name, _forms in _ARITHMETIC.items():
    _number(_name)(functools.partial(_arithmetic, *_forms))


@_number("truediv")
def truediv(g: GraphContext, a: Scalar, b: Scalar) -> Scalar:
    return Number(_float(g, a) / _float(g, b))


@_number("pow")
def power(g: GraphContext, a: Scalar, b: Scalar) -> Scalar:
    if _are_ints(a, b) and isinstance(b, int) and b >= 0:
        return dims.product([_int(g, a)] * b)
    result = g.op("Pow", _float(g, a), _float(g, b))
    if not _are_ints(a, b) or isinstance(b, int):
        return Number(result)
    # To a negative power Python gives a float. Otherwise it gives an int, which may go on to be a size.
    is_whole = (dims.example(exponent := _int(g, b)) or 0) >= 0
    if is_whole and not dims.at_least(exponent, 0):
        g.decide(dims.minimum(exponent, 0), 0, "takes an int to a power that must not be negative", True)
    return g.as_size(g.cast(g.op("Round", result), torch.int64)) if is_whole else Number(result)


def _power_of_two(g: GraphContext, shift: Scalar) -> Size:
    dims.assume_at_least(count := _int(g, shift), 0)  # Python raises otherwise.
    return _int(g, g.call("number::pow", 2, count))


_number("lshift")(lambda g, a, b: _int(g, a) * _power_of_two(g, b))
_number("rshift")(lambda g, a, b: _int(g, a) // _power_of_two(g, b))
_number("float")(lambda g, a: Number(_float(g, a)))
_number("sqrt")(lambda g, a: Number(g.op("Sqrt", _float(g, a))))


def _to_int(op_type: str | None, g: GraphContext, a: Scalar) -> Scalar:
    if _are_ints(a):
        return _int(g, a)
    return g.as_size(g.cast(g.op(op_type, _float(g, a)) if op_type else _float(g, a), torch.int64))


for _name, _op_type in {"floor": "Floor", "ceil": "Ceil", "round": "Round", "trunc": None}.items():
    _number(_name)(functools.partial(_to_int, _op_type))


def _compare(name: str, g: GraphContext, a: Scalar, b: Scalar) -> Scalar:
    dtype = torch.float64
    if _are_ints(a, b):
        a, b, dtype = _int(g, a), _int(g, b), torch.int64
        cases = {
            -1: not dims.at_least(a, b),
            0: not dims.at_least(a, b + 1) and not dims.at_least(b, a + 1),
            1: not dims.at_least(b, a),
        }
        outcomes = {getattr(operator, name)(sign, 0) for sign, is_possible in cases.items() if is_possible}
        if len(outcomes) == 1:
            return outcomes.pop()
    return g.as_scalar(g.call(f"aten::{name}", g.tensor(a, dtype), g.tensor(b, dtype)))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _number(_name)(functools.partial(_compare, _name))

_number("and")(lambda g, a, b: Number(g.tensor(a) & g.tensor(b)))
_number("or")(lambda g, a, b: Number(g.tensor(a) | g.tensor(b)))
_number("not")(lambda g, a: Number(~g.tensor(a, torch.bool)))
