"""How capture asks lowering what it will know about a graph that is still being recorded."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch_onnx_legacy.source.graph import Graph, Node, TensorHint, Var


class Foresight(Protocol):
    has_dynamic_inputs: bool

    def fixed(self, number: Var) -> bool | int | float | None:
        """The number's value, if it is certain to be the same for all inputs."""

    def is_natural(self, number: Var) -> bool:
        """Whether an int is certain not to be negative."""

    def guess(self, node: Node) -> list[TensorHint] | None:
        """What the results could be of a node that fails on the example. None if inference cannot tell."""


Foresee = Callable[[Graph, Sequence[int]], Foresight]
"""Takes the graph, and the position of each of its inputs among the arguments' leaves."""
