"""Finds which values differ between an If's branches or a Loop's iterations, and so must be outputs of that node.

For `(x, 1)` and `(y, 1)` the pattern is `Group([Slot, Same(1)])`, and each `Slot` becomes one output.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from torch_onnx_legacy.capture.script.values import (
    STALE,
    UNSET,
    Box,
    Cell,
    Object,
    Tensor,
    Unmergeable,
    Varying,
    describe,
    example_of,
    is_number,
    of_example,
)
from torch_onnx_legacy.source.graph import Var

View = Callable[[Box], Any]
"""Gives a container's content at the end of some run."""
_PLAIN = (bool, int, float, str, torch.device, enum.Enum)


@dataclasses.dataclass(frozen=True, eq=False)
class Maybe:
    """An optional value that is None for some inputs."""

    is_present: Any
    value: Any
    stack: str
    """That of the branch or the loop which gave it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Same:
    value: Any
    view: View


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    sample: Any
    """A tensor or a number of the example."""
    is_list: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """A container whose form is that of `first`."""

    first: Any
    children: list["Pattern"]
    sources: tuple[Box, ...] = ()
    """The lists or dicts that it stands for."""


@dataclasses.dataclass(frozen=True, eq=False)
class Optional:
    child: "Pattern"


Pattern: TypeAlias = Same | Slot | Group | Optional


def widen(pattern: Pattern, value: Any, view: View) -> Pattern:
    """A pattern that fits `value` too: `pattern` itself if that does."""
    if isinstance(pattern, Same) and (pattern.value is STALE or _is_same(pattern.value, value)):
        return pattern
    if value is STALE:
        return Same(STALE, view)
    if value is UNSET:
        return _opened(pattern)
    if isinstance(pattern, Same) and pattern.value is UNSET:
        return _opened(Same(value, view))
    if isinstance(pattern, Same) and pattern.value is None:
        return Optional(_opened(Same(_payload(value), view)))
    if isinstance(pattern, Same):
        pattern = _expanded(pattern, value)
    if not isinstance(pattern, Optional) and (value is None or isinstance(value, Maybe)):
        pattern = Optional(_opened(pattern))
    if isinstance(pattern, Optional):
        child = pattern.child if value is None else widen(pattern.child, _payload(value), view)
        return pattern if child is pattern.child else Optional(child)
    if isinstance(pattern, Slot):
        return _widen_slot(pattern, value)
    assert isinstance(pattern, Group)
    if isinstance(pattern.first, list) and (isinstance(value, Varying) or len(value) != len(pattern.first)):
        return _as_list(pattern, value)
    if _outline(pattern.first) != _outline(value):
        raise _mismatch(pattern.first, value)
    children = [widen(child, part, view) for child, part in zip(pattern.children, _parts(value, view))]
    if all(new is old for new, old in zip(children, pattern.children)):
        return pattern
    return Group(pattern.first, children, pattern.sources)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b))


def _payload(value: Any) -> Any:
    return value.value if isinstance(value, Maybe) else value


def _mismatch(a: Any, b: Any) -> Unmergeable:
    return Unmergeable(f"A variable is {describe(a)} on one path and {describe(b)} on another.")


def _outline(value: Any) -> Any:
    if isinstance(value, Object):
        return id(value) if value.module else (value.class_name, list(value.cells))
    return list(value) if isinstance(value, dict) else len(value) if isinstance(value, (list, tuple)) else type(value)


def _parts(value: Any, view: View) -> list[Any]:
    if isinstance(value, Object):
        return [view(cell)[0] for cell in value.cells.values()]
    return [view(value)] if isinstance(value, Box) else list(value.values() if isinstance(value, dict) else value)


def _is_container(value: Any) -> bool:
    return isinstance(value, (Box, list, tuple, dict)) or (isinstance(value, Object) and value.module is None)


def _expanded(pattern: Same, other: Any = None) -> Pattern:
    """The same pattern, opened by one level."""
    value, view = pattern.value, pattern.view
    if isinstance(value, Maybe):
        return Optional(_opened(Same(value.value, view)))
    if isinstance(value, Varying):
        return Slot(value.sample, is_list=True)
    if isinstance(value, Tensor) or is_number(value):
        return Slot(example_of(value))
    if _is_container(value):
        sources = tuple(box for box in (value, _payload(other)) if isinstance(box, Box))
        return Group(value, [Same(part, view) for part in _parts(value, view)], sources)
    if other is None:
        return pattern
    raise _mismatch(value, other)


def _opened(pattern: Pattern) -> Pattern:
    """The pattern with a `Slot` for every variable, since one that is made in a block is not visible outside it."""
    if isinstance(pattern, Same) and not isinstance(pattern.value, _PLAIN):
        pattern = _expanded(pattern)
    if not isinstance(pattern, Group):
        return pattern
    children = [_opened(child) for child in pattern.children]
    return pattern if children == pattern.children else Group(pattern.first, children, pattern.sources)


def _widen_slot(slot: Slot, value: Any) -> Slot:
    if isinstance(value, Varying):
        samples = [value.sample]
    elif all(isinstance(item, Tensor) or is_number(item) for item in (value if slot.is_list else [value])):
        samples = example_of(value if slot.is_list else [value])
    else:
        raise _mismatch(of_example(slot.sample), value)
    for sample in samples:
        if isinstance(sample, float) and isinstance(slot.sample, int):
            slot = Slot(sample, slot.is_list)
        elif kind_of(sample) != kind_of(slot.sample):
            raise _mismatch(of_example(slot.sample), of_example(sample))
    return slot


def kind_of(sample: Any) -> Any:
    return (sample.dtype, sample.dim()) if isinstance(sample, torch.Tensor) else None


def _as_list(group: Group, value: Any) -> Slot:
    items = [
        child.value if isinstance(child, Same) else of_example(child.sample) if isinstance(child, Slot) else child
        for child in group.children
    ]
    first = (items or ([of_example(value.sample)] if isinstance(value, Varying) else value))[0]
    if not isinstance(first, Tensor) and not is_number(first):
        raise Unmergeable("A list changes its length, and only one of tensors or numbers can do so in ONNX.")
    return _widen_slot(_widen_slot(Slot(example_of(first), is_list=True), items), value)


def slots(pattern: Pattern) -> Iterator[Slot]:
    if isinstance(pattern, Slot):
        yield pattern
    elif isinstance(pattern, Optional):
        yield Slot(False)
        yield from slots(pattern.child)
    elif isinstance(pattern, Group):
        for child in pattern.children:
            yield from slots(child)


def extract(pattern: Pattern, value: Any, view: View) -> Iterator[Any]:
    """The part of `value` for each slot."""
    if value is UNSET:
        yield from (UNSET for _ in slots(pattern))
    elif isinstance(pattern, Slot):
        yield value
    elif isinstance(pattern, Optional):
        yield value.is_present if isinstance(value, Maybe) else value is not None
        yield from extract(pattern.child, UNSET if value is None else _payload(value), view)
    elif isinstance(pattern, Group):
        for child, part in zip(pattern.children, _parts(value, view)):
            yield from extract(child, part, view)


def fresh(slot: Slot, part: Any) -> Any:
    """A new variable for a slot, with the example of `part`."""
    if slot.is_list:
        return Varying(Var(), [] if part is UNSET else example_of(part), slot.sample)
    example = slot.sample if part is UNSET else example_of(part)
    return of_example(float(example) if isinstance(slot.sample, float) else example)


def fill(pattern: Pattern, parts: Iterator[Any], stack: str) -> Any:
    if isinstance(pattern, Same):
        return pattern.value.copy() if isinstance(pattern.value, (list, dict)) else pattern.value
    if isinstance(pattern, Slot):
        return next(parts)
    if isinstance(pattern, Optional):
        return Maybe(next(parts), fill(pattern.child, parts, stack), stack)
    first, children = pattern.first, [fill(child, parts, stack) for child in pattern.children]
    if isinstance(first, Object):
        return Object(first.class_name, {name: Cell([child]) for name, child in zip(first.cells, children)})
    if isinstance(first, Box):
        box = type(first)(children[0])
        box.twins = list(dict.fromkeys(twin for source in pattern.sources for twin in (source, *source.twins)))
        for twin in box.twins:
            twin.twins.append(box)
        return box
    if isinstance(first, dict):
        return dict(zip(first, children))
    return children if isinstance(first, list) else tuple.__new__(type(first), children)
