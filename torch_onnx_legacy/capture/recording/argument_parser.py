"""Tells harmless reads of a traced size by PyTorch's argument parser from reads that fix the size.

`x[:n]` asks `n` for its value just as `range(n)` does. The read is harmless if the next operator that is recorded
has `n` among its arguments.
"""

from collections.abc import Collection
from typing import Any

from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import FROZEN_KINDS, Graph, Node, Var, variables

_CONVERSIONS = (numbers.ITEM, numbers.NUMBER_OPERATORS["trunc"])
_TAKE_BARE = ("kernel_size", "stride", "padding", "dilation", "output_size", "shifts")


def settle(graph: Graph, reads: Collection[Node]) -> None:
    """Remove those of `reads` that froze nothing."""
    harmless: set[Node] = set()
    pending = []
    for node in graph.nodes:
        if node in reads:
            pending.append(node)
        elif pending and node.operator not in FROZEN_KINDS and node.operator not in _CONVERSIONS:
            harmless.update(read for read in pending if _takes(node, read.args[0]) or _adopts(node, read))
            pending.clear()
    graph.nodes = [node for node in graph.nodes if node not in harmless]


def _takes(node: Node, number: Var) -> bool:
    for var in variables(node.args):
        while var is not number and var.producer is not None and var.producer.operator in _CONVERSIONS:
            var = var.producer.args[0]
        if var is number:
            return True
    return False


def _adopts(node: Node, read: Node) -> bool:
    """Put back a size that was given bare for a list, as in `F.max_pool1d(x, x.size(2))`: the tracer loses those."""
    number = read.args[0]
    if type(number.number) is not int or _line(node) != _line(read):
        return False

    def repeats(arg: Any) -> bool:
        return isinstance(arg, list) and bool(arg) and all(type(item) is int and item == number.number for item in arg)

    places = [
        position
        for position, (p, arg) in enumerate(zip(node.operator.parameters, node.args))
        if p.name in _TAKE_BARE and repeats(arg)
    ]
    if len(places) == 1:
        node.args[places[0]] = [number] * len(node.args[places[0]])
    return len(places) == 1


def _line(node: Node) -> str:
    return node.stack.partition("\n")[0]
