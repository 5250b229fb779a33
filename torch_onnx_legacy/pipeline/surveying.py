"""Captures and lowers the uncut model as far as that goes, to learn what `outputs` may name.

Nothing is refused here: what is cut off need not be exportable.
"""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.fx.decomposition import decompose
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.isolation.threads import plain_torch
from torch_onnx_legacy.capture.models import program_of
from torch_onnx_legacy.capture.state.calls import Watched
from torch_onnx_legacy.capture.taps import Marked, Site, Tap
from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.lowering.compound import Compound, Quantized
from torch_onnx_legacy.lowering.edges import InputSpec
from torch_onnx_legacy.lowering.inner_values import Step, steps_from
from torch_onnx_legacy.lowering.walk import lower_past_refusals
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.passes.dead_nodes import live_nodes
from torch_onnx_legacy.passes.names import name_nodes, note_passed_over
from torch_onnx_legacy.pipeline.assembly import run_passes
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.signature.interface import Interface
from torch_onnx_legacy.signature.structure import Structure
from torch_onnx_legacy.source.concatenations import merge_concatenations
from torch_onnx_legacy.source.dead_code import needed_for, remove_dead_code
from torch_onnx_legacy.source.graph import FROZEN_KINDS, Scope, Var, reads, variables
from torch_onnx_legacy.support.naming import Namer

Capture = Callable[[Any, Arguments, Interface, Options], Captured]


class Place(NamedTuple):
    """A value of the file: a variable of the source graph, or what `steps` lead back to from one."""

    var: Var
    steps: tuple[Step, ...]
    shape: tuple[int, ...]


class Survey:
    def __init__(
        self, model: Any, example: Arguments, interface: Interface, options: Options, capture: Capture, has_lines: bool
    ) -> None:
        self.options = dataclasses.replace(options, is_probe=True, allow_frozen_values=True)
        self._lowering_options = options
        self.errors: list[Exception] = []
        """Why the capture that was asked for failed, or ended early."""
        self.structures: dict[tuple[Site, int], Structure] = {}
        self.changes_model = False
        self.taps: dict[Tap, Any] = {}
        """What each tap is in the source graph."""
        with warnings.catch_warnings(), unheard():
            warnings.simplefilter("ignore")  # The capture of the cut model gives those that matter.
            if program_of(model) is None:
                captured = self._capture_marked(model, example, interface, capture, has_lines)
            else:  # It has only results to tap.
                captured = capture(model, example, self._own(interface), self.options)
                self.taps = {Tap(None, 0, index): var for index, var in enumerate(captured.graph.outputs)}
        self.graph = graph = captured.graph
        self._positions = captured.positions
        self.results = [var for tap, var in self.taps.items() if tap.site is None]
        read = {var for node in graph.nodes for var in reads(node) if not _is_mark(node.outputs)}
        ends = [] if self.results else [var for var in variables(self.taps.values()) if var not in read]
        graph.outputs = [*self.results, *ends]
        remove_dead_code(graph)
        merge_concatenations(graph)

    def _own(self, interface: Interface) -> Interface:
        self._interface = copy.deepcopy(interface)
        return self._interface

    def _capture_marked(
        self, model: Any, example: Arguments, interface: Interface, capture: Capture, has_lines: bool
    ) -> Captured:
        """Where `torch.export` cannot get through the model, the tracer goes on. Taps mean the same to both."""
        marked = Marked(model, has_lines, is_forgiving=self.options.capture == "trace")
        try:
            captured = capture(watched := Watched(marked), example, self._own(interface), self.options)
        except CaptureError as error:
            if self.options.capture == "trace":
                raise
            self.errors.append(error)
            self.options = dataclasses.replace(self.options, capture="trace")
            return self._capture_marked(model, example, interface, capture, has_lines)
        self.errors += [marked.error] if marked.error else []
        self.structures, self.changes_model = marked.structures, watched.has_changed
        for (tap,), output in zip(captured.result_structure.paths(), captured.graph.outputs):
            self.taps[tap] = output.producer.args[0] if tap.site is not None and _is_mark([output]) else output
        return captured

    def place(self, name: str) -> Place | None:
        return self._in_the_file.get(name) or self._read_by_python.get(name)

    def value_names(self) -> list[str]:
        return list(self._in_the_file | self._read_by_python)

    @functools.cached_property
    def _in_the_file(self) -> dict[str, Place]:
        return self._named(self.graph.outputs)

    @functools.cached_property
    def _read_by_python(self) -> dict[str, Place]:
        """A file leaves out what only Python code needs. These are the names that it would give to that too."""
        read = [node.args[0] for node in self.graph.nodes if node.operator in FROZEN_KINDS]
        return self._named([*self.graph.outputs, *read]) if read else {}

    def _named(self, outputs: Sequence[Any]) -> dict[str, Place]:
        """The values of the file that has these outputs."""
        graph, interface = dataclasses.replace(self.graph, outputs=list(outputs)), self._interface
        specs = [InputSpec(interface.input_names[index], interface.input_axes[index]) for index in self._positions]
        options = self._lowering_options
        with plain_torch():
            g, values, refused = lower_past_refusals(graph, specs, options, decompose)
            places = _places(values, set(variables(self.taps.values())))
            # A refused operator would be a node in the file, and keep its arguments there.
            kept = [x for node in needed_for(graph, outputs) if node in refused for x in reads(node)]
            ends = [part.handle for var in (*variables(outputs), *kept) for part in _parts(values.get(var))]
            g.scope = Scope()
            g.append(end := ir.Node("", "Output", ends, []))
            file = ir.Graph([], end.outputs, live_nodes(g.nodes, [*end.outputs]), "", {"": options.opset})
            before = {use: value for node in file for value in node.outputs for use in value.uses}
            run_passes(file, options)
        note_passed_over(g.nodes)
        name_nodes(file, Namer(), g.taken_names)
        # A Conv into which a batch norm was folded gives the batch norm's result, so a value is what its readers had.
        meant = {x.name: next((before[use] for use in x.uses if use in before), x) for n in file for x in n.outputs}
        return {name: places[value] for name, value in meant.items() if name and value in places}


def _is_mark(outputs: Sequence[Any]) -> bool:
    return any(var.producer and var.producer.operator.name == "aten::new_empty" for var in variables(outputs))


def _parts(value: Any) -> Sequence[Value]:
    return value.parts if isinstance(value, Compound) else [value] if type(value) is Value else []


def _places(values: dict[Var, Any], tapped: set[Var]) -> dict[ir.Value, Place]:
    """Of several variables that have one value, a tapped one is taken, and else the first."""
    places: dict[ir.Value, Place] = {}

    def add(value: Any, var: Var, steps: tuple[Step, ...]) -> bool:
        if type(value) is not Value or not value.has_rank or value.handle is None or value.handle in places:
            return False
        places[value.handle] = Place(var, steps, tuple(dims.example(size) or 1 for size in value.shape))
        return True

    tensors = [var for var in values if var.number is None]
    for var in sorted(tensors, key=lambda var: var not in tapped):
        add(values[var].integers if isinstance(values[var], Quantized) else values[var], var, ())
    for var in tensors:
        pending: list[tuple[Any, tuple[Step, ...]]] = [(values[var], ())]
        for value, steps in pending:  # It grows.
            pending += [(x, (*steps, step)) for step, x in steps_from(value) if add(x, var, (*steps, step))]
    return places
