"""Removes the nodes that no output needs."""

import onnx_ir as ir


def live_nodes(nodes: list[ir.Node], outputs: list[ir.Value]) -> list[ir.Node]:
    """Those of `nodes` that `outputs` are computed from. The others let go of their inputs."""
    live = {value.producer() for value in outputs}
    for node in reversed(nodes):
        if node in live:
            live.update(value.producer() for value in node.inputs if value is not None)
        else:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
    return [node for node in nodes if node in live]


def remove_dead_nodes(graph: ir.Graph) -> None:
    nodes = list(graph)
    graph.remove(set(nodes).difference(live_nodes(nodes, list(graph.outputs))))
