"""What an export keeps, so that its file can be built again in another form, or with other weights."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence

from torch_onnx_legacy import ir
from torch_onnx_legacy.capture.fx.decomposition import decompose
from torch_onnx_legacy.capture.isolation.threads import plain_torch
from torch_onnx_legacy.encoding import weight_inputs
from torch_onnx_legacy.lowering.edges import InputSpec
from torch_onnx_legacy.lowering.walk import Lowered, lower
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.assembly import assemble
from torch_onnx_legacy.signature.interface import Axes
from torch_onnx_legacy.source.graph import Graph
from torch_onnx_legacy.support.garbage_collection import without_full_collections
from torch_onnx_legacy.tensors.weights import ModelWeight, Weight


@dataclasses.dataclass(frozen=True)
class File:
    model: ir.Model
    weights: Mapping[str, Weight]
    built_in: Collection[str]
    """The names of the model's weights whose values have become constants."""


@dataclasses.dataclass(frozen=True)
class Blueprint:
    graph: Graph
    inputs: Sequence[InputSpec]
    output_names: Sequence[str]
    output_axes: Sequence[Axes]
    options: Options
    caller: str
    state_names: Mapping[str, Sequence[str]]
    """By any name of a tensor, all that it has in the `state_dict`: none, if it is no part of that."""

    def __post_init__(self) -> None:
        self._when_dropped(self.graph.stored.clear)

    def _when_dropped(self, action: Callable[[], None]) -> None:
        """Graphs are full of cycles, which would hold the model's memory until Python's next full collection."""
        weakref.finalize(self, action).atexit = False

    @without_full_collections()
    def build(self, options: Options) -> tuple[Lowered, File]:
        with plain_torch():
            lowered = lower(self.graph, self.inputs, options, decompose, self.caller)
            model, weights = assemble(lowered, self.inputs, self.output_names, self.output_axes, options)
        self._when_dropped(functools.partial(_let_go, lowered.g.model_weights))
        for value in () if options.export_params else model.graph.inputs:
            if isinstance(weight := weights.get(value.name or ""), ModelWeight):
                value.doc_string = weight_inputs.describe(self.names_of(weight.state_name))
        return lowered, File(model, weights, lowered.g.built_in)

    def names_of(self, name: str) -> Sequence[str]:
        return self.state_names.get(name) or [name]


def _let_go(weights: Sequence[ModelWeight]) -> None:
    for weight in weights:
        weight.let_go()
