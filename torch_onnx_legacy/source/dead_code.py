"""Which nodes of a pure source graph matter."""

from collections.abc import Iterable
from typing import Any

from torch_onnx_legacy.source.graph import FROZEN_KINDS, IF, Graph, Node, Var, all_nodes, reads, variables
from torch_onnx_legacy.source.numbers import SIZE_READS

_COUNTING = frozenset(f"aten::{name}" for name in "split unsafe_split chunk unsafe_chunk unbind squeeze".split())


def needed_for(graph: Graph, results: Iterable[Any]) -> set[Node]:
    """The nodes that `results` are computed from, those in blocks included."""
    needed: set[Node] = set()
    _mark(graph.nodes, set(variables(results)), needed)
    return needed


def is_counting(node: Node) -> bool:
    """Whether a size decides how many results it has, or how many axes. Python may use that and nothing else."""
    return node.operator.name in _COUNTING


def remove_dead_code(graph: Graph) -> None:
    """Keep what the outputs need, and what Python code read."""
    needed = {
        node
        for node in all_nodes(graph.nodes)
        if (node.operator in FROZEN_KINDS and not node.outputs) or is_counting(node)
    }
    live = set(variables(graph.outputs))
    _mark(graph.nodes, live, needed)
    graph.nodes = _pruned(graph.nodes, live, needed)


def _mark(nodes: list[Node], live: set[Var], needed: set[Node]) -> None:
    for node in reversed(nodes):
        if node.blocks:
            if not live.isdisjoint(node.outputs) or not needed.isdisjoint(all_nodes([node])):
                needed.add(node)
                _mark_blocks(node, live, needed)
        elif node in needed or not live.isdisjoint(node.outputs):
            needed.add(node)
            live.update(variables(node.args))


def _mark_blocks(node: Node, live: set[Var], needed: set[Node]) -> None:
    if node.operator is IF:
        live.update(variables(node.args))
        for block in node.blocks:
            live.update(variables(result for result, output in zip(block.outputs, node.outputs) if output in live))
            _mark(block.nodes, live, needed)
        return
    [body], count = node.blocks, -1
    live.update(variables([node.args[:2], body.outputs[0]]))
    while count != len(live):  # What one trip reads, the trip before it must give.
        count = len(live)
        live.update(output for output, carried in zip(node.outputs, body.inputs[1:]) if carried in live)
        live.update(variables(result for result, output in zip(body.outputs[1:], node.outputs) if output in live))
        _mark(body.nodes, live, needed)
    live.update(variables(first for first, output in zip(node.args[2:], node.outputs) if output in live))


def _pruned(nodes: list[Node], live: set[Var], needed: set[Node]) -> list[Node]:
    nodes = [node for node in nodes if node in needed]
    for node in (node for node in nodes if node.blocks):
        for block in node.blocks:
            block.nodes = _pruned(block.nodes, live, needed)
            block.inputs = _live_part(block.inputs, 1, node, live)
            block.outputs = _live_part(block.outputs, 0 if node.operator is IF else 1, node, live)
        node.args = _live_part(node.args, 2, node, live)
        node.outputs = _live_part(node.outputs, 0, node, live)
    return nodes


def _live_part(items: list[Any], start: int, node: Node, live: set[Var]) -> list[Any]:
    """Without those of the items from `start` on that belong to a dead output of `node`."""
    return items[:start] + [item for item, output in zip(items[start:], node.outputs) if output in live]


def read_by_python(graph: Graph) -> dict[Var, Node]:
    """The stored tensors whose elements went into a value that Python code read, each with that read."""
    readers: dict[Var, Node] = {}
    pending = [(node, node) for node in all_nodes(graph.nodes) if node.operator in FROZEN_KINDS and not node.outputs]
    seen: set[Var] = set()
    while pending:
        node, reader = pending.pop()
        for var in reads(node) if node.operator.name not in SIZE_READS else ():
            if var in graph.stored:
                readers.setdefault(var, reader)
            elif var.producer is not None and var not in seen:
                seen.add(var)
                pending.append((var.producer, reader))
    return readers
