"""Finds the conditions that a model's Python code sets on sizes under `torch.export`, as `if x.size(0) > 4:` does.

Those of an operator's shape rule count only if they fix an input's size, since lowering infers the shapes anew.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic

from torch_onnx_legacy.capture.fx.conditions import Condition
from torch_onnx_legacy.signature.interface import Axis, Place
from torch_onnx_legacy.source.graph import Frozen

_FAR = (2**10, 2**20)
_MOST_TRIALS = 1000


@dataclasses.dataclass(frozen=True)
class Branch:
    places: tuple[Place, ...]
    stack: str
    holds: Callable[[Mapping[Place, int]], bool]
    """Whether the line is known to decide the same at these sizes."""
    counter_example: tuple[int, ...] = ()
    """Sizes that the user allows, and at which the line decides otherwise. Empty if none is known."""

    @property
    def narrows(self) -> bool:
        """Whether more than sizes 0 and 1 are left out."""
        return min(self.counter_example, default=0) > 1


class Guards:
    def __init__(self, declared: Mapping[Place, Axis]) -> None:
        self.declared = declared
        self.examples: dict[Place, int] = {}
        self.branches: list[Branch] = []
        self.conditions: list[Condition] = []
        """Every branch on an input's size, each time that it is taken. `branches` has those known to go both ways."""
        self.fixed: dict[Place, str] = {}
        """The sizes that have become constants, each with the stack at which it did."""
        self.pinned: set[Place] = set()
        """Those among them on whose being 1 the rank of a result depends."""
        self._places: dict[Any, Place] = {}
        self._derived: dict[Any, list[Place]] = {}
        self._on_use: dict[Any, Callable[[Frozen, str], None]] = {}
        self._environment: Any = None
        self._seen: set[Any] = set()

    def enter(self, inputs: Mapping[int, Any]) -> None:
        """Note the symbols of the inputs, which are given by position, before the model runs."""
        sizes: dict[Place, Any] = {place: inputs[place[0]].shape[place[1]] for place in self.declared}
        sizes.update({(position, None): x for position, x in inputs.items() if type(x) in (int, torch.SymInt)})
        for place, size in sizes.items():
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                node: Any = size.node
                self._places[node.expr], self.examples[place], self._environment = place, int(node.hint), node.shape_env
            else:
                self.fixed[place], self.examples[place] = "", int(size)

    def new_size(self, environment: Any, symbols: Iterable[Any], example: int) -> Any:
        """A size that depends on `symbols` in a way that is not known."""
        if any(symbol not in environment.backed_var_to_val for symbol in symbols):
            torch._check((size := environment.create_unbacked_symint()) >= 0)
            return size
        source = ConstantSource(f"size{len(self._derived)}")
        symbol = environment.create_symbol(example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        self._derived[symbol] = self._behind(symbols)
        self._on_use[symbol] = functools.partial(self._note_use, tuple(symbols))
        return environment.create_symintnode(symbol, hint=example)

    def untrusted_size(self, environment: Any, example: int, on_use: Callable[[Frozen, str], None]) -> Any:
        """A size of which only lowering can tell whether it varies. `on_use` is told how and where Python uses it."""
        size = self.new_size(environment, (), example)
        self._on_use[size.node.expr] = on_use
        return size

    def confined(self) -> set[Place]:
        """The sizes that operators hold near the example's, as a linear layer does with a flattened image's."""
        if self._environment is None:
            return set()
        example = {symbol: self.examples[place] for symbol, place in self._places.items()}
        equations = {guard.expr for guard in self._environment.guards if isinstance(guard.expr, sympy.Eq)}
        return {
            self._places[symbol]
            for equation in equations
            if any(side.is_number for side in equation.args) and equation.free_symbols <= example.keys()
            for symbol in equation.free_symbols
            if not any(_outcome(equation, {**example, symbol: example[symbol] * factor}) for factor in (2, 64))
        }

    def note_merged_sizes(self) -> None:
        """Sizes that torch took to be equal must be. A derivative would sum over one that was broadcast from 1."""
        first: dict[Any, Any] = {}
        for symbol, place in self._places.items():
            other = first.setdefault(merged := _resolved(symbol, self._environment.replacements), symbol)
            labels = {getattr(self.declared.get(at), "label", None) or at for at in (place, self._places[other])}
            if len(labels) > 1 and not merged.is_number:
                places = {own: [self._places[own]] for own in (other, symbol)}
                self.conditions.append(Condition(sympy.Eq(other, symbol), True, places, "", None))

    def pin(self, size: Any) -> None:
        """A size that is 1 on the example must stay so."""
        if (place := self._places.get(size.node.expr)) is not None:
            self.pinned.add(place)
        torch._check(size == 1)

    def note_read(self, symbols: Collection[Any], stack: str) -> None:
        """Python code has made a number of a size that has these symbols."""
        self._fix(self._behind(symbols), stack)
        self._note_use(symbols, Frozen.NUMBER, stack)

    def note_constants(self, replacements: Mapping[Any, Any], stack: str) -> None:
        self._fix([at for own, at in self._places.items() if _resolved(own, replacements).is_number], stack)

    def _fix(self, places: Iterable[Place], stack: str) -> None:
        self.fixed.update({place: stack for place in places if place not in self.fixed})

    def _note_use(self, symbols: Iterable[Any], kind: Frozen, stack: str) -> None:
        for symbol in symbols:
            if symbol in self._on_use:
                self._on_use[symbol](kind, stack)

    def _behind(self, symbols: Iterable[Any]) -> list[Place]:
        """The inputs' sizes that these symbols stand for or follow from."""
        found = ([self._places[s]] if s in self._places else self._derived.get(s, []) for s in sorted(symbols, key=str))
        return list(dict.fromkeys(itertools.chain(*found)))

    def note_branch(self, condition: Any, outcome: bool, stack: str, site: Any = None) -> None:
        behind = {symbol: self._behind([symbol]) for symbol in sorted(condition.free_symbols, key=str)}
        if any(behind.values()):
            is_of_inputs = behind.keys() <= self._places.keys()
            self.conditions.append(Condition(condition if is_of_inputs else None, outcome, behind, stack, site))
        innermost = stack.partition("\n")[0]
        if (key := (condition, outcome, innermost)) in self._seen:
            return
        self._seen.add(key)
        symbols = sorted(condition.free_symbols, key=str)
        self._note_use(symbols, Frozen.BRANCH, stack)
        if not (places := self._behind(symbols)):
            return  # The data decides it, and export would have raised unless `torch._check` had settled it.
        if any(symbol not in self._places for symbol in symbols):
            self.branches.append(Branch(tuple(places), stack, lambda sizes: False))
            return

        def holds(sizes: Mapping[Place, int]) -> bool:
            return _outcome(condition, {symbol: sizes[self._places[symbol]] for symbol in symbols}) == outcome

        trials = dict.fromkeys(itertools.islice(self._trials(places, condition), _MOST_TRIALS))
        others = [sizes for sizes in trials if _outcome(condition, dict(zip(symbols, sizes))) not in (outcome, None)]
        if len(places) == 1 and len(others) == len(trials) - 1 > 1 and isinstance(condition, (sympy.Eq, sympy.Ne)):
            self._fix(places, stack)
        elif others:
            counter_example = next((sizes for sizes in others if min(sizes) > 1), others[0])
            self.branches.append(Branch(tuple(places), stack, holds, counter_example))

    def _trials(self, places: list[Place], condition: Any) -> Iterator[tuple[int, ...]]:
        """Sizes for `places` that the user allows, near the example's and near the condition's numbers."""
        axes = [self.declared.get(place, Axis(low=-_FAR[0])) for place in places]
        keys = [(axis.root or axis).label or place for axis, place in zip(axes, places)]
        marks = {abs(int(number)) for number in condition.atoms(sympy.Integer)} | {self.examples[p] for p in places}
        near = {mark * factor + step for mark in marks for factor in (1, 2) for step in (-1, 0, 1, 2)}
        candidates = sorted({*range(9), *near, *_FAR}, key=lambda size: (size < 2, size))
        choices = {
            key: [size for size in (*candidates, root.low, min(root.high, _FAR[-1])) if root.low <= size <= root.high]
            for key, root in zip(keys, (axis.root or axis for axis in axes))
        }
        example = {key: self.examples[place] for key, place, axis in zip(keys, places, axes) if axis.root is None}
        # One size at a time comes first, since there may be too many combinations to try them all.
        alone = ({**example, key: size} for key in choices for size in choices[key] if len(example) == len(choices))
        for chosen in itertools.chain(alone, (dict(zip(choices, x)) for x in itertools.product(*choices.values()))):
            yield tuple(int(axis.derive(chosen[key]) if axis.derive else chosen[key]) for axis, key in zip(axes, keys))


def _resolved(expression: Any, replacements: Mapping[Any, Any]) -> Any:
    while (replaced := expression.xreplace(replacements)) != expression:
        expression = replaced
    return expression


def _outcome(condition: Any, sizes: Mapping[Any, int]) -> bool | None:
    try:
        return bool(condition.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()}))
    except (ArithmeticError, TypeError, ValueError, AssertionError):
        return None
