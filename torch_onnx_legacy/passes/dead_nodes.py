"""Removes the nodes that no output needs."""

import onnx_ir as ir

from torch_onnx_legacy.passes.nesting import subgraphs, walk


def live_nodes(nodes: list[ir.Node], outputs: list[ir.Value]) -> list[ir.Node]:
    """Those of `nodes` that `outputs` are computed from. The others let go of their inputs."""
    live = {value.producer() for value in outputs}
    for node in reversed(nodes):
        if node in live:
            live.update(value.producer() for value in node.inputs if value is not None)
            for graph in subgraphs(node):
                remove_dead_nodes(graph)
                live.update(value.producer() for inner in walk(graph) for value in inner.inputs if value is not None)
        else:
            for dead in walk([node]):
                for index in range(len(dead.inputs)):
                    dead.replace_input_with(index, None)
    return [node for node in nodes if node in live]


def remove_dead_nodes(graph: ir.Graph) -> None:
    nodes = list(graph)
    graph.remove(set(nodes).difference(live_nodes(nodes, list(graph.outputs))))
