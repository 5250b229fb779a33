"""Evaluates an FX graph's symbolic sizes on the example: `2*s0` is 6 if the example has 3 for `s0`."""

from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.source.graph import TensorHint, Var

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_GUESS = 2  # For what only real data could tell. Sizes 0 and 1 are special to many operators.


class Examples:
    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}
        self._has_guessed = False

    def note(self, symbolic: Any, value: Any) -> None:
        """An input's size or number, which is a symbol or linear in one, is `value` on the example."""
        if isinstance(symbolic, SYMBOLIC):
            expression = symbolic.node.expr.xreplace(self._values)
            if len(symbols := getattr(expression, "free_symbols", ())) == 1:
                symbol = next(iter(symbols))
                offset = expression.subs(symbol, 0)
                self._values[symbol] = (value - offset) / (expression.subs(symbol, 1) - offset)

    def start_guessing(self) -> None:
        """What comes now depends on which way the data takes through a branch or a loop."""
        self._has_guessed = True

    def value(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        node = number.node
        expression = node.expr
        if expression not in self._values:
            for symbol in expression.free_symbols - self._values.keys():
                self._values[symbol] = self._unnoted(node.shape_env, symbol)
            try:
                self._values[expression] = expression.xreplace(self._values)
            except ArithmeticError:
                self._has_guessed = True
                return node.pytype(1)
        try:
            return node.pytype(self._values[expression])
        except TypeError:  # A division by a guess that came out as zero.
            self._has_guessed = True
            return node.pytype(1)

    def _unnoted(self, environment: Any, symbol: Any) -> Any:
        import sympy

        if (hint := releases.example_of(environment, symbol)) is not None:
            return hint
        self._has_guessed = True
        bounds = environment.var_to_range.get(symbol)
        guess = sympy.Integer(_GUESS)
        return guess if bounds is None else min(max(guess, bounds.lower), bounds.upper)

    def var(self, example: Any) -> Var:
        if not isinstance(example, torch.Tensor):
            return Var(number=self.value(example))
        sizes = tuple(max(self.value(size), 0) for size in example.shape)
        strides = tuple(map(self.value, example.stride())) if example.layout == torch.strided else ()
        return Var(TensorHint(example.dtype, sizes, strides, is_guess=self._has_guessed))
