"""The nodes of a graph together with those of its subgraphs."""

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

_NESTING = ("If", "Loop")


def subgraphs(node: ir.Node) -> Sequence[ir.Graph]:
    if node.op_type not in _NESTING:
        return ()
    return [attribute.value for attribute in node.attributes.values() if isinstance(attribute.value, ir.Graph)]


def walk(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Each node, followed by those of its subgraphs."""
    for node in nodes:
        yield node
        if node.op_type in _NESTING:
            for graph in subgraphs(node):
                yield from walk(graph)
