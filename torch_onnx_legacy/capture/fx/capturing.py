"""Captures a model with `torch.export`, and checks that the axes which the user declared dynamic have stayed so."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture import number_inputs
from torch_onnx_legacy.capture.builtin_numbers import Callers
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.fx.conditions import add_conditions
from torch_onnx_legacy.capture.fx.exporting import run_export
from torch_onnx_legacy.capture.fx.guards import Guards
from torch_onnx_legacy.errors import CaptureError, Finding, FrozenValueError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface, Place
from torch_onnx_legacy.source.dead_code import remove_dead_code
from torch_onnx_legacy.source.location import user_location
from torch_onnx_legacy.source.mutation import resolve_mutation


def capture_model(model: Any, example: Arguments, interface: Interface, options: Options) -> Captured:
    """The model's source graph, without writes. A `Dim.AUTO` axis that cannot vary becomes static in `interface`."""

    wanted = interface.numbers
    if wanted is None:
        wanted = {position: False for position, leaf in enumerate(example.leaves) if not torch.is_tensor(leaf)}
    required = frozenset(position for position, is_required in wanted.items() if is_required)

    def run(further: frozenset[int]) -> Captured:
        while True:
            result, guards, callers = _with_builtins(model, example, interface, required | further, options)
            stuck = set(guards.fixed)
            for branch in guards.branches:
                stuck.update(place for place in branch.places if branch.narrows or place[0] in further)
            optional = {place for place, axis in guards.declared.items() if axis.is_optional}
            optional &= stuck | (confined := guards.confined() if optional else set())
            if further and (optional or any(position in further for position, _ in stuck)):
                raise CaptureError("The model needs one of these numbers to be fixed.")
            interface.make_static(optional)
            if optional <= guards.fixed.keys() | confined:
                break
        _require_dynamic(guards, interface)
        result.again = functools.partial(again, required | further, guards.examples, callers)
        return _finished(result, guards)

    def again(inputs: frozenset[int], seen: dict[Place, int], callers: Callers, leaves: Sequence[Any]) -> Captured:
        """An axis of size 1 that the first run enlarged is enlarged again."""
        guards = Guards(interface.declared())
        larger: dict[Place, int] = {
            (i, axis): size for (i, axis), size in seen.items() if axis is not None and leaves[i].shape[axis] < size
        }
        with callers.in_use():
            return _finished(run_export(model, leaves, example.structure, inputs, options, guards, larger), guards)

    return number_inputs.choose(run, sorted(wanted.keys() - required), _agree)


def _with_builtins(*args: Any) -> tuple[Captured, Guards, Callers]:
    """`_run_at_a_fit_size`, and again for as long as `int(n)` and its like have fixed something."""
    callers: Callers | None = Callers()
    outcome: Any = None
    while callers is not None:
        try:
            with callers.in_use():
                outcome = *_run_at_a_fit_size(*args), callers
        except CaptureError as error:
            outcome = outcome if isinstance(outcome, tuple) else error
        callers = callers.more()
    if isinstance(outcome, CaptureError):
        raise outcome
    return outcome


def _run_at_a_fit_size(
    model: Any, example: Arguments, interface: Interface, inputs: frozenset[int], options: Options
) -> tuple[Captured, Guards]:
    """Export, and try again with a size of 2 where an example's size of 0 or 1 has made a dynamic axis static."""

    def run(other_sizes: dict[Place, int]) -> tuple[Captured, Guards]:
        guards = Guards(interface.declared())
        return run_export(model, example.leaves, example.structure, inputs, options, guards, other_sizes), guards

    sizes = {place: example.leaves[place[0]].shape[place[1]] for place in interface.declared()}
    small = {place for place, size in sizes.items() if size < 2}
    first: tuple[Captured, Guards] | CaptureError
    try:
        result, guards = run({})
    except CaptureError as error:
        first, stuck = error, small
    else:
        first, small = (result, guards), small - guards.pinned
        stuck = small.intersection([*guards.fixed, *(x for b in guards.branches if b.narrows for x in b.places)])
    for other_sizes in _enlargements(sizes, stuck, small, interface) if stuck else ():
        with contextlib.suppress(CaptureError):
            result, guards = run(other_sizes)
            if other_sizes.keys().isdisjoint(guards.fixed) and all(
                branch.holds({**guards.examples, **sizes}) for branch in guards.branches
            ):
                return result, guards
    if isinstance(first, CaptureError):
        raise first
    return first


def _enlargements(
    sizes: dict[Place, int], stuck: set[Place], small: set[Place], interface: Interface
) -> list[dict[Place, int]]:
    """Sizes to try: 2 on the `stuck` axes and those with their labels, or on all `small` ones; then their sums too."""
    labels = {place: axis.label for place, axis in interface.declared().items()}
    tied = {place for place in small if any(labels[place] == labels[other] is not None for other in stuck)} | stuck
    # As a decoder's mask spans its cache and its one new token.
    sums = {place: size + 1 for place, size in sizes.items() if size > 1 and size - 1 in sizes.values()}
    options = [{**dict.fromkeys(sorted(group), 2), **more} for more in ({}, sums) for group in (tied, small)]
    return [option for index, option in enumerate(options) if option not in options[:index]]


def _agree(with_inputs: Captured, plain: Captured) -> bool:
    """No values are at hand, so the two must call the same operators for results of the same shapes."""

    def summary(trace: Captured) -> tuple[Any, ...]:
        names = Counter(node.operator.name for node in trace.graph.nodes)
        calls = {name: count for name, count in names.items() if not name.startswith("number::")}
        results = [(x.dtype, x.shape) if hasattr(x, "shape") else None for x in trace.results]
        return calls, results, trace.result_structure.paths()

    return summary(with_inputs) == summary(plain)


def _require_dynamic(guards: Guards, interface: Interface) -> None:
    declared = interface.declared()
    findings = [
        Finding("frozen-size", "error", f"{interface.describe(place)} is fixed at {guards.examples[place]}", location)
        for place, stack in guards.fixed.items()
        if place in declared or place[1] is None
        for location in [user_location(stack)]
    ]
    if findings:
        lines = [f"  {f.message}" + (f", by\n    {f.location}" if f.location else "") for f in findings]
        error = FrozenValueError(
            "\n".join(["torch.export has specialized what should be dynamic.", *lines, ""])
            + "Keep sizes as `x.shape[i]`, without int(), len(), range() or a branch, or make that axis static."
        )
        error._findings = tuple(findings)
        raise error


def _finished(result: Captured, guards: Guards) -> Captured:
    add_conditions(result, guards.conditions)
    resolve_mutation(result.graph)
    remove_dead_code(result.graph)
    return result
