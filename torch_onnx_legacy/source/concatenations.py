"""cat([cat([a, b]), c]) -> cat([a, b, c]), which saves a copy, and on which a YOLO head's node names depend."""

from collections import Counter
from typing import Any

from torch_onnx_legacy.source.graph import Graph, Node, Var, reads, variables


def merge_concatenations(graph: Graph) -> None:
    nested = [node for node in graph.nodes if _is_plain(node) and any(_is_inner(x, node) for x in node.args[0])]
    if not nested:
        return
    uses = Counter([*variables(graph.outputs), *(var for node in graph.nodes for var in reads(node))])
    merged: set[Node] = set()
    for node in nested:
        parts = []
        for part in node.args[0]:
            if _is_inner(part, node) and uses[part] == 1:
                merged.add(part.producer)
                parts += part.producer.args[0]
            else:
                parts.append(part)
        node.args = [parts, *node.args[1:]]
    graph.nodes = [node for node in graph.nodes if node not in merged]


def _is_plain(node: Node) -> bool:
    """Whether it joins floats along a fixed axis, without converting any."""
    if node.operator.name != "aten::cat" or not isinstance(node.args[0], list) or not isinstance(node.args[1], int):
        return False
    dtypes = {part.hint.dtype if isinstance(part, Var) and part.hint else None for part in node.args[0]}
    return len(dtypes) == 1 and (dtype := dtypes.pop()) is not None and dtype.is_floating_point


def _is_inner(part: Any, outer: Node) -> bool:
    return part.producer is not None and _is_plain(part.producer) and part.producer.args[1] == outer.args[1]
