"""Which nodes of a pure source graph matter."""

from collections.abc import Iterable
from typing import Any

from torch_onnx_legacy.source.graph import FROZEN_KINDS, Graph, Node, variables


def needed_for(graph: Graph, results: Iterable[Any]) -> set[Node]:
    """The nodes that `results` are computed from."""
    live = {var.producer for var in variables(results)}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(var.producer for var in variables(node.args))
    return {node for node in live if node is not None}


def remove_dead_code(graph: Graph) -> None:
    """Keep what the outputs need, and what Python code read."""
    reads = [node for node in graph.nodes if node.operator in FROZEN_KINDS and not node.outputs]
    live = needed_for(graph, [graph.outputs, *(node.args for node in reads)]).union(reads)
    graph.nodes = [node for node in graph.nodes if node in live]
