"""Finds the conditions that a model's Python code sets on sizes while `torch.export` runs it.

Those that an operator's shape rule sets do not count, since lowering works out the operator's shapes anew.
"""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_legacy.capture import branches
from torch_onnx_legacy.capture.patching import set_attribute
from torch_onnx_legacy.interface import Axis, Place
from torch_onnx_legacy.source.location import format_stack, is_users

_MODELLING = ("torch.nn.", "torch.functional")
_FAR = (2**10, 2**20)
_MOST_TRIALS = 4000


@dataclasses.dataclass(frozen=True)
class Branch:
    places: frozenset[Place]
    stack: str
    counter_example: Mapping[Place, int]
    """Sizes that the user allows, and at which the line decides otherwise."""

    @property
    def narrows(self) -> bool:
        """False if only sizes 0 and 1 are left out, for which libraries have many shortcuts."""
        return all(size > 1 for size in self.counter_example.values())


class Guards:
    def __init__(self, declared: Mapping[Place, Axis]) -> None:
        self.branches: list[Branch] = []
        self.fixed: dict[Place, str] = {}
        """The sizes that have become constants, each with the stack at which it did."""
        self.declared = declared
        self._places: dict[Any, Place] = {}
        self.examples: dict[Place, int] = {}
        self._seen: set[Any] = set()

    def watch(self, undo: ExitStack) -> None:
        decide, replace = torch.SymBool.__bool__, ShapeEnv._set_replacement

        def note_branch(condition: torch.SymBool) -> bool:
            expression, frame = condition.node.expr, sys._getframe(1)
            outcome = decide(condition)
            if frame.f_globals is vars(torch) and frame.f_code.co_name == "__bool__" and frame.f_back:
                frame = frame.f_back  # `if size:`
            if expression.free_symbols and _is_the_models(frame) and not branches.is_harmless(frame, outcome):
                self._note(expression, outcome, frame)
            return outcome

        def note_replacement(environment: Any, symbol: Any, value: Any, *args: Any) -> None:
            replace(environment, symbol, value, *args)
            for own, place in self._places.items():
                if place not in self.fixed and environment.replace(own).is_number:
                    self.fixed[place] = format_stack(sys._getframe(1))

        set_attribute(undo, torch.SymBool, "__bool__", note_branch)
        set_attribute(undo, ShapeEnv, "_set_replacement", note_replacement)

    def enter(self, inputs: Mapping[int, Any]) -> None:
        """Note the symbols of the inputs, which are given by position, before the model runs."""
        sizes: dict[Place, Any] = {place: inputs[place[0]].shape[place[1]] for place in self.declared}
        sizes.update({(position, None): x for position, x in inputs.items() if isinstance(x, (int, torch.SymInt))})
        for place, size in sizes.items():
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self._places[size.node.expr], self.examples[place] = place, int(size.node.hint)
            else:
                self.fixed[place], self.examples[place] = "", int(size)

    def _note(self, condition: Any, outcome: bool, frame: FrameType) -> None:
        if (key := (condition, outcome, frame.f_code, frame.f_lineno)) in self._seen:
            return
        self._seen.add(key)
        symbols = {symbol: self._places[symbol] for symbol in condition.free_symbols if symbol in self._places}
        if len(symbols) < len(condition.free_symbols):
            return  # One that the data decides, on which export raises unless `torch._check` has settled it.
        holds = _compiled(condition, list(symbols))
        places, found = list(symbols.values()), None
        for sizes in itertools.islice(self._trials(places, condition), _MOST_TRIALS):
            if holds(*sizes) not in (outcome, None):
                found = Branch(frozenset(places), format_stack(frame), dict(zip(places, sizes)))
                if found.narrows:
                    break
        if found is not None:
            self.branches.append(found)

    def _trials(self, places: list[Place], condition: Any) -> Iterator[list[int]]:
        """Sizes for `places` that the user allows, near the example's and near the condition's numbers."""
        import sympy

        axes = [self.declared.get(place, Axis(low=-_FAR[0])) for place in places]
        keys = [(axis.root or axis).label or place for axis, place in zip(axes, places)]
        marks = {abs(int(number)) for number in condition.atoms(sympy.Integer)} | {self.examples[p] for p in places}
        near = {mark * factor + step for mark in marks for factor in (1, 2) for step in (-1, 0, 1, 2)}
        candidates = sorted({*range(9), *near, *_FAR}, key=lambda size: (size < 2, size))
        choices = {
            key: [size for size in (*candidates, root.low, min(root.high, _FAR[-1])) if root.low <= size <= root.high]
            for key, root in zip(keys, (axis.root or axis for axis in axes))
        }
        for chosen in itertools.product(*choices.values()):
            by_key = dict(zip(choices, chosen))
            yield [axis.derive(by_key[key]) if axis.derive else by_key[key] for axis, key in zip(axes, keys)]


def _compiled(condition: Any, symbols: list[Any]) -> Callable[..., bool | None]:
    import sympy

    def holds(*sizes: int) -> bool | None:
        try:
            return bool(condition.xreplace({symbol: sympy.Integer(size) for symbol, size in zip(symbols, sizes)}))
        except (ArithmeticError, TypeError, ValueError, AssertionError):
            return None

    return holds


def _is_the_models(frame: FrameType) -> bool:
    """Whether the code is the user's or a layer's, and not the shape rule of an operator."""
    if not is_users(frame.f_code.co_filename) and not frame.f_globals.get("__name__", "").startswith(_MODELLING):
        return False
    outer: FrameType | None = frame
    while outer is not None:
        if outer.f_code.co_name == "__torch_dispatch__":
            return False
        outer = outer.f_back
    return True
