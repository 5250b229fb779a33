"""Decides which of the slots that a call has changed are state: those on which a later call's results depend.

Graphs are asked first, since they hold for all values and need no weights. Eager calls then tell what graphs cannot:
that a cache holds what a first call would compute, or that zeros do what None does.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.state import forms, graphs, refusals
from torch_onnx_legacy.capture.state.attributes import Slot
from torch_onnx_legacy.capture.state.calls import Capture, Changes, Watched, flat_arguments, step, twice
from torch_onnx_legacy.capture.state.forms import State
from torch_onnx_legacy.capture.state.rehearsal import History, Leaves, Rehearsal, are_equal
from torch_onnx_legacy.errors import ExportError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Axes, Interface
from torch_onnx_legacy.source.graph import Graph, Node, Var, all_nodes, reads

_CALLS = 4
_CALLS_WHILE_GROWING = 18  # Python code may wait until a list is long enough, and no graph shows that.


@dataclasses.dataclass
class _Flow:
    """What the graph of one step shows."""

    live: list[Slot]
    """The slots that the results read, at once or through another slot in a later call."""
    readers: dict[Slot, Node] = dataclasses.field(default_factory=dict)
    steering: dict[Slot, Node | None] = dataclasses.field(default_factory=dict)
    """The slots that Python code reads, each with where."""
    closed: list[Slot] = dataclasses.field(default_factory=list)
    """The slots whose next value reads no argument and no other slot."""
    is_selected: bool = True
    """Whether an argument's values may choose which elements of the state are read."""


