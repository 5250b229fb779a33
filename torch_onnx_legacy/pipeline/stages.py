"""Takes a model through every stage: capture, lowering and assembly."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch_onnx_legacy import ir
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.fx.decomposition import decompose
from torch_onnx_legacy.capture.isolation.stand_ins import StandIns
from torch_onnx_legacy.capture.isolation.threads import plain_torch
from torch_onnx_legacy.capture.models import program_of
from torch_onnx_legacy.capture.trace.capturing import capture
from torch_onnx_legacy.errors import (
    CaptureError,
    ExportWarning,
    FrozenValueWarning,
    InvalidArgumentError,
    UnsupportedOperatorError,
)
from torch_onnx_legacy.lowering.edges import Edge, InputSpec
from torch_onnx_legacy.lowering.walk import Lowered, lower
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.assembly import assemble
from torch_onnx_legacy.pipeline.blueprint import Blueprint, File
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pipeline.running import Calling
from torch_onnx_legacy.signature.arguments import Arguments, Signature
from torch_onnx_legacy.signature.interface import Interface
from torch_onnx_legacy.source.concatenations import merge_concatenations
from torch_onnx_legacy.source.foresight import Foresight
from torch_onnx_legacy.source.graph import Var
from torch_onnx_legacy.source.location import format_stack
from torch_onnx_legacy.support.garbage_collection import release_freed_memory
from torch_onnx_legacy.support.naming import Namer
from torch_onnx_legacy.tensors.weights import Weight

_LARGE_GRAPH = 2000  # Nodes.


def require_model(model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InvalidArgumentError(f"model must be a module or a function, not {what}.")


def _inference(*args: Any) -> Foresight:
    from torch_onnx_legacy.lowering.early_inference import Inference

    return Inference(*args)


def _captured(model: Any, example: Arguments, interface: Interface, options: Options, stand_ins: StandIns) -> Captured:
    example = dataclasses.replace(example, leaves=stand_ins.leaves)
    if options.capture == "trace":
        foresee = functools.partial(_inference, options, interface.input_axes)
        return capture(model, example.leaves, example.structure, options, foresee, stand_ins.tensors)
    if (program := program_of(model)) is not None:
        from torch_onnx_legacy.capture.fx.given_programs import capture_program

        return capture_program(program, example, interface)
    from torch_onnx_legacy.capture.fx.capturing import capture_model

    return capture_model(model, example, interface, options)


class Conversion:
    """One model's export. Making it does the work, or raises."""

    def __init__(
        self, model: Any, signature: Signature, example: Arguments, interface: Interface, options: Options
    ) -> None:
        self.model, self.example = model, example
        self._signature, self._interface, self._options = signature, interface, options
        stand_ins = StandIns(model, example.leaves)
        with stand_ins.in_place():
            self.trace = traced = _captured(model, example, interface, options, stand_ins)
            stand_ins.withdraw_from(traced.graph)
        if not traced.results:
            raise CaptureError("The model returned no tensor and no number, so there is nothing to export.")
        interface.add_outputs([tuple(getattr(result, "shape", ())) for result in traced.results])
        traced.results.clear()
        merge_concatenations(traced.graph)
        if len(traced.graph.nodes) > _LARGE_GRAPH:
            release_freed_memory()
        self._inputs = [InputSpec(interface.input_names[i], interface.input_axes[i]) for i in traced.positions]
        self.caller = format_stack(sys._getframe(1))
        outputs = interface.output_names, interface.output_axes
        self._blueprint = Blueprint(traced.graph, self._inputs, *outputs, options, self.caller, stand_ins.state_names)
        self.lowered, self._file = self._build()

    def _build(self) -> tuple[Lowered, File]:
        """An axis that is dynamic only if it can be, and that lowering objects to, becomes static."""
        while True:
            try:
                lowered, file = self._blueprint.build(self._options)
            except UnsupportedOperatorError as error:
                if not self._interface.give_up_axes(error._findings):
                    raise
            else:
                if not self._interface.give_up_axes(lowered.findings):
                    return lowered, file

    def warnings(self) -> Iterator[ExportWarning]:
        yield from map(ExportWarning, self._interface.complaints)
        if message := self._interface.label_warning():
            yield ExportWarning(message)
        for position, error in self.trace.fixed_numbers.items():
            name = self._interface.input_names[position]
            yield FrozenValueWarning(f"The argument {name!r} is fixed at the example's value. As an input: {error}")
        if self.lowered.warning:
            yield FrozenValueWarning(self.lowered.warning, findings=self.lowered.findings)

    def program(self, defers_weights: bool) -> ONNXProgram:
        example, lowered = self.example, self.lowered
        input_of = {example.names[position]: spec.name for position, spec in zip(self.trace.positions, self._inputs)}
        steering = {name: leaf for name, leaf in zip(example.names, example.leaves) if name not in input_of}
        edges = dict(zip([*input_of.values(), *self._interface.output_names], [*lowered.inputs, *lowered.outputs]))
        kept = {value.name for value in self._file.model.graph.inputs}
        calling = Calling(
            self._signature,
            {argument: name for argument, name in input_of.items() if name in kept},
            {**example.constants, **steering},
            self.trace.result_structure,
            {name: edge.grid for name, edge in edges.items() if edge.grid is not None},
            {name for name, edge in edges.items() if edge.is_complex},
            self._options.training,
            [argument for argument, name in input_of.items() if name not in kept],
        )
        return ONNXProgram(self._file, self._blueprint, calling, defers_weights)

    def probed(self, variables: Sequence[Var]) -> tuple[ir.Model, dict[str, Weight], dict[Var, Edge]]:
        """The same model with other outputs: those of `variables` that can be one, in the order of the last result."""
        with plain_torch():
            lowered = lower(self.trace.graph, self._inputs, self._options, decompose, self.caller, variables)
            namer = Namer(spec.name for spec in self._inputs)
            names = [namer.unique("probe") for _ in lowered.probes]
            exposed = dataclasses.replace(lowered, outputs=list(lowered.probes.values()))
            return *assemble(exposed, self._inputs, names, [{}] * len(names), self._options), lowered.probes
