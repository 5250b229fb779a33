"""Puts the branches that a model took under `torch.export` into its source graph, where a trace would have them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.signature.interface import Place
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import Frozen, Node, Operator, Scope, Var

# Our operation on numbers, by the name of SymPy's class or of torch's.
_OPERATIONS = {
    **{name: name.lower() for name in "Add Mul Mod Max Min Abs And Or Not Pow FloorDiv".split()},
    **dict(
        zip(
            "Equality Unequality StrictLessThan LessThan StrictGreaterThan GreaterThan".split(),
            "eq ne lt le gt ge".split(),
        )
    ),
    "PythonMod": "mod",
    "CleanDiv": "floordiv",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "ToFloat": "float",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
}


class Condition(NamedTuple):
    expression: Any
    """SymPy's. None if it is about sizes that follow from the inputs' in a way that is not known."""
    outcome: bool
    places: Mapping[Any, Sequence[Place]]
    """For each symbol, the inputs' sizes that it stands for or follows from."""
    stack: str
    site: Any


def add_conditions(captured: Captured, conditions: Sequence[Condition]) -> None:
    """They need only the inputs' sizes, so they come first."""
    nodes: list[Node] = []
    for condition in conditions:
        _Writer(captured, condition, nodes).write()
    captured.graph.nodes[:0] = nodes


class _Writer:
    def __init__(self, captured: Captured, condition: Condition, nodes: list[Node]) -> None:
        self._inputs = dict(zip(captured.positions, captured.graph.inputs))
        self._condition, self._nodes = condition, nodes

    def write(self) -> None:
        expression, outcome, places, stack, site = self._condition
        try:
            value = self._number(expression)
        except (LookupError, ArithmeticError):  # Lowering can make no guard of a list, and refuses if it varies.
            value = [self._size(place) for own in places.values() for place in own]
        self._nodes.append(Node(Frozen.BRANCH.operator, [value, outcome, site], [], Scope(), stack))

    def _emit(self, operator: Operator, args: list[Any], example: Any) -> Var:
        self._nodes.append(Node(operator, args, [result := Var(number=example)], Scope(), self._condition.stack))
        return result

    def _size(self, place: Place) -> Var:
        var, axis = self._inputs[place[0]], place[1]
        return var if var.hint is None or axis is None else self._emit(numbers.SIZE, [var, axis], var.hint.sizes[axis])

    def _number(self, expression: Any) -> Any:
        if expression in self._condition.places:
            return self._size(self._condition.places[expression][0])
        if getattr(expression, "is_Number", False):
            return int(expression) if expression.is_Integer else float(expression)
        operator = numbers.NUMBER_OPERATORS[_OPERATIONS[type(expression).__name__]]
        operands = [self._number(operand) for operand in expression.args]

        def apply(*args: Any) -> Var:
            function: Any = operator.function
            return self._emit(operator, list(args), function(*(getattr(arg, "number", arg) for arg in args)))

        return apply(*operands) if len(operands) == 1 else functools.reduce(apply, operands)