class Finder:
    def __init__(
        self, watched: Watched, example: Arguments, axes: Sequence[Axes], options: Options, capture: Capture
    ) -> None:
        self._watched, self._example, self._capture = watched, example, capture
        self._options = dataclasses.replace(options, allow_frozen_values=True, is_probe=True)
        self._rehearsal = Rehearsal(watched, example, axes, options.training)
        tensors, seen = [leaf for leaf in example.leaves if torch.is_tensor(leaf)], list[Changes]()
        self._second = self._probe(twice(watched, example, seen), tensors * 2, options.capture)
        self._changes = seen[0] if seen else Changes([], [], [])

    def require_none(self, first: Graph) -> None:
        """Raises if a later call would not compute what `first`, the graph of the first call, does."""
        changes, second = self._changes, self._second and self._second.graph
        if not changes.slots:
            return
        difference = graphs.difference(first, second) if second else None
        # A cache from a call at one size may be wrong for a call at another.
        is_sized = self._rehearsal.sizes and changes.slots != changes.moving and not self._rehearsal.absent
        is_same = second is not None and difference is None and not is_sized
        if is_same and second and not changes.doubtful and not graphs.reads_inputs(second):
            return
        if needed := self._needed():
            raise refusals.keeps_state(needed, self._flow.readers.get(needed[0]))
        if is_same and not self._growing:
            return
        if self._rehearsal.absent or self._is_latched() or not self._reproduces(self._state([])):
            raise refusals.keeps_state(self._culprits([]), difference)

    def state(self) -> State | None:
        """What a file must carry from call to call. Raises if that has no exact form."""
        if not self._changes.slots:
            return None
        needed, flow = self._needed(), self._flow
        if steering := [slot for slot in needed if slot in flow.steering]:
            raise refusals.steers(steering, flow.steering[steering[0]])
        moving, every = self._fixed(self._changes.moving), self._fixed(self._changes.slots)
        others = forms.resizings(self._rehearsal, every) if every else []
        if self._rehearsal.absent:
            state = self._state(needed, others)
            unsure = [slot for slot in self._changes.slots if slot not in moving]
            if unsure or state.is_made_up or not set(self._rehearsal.absent).isdisjoint(x.name for x in state.inputs):
                raise refusals.needs_values(unsure or needed)
            return state if needed else None
        for slots in dict.fromkeys(map(tuple, (needed, flow.live, moving, every))) if not self._is_latched() else ():
            for state in self._variants(slots, others):
                if self._reproduces(state):
                    if slots == tuple(every) != tuple(moving) and (steered := self._flow_of(every).steering):
                        raise refusals.steers([*steered], next(iter(steered.values())))
                    return state if slots else None
        culprits = self._culprits(needed)
        raise refusals.has_no_form(culprits, self._growing, self._state(self._fixed(culprits)).is_made_up)

    def require_same_start(self, state: State) -> None:
        """Raises if a branch goes another way on the first state, so that a guard would stop the very first call."""
        starts = [x.start for x in state.inputs]
        if all(getattr(a, "shape", ()) == getattr(b, "shape", ()) for a, b in zip(starts, state.examples)):
            return
        pure, leaves = step(self._watched, self._example, state.layout), self._example.leaves
        first, later = (self._probe(pure, [*leaves, *x], "trace", _axes(state)) for x in (starts, state.examples))
        taken = graphs.outcomes(first.graph) if first else {}
        lines = {line for line, *_ in taken}
        for key, node in graphs.outcomes(later.graph).items() if later else ():
            if key not in taken and key[0] in lines:
                raise refusals.starts_apart([slot for slot, x in zip(state.owners, state.inputs) if x.axes], node)

    def _probe(self, model: Any, leaves: Leaves, capture: str, axes: Sequence[Axes] = ()) -> Captured | None:
        flat = flat_arguments(leaves)
        interface = Interface(flat.names, flat.leaves, None, None, dict(zip(flat.names[::-1], axes[::-1])))
        try:
            return self._capture(model, flat, interface, dataclasses.replace(self._options, capture=capture))
        except ExportError:
            return None

    @functools.cached_property
    def _history(self) -> History:
        return self._rehearsal.history([self._example.leaves] * 3, self._changes.slots)

    def _fixed(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if forms.has_fixed_form(slot, self._history)]

    @functools.cached_property
    def _growing(self) -> list[Slot]:
        return [slot for slot in self._changes.moving if forms.is_growing(slot, self._history)]

    def _state(self, slots: Sequence[Slot], others: Sequence[forms.Resizing] = (), empty: int = -1) -> State:
        return forms.state_of(slots, self._history, others, empty)

    def _variants(self, slots: Sequence[Slot], others: Sequence[forms.Resizing]) -> Iterator[State]:
        """None may stand for zeros, or for a cache that has no entries yet."""
        yield (state := self._state(slots, others))
        rank = max((x.dim() for x in state.examples if torch.is_tensor(x) and state.is_made_up), default=0)
        yield from (self._state(slots, others, axis) for axis in range(rank))

    @functools.cached_property
    def _flow(self) -> _Flow:
        return self._flow_of(self._fixed(self._changes.moving))

    def _flow_of(self, slots: list[Slot]) -> _Flow:
        if not slots:
            return _Flow([])
        state, leaves = self._state(slots), self._example.leaves
        pure = step(self._watched, self._example, state.layout)
        count, axes = len(leaves), _axes(state)
        echoing = self._watched.echoing(pure, count)
        # The tracer tells which Python branches matter, where torch.export only fixes the number.
        for capture in dict.fromkeys(("trace", self._options.capture)):
            if captured := self._probe(echoing, [*leaves, *state.examples], capture, axes):
                return _read_flow(captured, state, count)
        return _Flow(slots)

    def _needed(self) -> list[Slot]:
        """The live slots, without those that only look so."""
        flow, values = self._flow, self._history.values[1:]
        if self._rehearsal.absent or len(values) < 3:
            return flow.live
        still = [x for x in flow.live if all(are_equal(now[x].leaves, values[0][x].leaves, 4) for now in values)]
        # Such as a weight that each call multiplies by the same mask.
        needed = [slot for slot in flow.live if slot not in still or slot not in flow.closed]
        is_scratch = needed and set(needed) <= set(still) - flow.steering.keys() and not flow.is_selected
        return [] if is_scratch and self._is_overwritten(needed) else needed

    def _is_overwritten(self, slots: list[Slot]) -> bool:
        """Whether the results are the same whatever the slots held, as for a buffer that is filled piece by piece."""
        state, rehearsal = self._state(slots), self._rehearsal
        if not all(torch.is_tensor(x) and x.is_floating_point() for x in state.examples):
            return False
        for leaves in (self._example.leaves, *rehearsal.with_sizes(rehearsal.sizes)):
            expected = rehearsal.step(state.layout, leaves, state.examples)
            for poison in (math.nan, math.inf, -math.inf) if expected else ():
                found = rehearsal.step(state.layout, leaves, [torch.full_like(x, poison) for x in state.examples])
                if not (expected and found and are_equal(found[0], expected[0])):
                    return False
        return True

    def _is_latched(self) -> bool:
        """Whether the second call reads the first one's values, although no slot that moves on carries them."""
        graph = self._second and self._second.graph
        earlier = graph.inputs[len(graph.inputs) // 2 :] if graph else ()
        return bool(graph and not self._changes.moving and not graphs.sources(graph.outputs).isdisjoint(earlier))

    @functools.cached_property
    def _streams(self) -> list[tuple[list[Leaves], History]]:
        return list(self._rehearsal.streams(_CALLS_WHILE_GROWING if self._growing else _CALLS))

    def _reproduces(self, state: State) -> bool:
        """Whether steps that carry `state` and nothing else give what the model gives."""
        if len(self._history.results) == 1 and not state.inputs:
            return False  # Its second call raises.
        known: dict[int, Any] = {}
        for calls, history in self._streams:
            carried = [x.start_for(dict(zip(self._example.names, calls[0]))) for x in state.inputs]
            for leaves, expected in zip(calls, history.results):
                if state.inputs or id(leaves) not in known:
                    known[id(leaves)] = self._rehearsal.step(state.layout, leaves, carried)
                if (found := known[id(leaves)]) is None or not are_equal(found[0], expected):
                    return False
                carried = found[1]
        return True

    def _culprits(self, carried: Sequence[Slot]) -> list[Slot]:
        """For an error: the slots without which the results change, and best those that are not `carried`."""

        def matters(slot: Slot) -> bool:
            for calls, history in self._streams:
                results = self._rehearsal.history(calls, forget=slot).results
                if len(results) != len(history.results) or not all(map(are_equal, results, history.results)):
                    return True
            return False

        rest = [slot for slot in self._changes.slots if slot not in carried]
        found = [] if self._rehearsal.absent else [slot for slot in rest[: refusals.MOST_TRIED] if matters(slot)]
        return found or list(carried) or rest


def _axes(state: State) -> list[Axes]:
    return [{axis: f"{x.name}_{axis}" for axis in x.axes} for x in state.inputs]


def _read_flow(captured: Captured, state: State, count: int) -> _Flow:
    """`captured` takes `count` arguments and the state, and gives the results, the next state and the state again."""
    graph, size = captured.graph, len(state.inputs)
    inputs = dict(zip(captured.positions, graph.inputs))
    arguments = {var for position, var in inputs.items() if position < count}
    owners = {var: state.owners[position - count] for position, var in inputs.items() if position >= count}
    resizing = [inputs[count + index] for index, x in enumerate(state.inputs) if x.axes]

    def slots_behind(results: Any) -> set[Slot]:
        return {owners[var] for var in graphs.sources(results, resizing) if var in owners}

    # A number that could not become an input decides what the graph looks like.
    flow = _Flow([], steering={slot: None for index, slot in enumerate(state.owners) if count + index not in inputs})
    live = slots_behind(graph.outputs[: -2 * size]) | flow.steering.keys()
    for node in graphs.python_reads(graph):
        live |= slots_behind(node.args[:1])
        flow.steering.update({owners[var]: node for var in graphs.sources(node.args[:1]) if var in owners})
    nexts: dict[Slot, list[Var]] = {}
    for slot, output in zip(state.owners, graph.outputs[-2 * size : -size]):
        nexts.setdefault(slot, []).append(output)
    while not (behind := slots_behind([nexts.get(slot, []) for slot in live])) <= live:
        live |= behind
    flow.live = [slot for slot in state.layout.slots if slot in live or slot not in nexts]
    for slot in live:
        if all(owners.get(var, slot) == slot and var not in arguments for var in graphs.sources(nexts[slot])):
            flow.closed.append(slot)
    for node in reversed(list(all_nodes(graph.nodes))):
        flow.readers.update({owners[var]: node for var in reads(node) if var in owners})
    flow.is_selected = graphs.is_selected(graph, [var for var in owners if owners[var] in live], arguments)
    return flow
