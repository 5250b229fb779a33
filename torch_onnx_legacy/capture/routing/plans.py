"""What every trace needs to know of routing: whether a model may have any, and the plan that a trace is to follow."""

import collections
import dataclasses
from collections.abc import Callable
from contextvars import ContextVar

import torch

from torch_onnx_legacy.capture.turning import Site
from torch_onnx_legacy.source.graph import FROZEN_KINDS, Graph, Node, Var, reads, variables
from torch_onnx_legacy.source.numbers import SIZE_READS

_SIZED_BY_VALUES = ("nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique", "_unique2", "bincount")


@dataclasses.dataclass(eq=False, repr=False)
class Routes:
    """The plan for one trace."""

    general: dict[Site, bool]
    """For each branch that may skip an expert, the outcome that does not. A loop over experts adds its own."""
    finish: Callable[[Graph], Graph] = lambda graph: graph
    """Gets the graph before its writes are resolved."""
    skips: Callable[[Site, int], bool] = lambda site, visit: False
    joined: dict[Site, list[tuple[int, torch.Size]]] = dataclasses.field(default_factory=dict)
    """For each call of `torch.cat` when nothing is skipped, the number of pieces and the result's shape."""
    visits: collections.Counter[Site] = dataclasses.field(default_factory=collections.Counter)

    def decide(self, site: Site, outcome: bool) -> bool:
        if site not in self.general:
            return outcome
        self.visits[site] += 1
        return self.general[site] != self.skips(site, self.visits[site] - 1)


ROUTES: ContextVar[Routes | None] = ContextVar("routes", default=None)


def name_of(node: Node | None) -> str:
    namespace, _, name = node.operator.name.partition("::") if node else ("", "", "")
    return name if namespace in ("aten", "number") else ""


def reads_of_values(graph: Graph) -> list[Node]:
    """The nodes at which Python reads an input's elements, or a size that follows them."""
    values, sized, found = {var for var in graph.inputs if var.number is None}, set[Var](), []
    for node in graph.nodes:
        if values.isdisjoint(read := list(reads(node))):
            continue
        is_sized, name = not sized.isdisjoint(read), name_of(node)
        is_walked = name == "unbind" and is_sized and node.args[1] == 0
        if (node.operator in FROZEN_KINDS and not node.outputs) or is_walked:
            found.append(node)
        if node.operator.name not in SIZE_READS or is_sized:
            values.update(node.outputs)
        has_mask = name == "index" and any(x.hint and x.hint.dtype == torch.bool for x in variables(node.args[1]))
        if is_sized or has_mask or name in (*_SIZED_BY_VALUES, "item") or (name == "where" and len(node.args) == 1):
            sized.update(node.outputs)
    return found
