"""Captures the model again at other sizes and with other values, and refuses it if the graph is another.

This finds whatever Python took from the example in a way that no watcher saw: through text, another thread, a caught
exception or a random number. It needs neither ONNX Runtime nor the weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.comparing import first_difference
from torch_onnx_legacy.errors import ExportError, Finding, FrozenValueError
from torch_onnx_legacy.signature.interface import Interface, Place
from torch_onnx_legacy.source.dead_code import is_counting
from torch_onnx_legacy.source.graph import FROZEN_KINDS, Graph, Node, variables
from torch_onnx_legacy.source.location import error_location, user_location
from torch_onnx_legacy.tensors.resizing import resized

_MOST_RUNS = 10
_Plan = tuple[dict[Place, Any], bool]
"""The sizes and numbers that change, and whether the tensors' values change too."""


def objection(captured: Captured, leaves: Sequence[Any], interface: Interface) -> FrozenValueError | None:
    """The error to raise, unless lowering has a more precise one. A `Dim.AUTO` axis at fault becomes static."""
    given: dict[Place, Any] = {place: leaves[place[0]].shape[place[1]] for place in interface.declared()}
    given |= {
        (position, None): leaves[position] for position in captured.positions if not torch.is_tensor(leaves[position])
    }
    unmoved, has_old_values, runs = set(given), True, 0
    missing_key: tuple[dict[Place, Any], BaseException] | None = None
    for moved, changes_values in _plans(given, interface):
        if runs == _MOST_RUNS or (unmoved.isdisjoint(moved) and not (changes_values and has_old_values)):
            continue
        runs += 1
        try:
            other = captured.on(_other_leaves(leaves, moved, changes_values))
        except ExportError as failure:  # The model takes only some inputs.
            if isinstance(failure.__cause__, KeyError) and moved:
                missing_key = moved, failure.__cause__
            continue
        if (node := first_difference(captured.graph, other.graph)) is None:
            unmoved.difference_update(moved)
            has_old_values &= not changes_values
        elif not _is_guarded(captured.graph, other.graph):
            error = _differs(captured, leaves, interface, moved, node)
            return objection(captured, leaves, interface) if interface.give_up_axes(error._findings) else error
    if missing_key and not unmoved.isdisjoint(missing_key[0]):
        what = f"This line looks a size up as a key, and so fixes {_describe(interface, missing_key[0])}."
        return _error(what, error_location(missing_key[1]))
    return None


def _plans(given: Mapping[Place, Any], interface: Interface) -> Iterator[_Plan]:
    """A model may tie sizes together, or need multiples. Adding 1 keeps them equal, and doubling keeps the rest."""
    steps: list[Callable[[Any], Any]] = [lambda n: n + 1, lambda n: 2 * n or 2]
    groups: dict[Any, list[Place]] = {}
    by_axis: dict[Any, list[Place]] = {}
    for place, size in given.items():
        groups.setdefault(size, []).append(place)
        by_axis.setdefault(place[1], []).append(place)

    def moved(places: Sequence[Place], step: Callable[[Any], Any]) -> dict[Place, Any]:
        return {place: not given[place] if type(given[place]) is bool else step(given[place]) for place in places}

    yield from ((moved(list(given), step), True) for step in (steps if given else ()))
    yield {}, True
    parts = [places for places in (list(given), *by_axis.values(), *groups.values()) if places]
    yield from (
        (moved(places, step), False) for places in map(list, dict.fromkeys(map(tuple, parts))) for step in steps
    )


def _other_leaves(leaves: Sequence[Any], moved: Mapping[Place, Any], changes_values: bool) -> list[Any]:
    generator, others = torch.Generator().manual_seed(0), []
    by_position: dict[int, dict[Any, int]] = {}
    for (position, axis), size in moved.items():
        by_position.setdefault(position, {})[axis] = size
    for position, leaf in enumerate(leaves):
        if torch.is_tensor(leaf):
            leaf = (
                resized(leaf, by_position[position], generator, not changes_values) if position in by_position else leaf
            )
            leaf = _with_other_values(leaf.detach(), generator) if changes_values else leaf
            others.append(leaf.detach().requires_grad_() if leaves[position].requires_grad else leaf)
        else:
            others.append(moved.get((position, None), leaf))
    return others


def _with_other_values(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Indices stay in range, and probabilities and lengths positive."""
    if x.is_quantized or (x.dtype.itemsize == 1 and x.is_floating_point()):
        return x
    if x.is_floating_point() or x.is_complex():
        return x * 0.75 + torch.rand(x.shape, generator=generator, device="cpu").to(x) / 8
    return x.roll(1) if x.dtype == torch.bool else (x - x // 4 if x.numel() < 2 else (x - x // 4).roll(1))


def _is_guarded(a: Graph, b: Graph) -> bool:
    """Whether the two runs differ in something that Python was seen to read, which lowering guards or refuses."""
    theirs = _observations(b)
    return any(theirs.get(line, seen) != seen for line, seen in _observations(a).items())


def _observations(graph: Graph) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for node in graph.nodes:
        if node.operator in FROZEN_KINDS:
            seen: Any = [var.number for var in variables(node.args[:1])], [x for x in node.args[1:] if type(x) is bool]
        elif is_counting(node):
            seen = [var.hint and len(var.hint.sizes) for var in node.outputs]
        else:
            continue
        # How often a line runs is no excuse for a difference.
        if seen not in (earlier := found.setdefault(node.stack.partition("\n")[0], [])):
            earlier.append(seen)
    return found


def _differs(
    captured: Captured, leaves: Sequence[Any], interface: Interface, moved: Mapping[Place, Any], node: Node
) -> FrozenValueError:
    """Two more captures tell the cause: chance, the values, or else the sizes."""

    def changes_graph(changes_values: bool) -> bool:
        try:
            other = captured.on(_other_leaves(leaves, {}, changes_values))
            return first_difference(captured.graph, other.graph) is not None
        except ExportError:
            return False

    if changes_graph(False):
        cause = "something that changes from call to call, such as a random number from Python or NumPy"
    else:
        cause = "the values of an input" if not moved or changes_graph(True) else _describe(interface, moved)
    location = user_location(node.stack) or next(
        filter(None, (user_location(n.stack) for n in reversed(captured.graph.nodes))), None
    )
    return _error(f"On or before this line, Python code depends on {cause}.", location)


def _describe(interface: Interface, moved: Mapping[Place, Any]) -> str:
    return " or ".join(map(interface.describe, moved))


def _error(what: str, location: Any) -> FrozenValueError:
    error = FrozenValueError(
        "The model gives another graph for other inputs, so the file would be wrong for them.\n"
        f"  {location or '(no Python line is known)'}\n    {what}\n"
        "Compute it with tensors in the calling thread, or make that axis static. If that code does the same for all "
        "your inputs, pass allow_frozen_values=True."
    )
    error._findings = (Finding("frozen-value", "error", what, location),)
    return error
