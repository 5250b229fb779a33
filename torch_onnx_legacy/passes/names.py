"""Names nodes and values as PyTorch's TorchScript exporter does, since vendor tools cut graphs at such names.

A node is `/module/submodule/OpType`, and its outputs are that plus `_output_0` and so on. A module's second call,
and a second node of one type in one call, add `_1`.

What comes from a converted file keeps its name, and a new node is named after the one that it is part of.
"""

import functools
from collections.abc import Sequence

from torch_onnx_legacy import ir
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.support.naming import Namer


def name_nodes(graph: ir.Graph, values: Namer, taken: Sequence[tuple[Scope, str]]) -> None:
    """Name every node, and every output of one but the graph's own outputs.

    `taken` lists operator types that count as named, and each node notes how many of them come before it.
    """
    scopes, nodes = Namer(), Namer()

    @functools.cache
    def path(scope: Scope | None) -> str:
        return "" if scope is None else path(scope.parent) + ("/" + _short_name(scope.path) if scope.path else "")

    @functools.cache
    def prefix(scope: Scope) -> str:
        return scopes.unique(path(scope)) if path(scope) else ""

    def name(scope: Scope, op_type: str) -> str:
        return nodes.unique(f"{prefix(scope)}/{op_type}")

    walked = [(node, node.subgraphs()) for node in ir.walk(graph)]
    for node, subgraphs in walked:  # First, so that no new name takes one of them.
        node.name = nodes.unique(node.meta["name"]) if "name" in node.meta else None
        for value in [*node.outputs, *(x for inner in subgraphs for x in inner.inputs)] if subgraphs else node.outputs:
            if node.graph is not graph or not value.is_graph_output or value.producer is None:
                value.name = values.unique(value.meta["name"]) if "name" in value.meta else None

    counted = 0
    for node, subgraphs in walked:
        for earlier in (*node.meta.get("passed_over", ()), node):
            while counted < earlier.meta.get("taken_names", 0):
                name(*taken[counted])
                counted += 1
            if earlier is not node:
                name(earlier.meta["scope"], earlier.op_type)
        if node.name is None:
            part_of = node.meta.get("part_of")
            node.name = nodes.unique(f"{part_of}/{node.op_type}") if part_of else name(node.meta["scope"], node.op_type)
        for index, output in enumerate(node.outputs):
            if not output.meta.get("is_absent"):
                output.name = output.name or values.unique(f"{node.name}_output_{index}")
        if "guard" in node.meta:
            node.name = nodes.unique(f"guard:{node.meta['guard'].condition}")
        for inner in subgraphs:
            inner.name = inner.name if "part_of" in node.meta else f"{node.name}/{inner.name}"
            for index, value in enumerate(inner.inputs):
                value.name = value.name or values.unique(f"{node.name}_input_{index}")


def note_passed_over(built: Sequence[ir.Node]) -> None:
    """Of the nodes as they were built, hand those that a shortcut has made needless to the next one that is left."""
    pending: list[ir.Node] = []
    for node in built:
        if node.graph is None:
            pending += [node] if "keeps_name" in node.meta else []
        elif pending:
            node.meta["passed_over"], pending = pending, []


def _short_name(path: str) -> str:
    """From the last part that is no number: `model.22.cv2.0` gives `cv2.0`."""
    start = path.rfind(".", 0, len(path.rstrip(".0123456789")))
    return path[start + 1 :]
