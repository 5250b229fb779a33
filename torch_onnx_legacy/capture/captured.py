"""What every front end returns: the source graph, and how it relates to the model's arguments and results."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.isolation.layouts import Layouts
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.recording.seeded_draws import SeededDraw
from torch_onnx_legacy.errors import FrozenValueError
from torch_onnx_legacy.signature.structure import Structure
from torch_onnx_legacy.source.foresight import Foresight
from torch_onnx_legacy.source.graph import Graph
from torch_onnx_legacy.tensors.origins import Origin


@dataclasses.dataclass(eq=False, repr=False)
class Captured:
    """One call of a model as a graph, with what later stages need to know of that call."""

    graph: Graph
    positions: list[int]
    """For each of the graph's inputs, its position among the arguments' leaves."""
    results: list[Any]
    result_structure: Structure
    as_fx: Callable[[Sequence[str]], torch.fx.GraphModule] | None = None
    """After `torch.export`, makes a module that takes the inputs and then the weights of these names."""
    fixed_numbers: dict[int, str] = dataclasses.field(default_factory=dict)
    """By position, the numbers that would be inputs if a script could then be exported, each with its error."""
    again: "Callable[[Sequence[Any]], Captured] | None" = None
    """Captures the model in the same way on other leaves. It is gone once capture is over."""
    foresight: Foresight | None = None
    objection: FrozenValueError | None = None
    """Why the graph holds for the example alone. It is raised after lowering, whose own errors say more."""
    state_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """By any name of a tensor, all that it has in the `state_dict`: none, if it is no part of that."""
    origins: Mapping[str, Origin] = dataclasses.field(default_factory=dict)
    """By name, how a loader made the absent tensors from checkpoints."""
    may_write: bool = True
    """False if the call was seen to leave alone every tensor and generator that it did not make."""
    layouts: Layouts = dataclasses.field(default_factory=dict)
    """What the trace has learned of the arithmetic that it skipped."""
    seeded: Sequence[SeededDraw] = ()
    """The random draws that have become constants."""

    def on(self, leaves: Sequence[Any]) -> "Captured":
        """`again`, without the model's output. Graphs have cycles, so the new one lets go of the weights by itself."""
        assert self.again is not None
        with unheard():
            other = self.again(leaves)
        weakref.finalize(other, other.graph.stored.clear).atexit = False
        return other
