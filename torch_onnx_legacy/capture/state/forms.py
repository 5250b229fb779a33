"""The form that slots take as inputs of a file: their tensors and numbers, which axes vary, and how they start."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.capture.state.attributes import Slot
from torch_onnx_legacy.capture.state.calls import Layout
from torch_onnx_legacy.capture.state.rehearsal import History, Rehearsal, Value
from torch_onnx_legacy.signature.state import StateInput
from torch_onnx_legacy.signature.structure import Path, flatten


@dataclasses.dataclass(frozen=True)
class State:
    layout: Layout
    inputs: list[StateInput]
    owners: list[Slot]
    """Each input's slot."""
    examples: list[Any]
    """What capture sees: the state after some calls, when a cache is no longer empty."""
    is_made_up: bool
    """Whether a start is not what the model has, as zeros for None are not."""


class Resizing(NamedTuple):
    """The state after one call with another size on the axes of a label."""

    label: str
    place: tuple[str, int]
    """An argument that has the label, and on which axis."""
    sizes: tuple[int, int]
    """The example's, and the other."""
    values: dict[Slot, Value]
    is_kept: bool
    """Whether the size must stay the same from call to call, as a batch's must."""


def resizings(rehearsal: Rehearsal, slots: Collection[Slot]) -> list[Resizing]:
    found, example = [], rehearsal.example
    places = {label: (index, axis) for index, axes in enumerate(rehearsal.axes) for axis, label in axes.items()}
    for label, (index, axis) in places.items():
        # Inputs may need to agree on axes that have different labels.
        equals = [other for other, size in rehearsal.sizes.items() if size == rehearsal.sizes[label]]
        for leaves in (*rehearsal.with_sizes([label]), *rehearsal.with_sizes(equals)):
            if (history := rehearsal.history([leaves, example.leaves], slots)).results:
                place, sizes = (example.names[index], axis), (rehearsal.sizes[label], leaves[index].shape[axis])
                found.append(Resizing(label, place, sizes, history.values[1], len(history.results) == 1))
                break
    return found


def has_fixed_form(slot: Slot, history: History) -> bool:
    """Whether after each call it holds tensors and numbers of the same kinds in the same nest."""
    forms = [_form(values[slot]) for values in history.values[1:]]
    if not forms or any(getattr(x, "is_quantized", False) for x in history.values[-1][slot].leaves):  # Its scale moves.
        return False
    return bool(forms[0][0]) and all(form == forms[0] for form in forms)


def is_growing(slot: Slot, history: History) -> bool:
    """Whether its nest still changes after the first call, as a list does that gains items."""
    nests = [[(path, end.is_leaf) for path, end in values[slot].structure.walk()] for values in history.values[1:]]
    return any(nest != nests[0] for nest in nests)


def _form(value: Value) -> tuple[Any, ...]:
    return list(zip(value.structure.paths(), map(_kind, value.leaves))), list(value.structure.constants())


def _kind(leaf: Any) -> Any:
    return (leaf.dtype, leaf.dim()) if torch.is_tensor(leaf) else type(leaf)


def state_of(slots: Sequence[Slot], history: History, others: Sequence[Resizing] = (), empty: int = -1) -> State:
    """The starts that have to be made up get the size 0 on the axis `empty`."""
    first, later = history.values[0], history.values[1:]
    items: dict[Any, int] = {}
    inputs: list[StateInput] = []
    sources, owners, examples, is_made_up = [], [], [], False
    for slot in slots:
        for index, path in enumerate(later[0][slot].structure.paths()):
            start = _at(first[slot].leaves, first[slot], path)
            original = _at(first[slot].originals, first[slot], path)
            is_shared = torch.is_tensor(original) and original is later[-1][slot].originals[index]
            sources.append(item := items.setdefault(id(original) if is_shared else (slot, index), len(items)))
            if item == len(inputs):
                seen = [values[slot].leaves[index] for values in later]
                resized = [(other, _at(other.values[slot].leaves, other.values[slot], path)) for other in others]
                inputs.append(_input(".".join(map(str, (slot, *path))), start, seen, resized, empty))
                owners.append(slot)
                is_made_up |= not (is_real := _kind(start) == _kind(seen[0]))
                examples.append(seen[-2] if seen[1:] else start if is_real else seen[0])
    nests = [later[0][slot].structure.fill(later[0][slot].leaves) for slot in slots]
    return State(Layout(list(slots), flatten(nests)[1], sources), inputs, owners, examples, is_made_up)


def _at(leaves: Sequence[Any], value: Value, path: Path) -> Any:
    return dict(zip(value.structure.paths(), leaves)).get(path)


def _input(name: str, start: Any, seen: list[Any], resized: list[tuple[Resizing, Any]], empty: int) -> StateInput:
    """`seen` has the leaf after each call on the example."""
    leaf = seen[0]
    if not torch.is_tensor(leaf):
        return StateInput(name, type(leaf)(0 if start is None else start))
    is_real = _kind(start) == _kind(leaf)
    shape, axes, sized_by = list(leaf.shape), dict[int, str | None](), {}
    for axis, size in enumerate(leaf.shape):
        followed = [(other, x.shape[axis]) for other, x in resized if _kind(x) == _kind(leaf) and x.shape[axis] != size]
        if any(x.shape[axis] != size for x in ([start, *seen] if is_real else seen)) or (axis == empty and not is_real):
            shape[axis], axes[axis] = 0, None
        elif followed:
            shape[axis], axes[axis] = 1, None  # It broadcasts, unless an argument tells the size.
            for other in (other for other, now in followed if (size, now) == other.sizes and not is_real):
                shape[axis], axes[axis], sized_by[axis] = size, other.label if other.is_kept else None, other.place
    if is_real:
        return StateInput(name, start, axes)
    made = leaf.new_zeros(shape)
    with contextlib.suppress(RuntimeError):  # Such as `torch.empty(0)`, which `cat` passes over.
        made.copy_(torch.as_tensor(0 if start is None else start))
    return StateInput(name, made, axes, sized_by)
