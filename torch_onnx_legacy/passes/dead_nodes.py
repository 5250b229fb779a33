"""Removes the nodes that no output needs."""

from torch_onnx_legacy import ir


def live_nodes(nodes: list[ir.Node], outputs: list[ir.Value]) -> list[ir.Node]:
    """Those of `nodes` that `outputs` are computed from. The others let go of their inputs."""
    live = {value.producer for value in outputs}
    for node in reversed(nodes):
        if node in live:
            for value in node.inputs:
                live.add(None if value is None else value.producer)
            for graph in node.subgraphs():
                remove_dead_nodes(graph)
                live.update(value.producer for inner in ir.walk(graph) for value in inner.inputs if value is not None)
        else:
            for dead in ir.walk([node]):
                dead.drop_inputs()
    return [node for node in nodes if node in live]


def remove_dead_nodes(graph: ir.Graph) -> None:
    graph.set_nodes(live_nodes(list(graph), graph.outputs))
