"""Finds the nodes of a graph or a function that its outputs need, in an order in which they can run."""

import graphlib
from collections.abc import Iterable, Sequence

import onnx

from torch_onnx_legacy.errors import InvalidArgumentError


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes, in their own order where that is valid, and the names of all values that are read."""
    nodes, makers = list(nodes), dict[str, int]()
    for index, node in enumerate(nodes):
        if not all(isinstance(text, str) for text in (node.name, node.op_type, node.domain, *node.output)):
            raise InvalidArgumentError("The model is not valid: a node has a name that is not UTF-8.")
        for name in filter(None, node.output):
            if makers.setdefault(name, index) != index:
                raise InvalidArgumentError(f"The model is not valid: two nodes give the value {name!r}.")
    reads: dict[int, list[str]] = {}
    read, pending = set[str](), list(outputs)
    while pending:
        if (name := pending.pop()) not in read:
            read.add(name)
            if name in makers and (index := makers[name]) not in reads:
                pending += reads.setdefault(index, _reads(nodes[index]))
    waits = {index: {makers[name] for name in names if name in makers} for index, names in reads.items()}
    if all(earlier < index for index, others in waits.items() for earlier in others):
        return [nodes[index] for index in sorted(waits)], read
    try:  # ONNX Runtime takes nodes in any order, and so some tools write them.
        return [nodes[index] for index in graphlib.TopologicalSorter(waits).static_order()], read
    except graphlib.CycleError:
        raise InvalidArgumentError("The model is not valid: its nodes form a circle.") from None


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = list(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*graph.input, *graph.initializer)} | {x for inner in graph.node for x in inner.output}
        inner_reads = (*(x.name for x in graph.output), *(x for inner in graph.node for x in _reads(inner)))
        names += [name for name in inner_reads if name not in own]
    return [name for name in names if name]
