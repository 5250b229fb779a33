"""The source graph and the options, which a program keeps so that it can build its file again in another form."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch_onnx_legacy import ir
from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.isolation.threads import plain_torch
from torch_onnx_legacy.encoding import weight_inputs
from torch_onnx_legacy.errors import Guard
from torch_onnx_legacy.lowering.edges import Edge, InputSpec
from torch_onnx_legacy.lowering.walk import Lowered, lower
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.assembly import assemble
from torch_onnx_legacy.pipeline.fingerprints import Fingerprints
from torch_onnx_legacy.signature.interface import Axes, Interface
from torch_onnx_legacy.source.graph import Var
from torch_onnx_legacy.support.naming import Namer
from torch_onnx_legacy.tensors.weights import ModelWeight, Weight

if TYPE_CHECKING:
    from torch_onnx_legacy.pipeline.cutting import Cut


class File(NamedTuple):
    model: ir.Model
    weights: Mapping[str, Weight]
    built_in: Collection[str]
    """The names of the model's weights whose values have become constants."""
    guards: Sequence[Guard]


class Blueprint:
    def __init__(
        self, captured: Captured, interface: Interface, options: Options, caller: str, cut: "Cut | None"
    ) -> None:
        self.captured = dataclasses.replace(captured, as_fx=None)  # That would keep the model alive.
        self.interface, self.options, self.cut = interface, options, cut
        self.caller = caller
        """The stack of the call to `export`, for errors in a model that has no code of the user's."""
        self.fingerprints = Fingerprints(captured.graph)
        self._when_dropped(self.captured.graph.stored.clear)

    def _when_dropped(self, action: Callable[[], None]) -> None:
        """Graphs are full of cycles, which would hold the model's memory until Python's next full collection."""
        weakref.finalize(self, action).atexit = False

    def lower(self, options: Options, probes: Sequence[Var] = ()) -> Lowered:
        inputs = [self._spec(position) for position in self.captured.positions]
        with plain_torch():
            lowered = lower(self.captured.graph, inputs, options, _decompose, self.caller, probes)
        self._when_dropped(functools.partial(_let_go, lowered.g.store.model_weights))
        return lowered

    def _spec(self, position: int) -> InputSpec:
        axes, image = self.interface.input_axes[position], self.interface.images.get(position)
        axes = {image.inverse[axis]: label for axis, label in axes.items()} if image else axes
        return InputSpec(self.interface.input_names[position], axes, image, position in self.interface.masks)

    def assemble(self, lowered: Lowered, outputs: Mapping[str, Axes] | None = None) -> File:
        """`outputs` has each output's name and dynamic axes, if they are not the interface's."""
        with plain_torch():
            model, weights = assemble(
                lowered, outputs or dict(zip(self.interface.output_names, self.interface.output_axes))
            )
        for value in () if lowered.g.options.export_params else model.graph.inputs:
            if isinstance(weight := weights.get(value.name or ""), ModelWeight):
                value.doc_string = weight_inputs.describe(self.names_of(weight.state_name))
        return File(model, weights, lowered.g.store.built_in, lowered.guards)

    def probed(self, variables: Sequence[Var]) -> tuple[File, dict[Var, Edge]]:
        """A file whose outputs are those of `variables` that can be one, and which those are."""
        lowered, namer = self.lower(self.options, variables), Namer(self.interface.input_names)
        outputs: dict[str, Axes] = {namer.unique("probe"): {} for _ in lowered.probes}
        exposed = lowered._replace(outputs=list(lowered.probes.values()))
        return self.assemble(exposed, outputs), lowered.probes

    def names_of(self, name: str) -> Sequence[str]:
        return self.captured.state_names.get(name) or [name]


def _decompose(*args: Any) -> Any:
    from torch_onnx_legacy.capture.fx.decomposition import decompose  # Most models have a symbolic for every operator.

    return decompose(*args)


def _let_go(weights: Sequence[ModelWeight]) -> None:
    for weight in weights:
        weight.let_go()
