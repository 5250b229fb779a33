"""Restates a split into many pieces, some of which are written, as a view for each piece.

Otherwise each write would split the whole tensor anew, and join all pieces again.
"""

from collections.abc import Collection
from typing import Any

from torch_onnx_legacy.source import numbers, views
from torch_onnx_legacy.source.graph import Frozen, Node, Operator, Parameter, Var

_MANY = 8
_VIEWED = (Parameter("self", is_viewed=True), Parameter("dim", "int"))
_SELECT = Operator("aten::select", "int", (*_VIEWED, Parameter("index", "int")))
_NARROW = Operator("aten::narrow", "", (*_VIEWED, Parameter("start", "int"), Parameter("length", "int")))


def with_single_pieces(nodes: list[Node], written: Collection[Var]) -> list[Node]:
    result: list[Node] = []
    for node in nodes:
        for block in node.blocks:
            block.nodes = with_single_pieces(block.nodes, written)
        is_split = node.operator.name in views.SPLITS or node.operator.name == "aten::unbind"
        if is_split and len(node.outputs) > _MANY and node.outputs[0] in written and type(node.argument("dim")) is int:
            _restate(node, result)
        else:
            result.append(node)
    return result


def _restate(node: Node, nodes: list[Node]) -> None:
    def emit(operator: Operator, args: list[Any], outputs: list[Var]) -> Any:
        nodes.append(Node(operator, args, outputs, node.scope, node.stack))
        return outputs and outputs[0]

    base, axis = node.args[0], node.argument("dim")
    if node.operator.name == "aten::unbind":
        emit(Frozen.NUMBER.operator, [emit(numbers.SIZE, [base, axis], [Var(number=len(node.outputs))])], [])
        for index, piece in enumerate(node.outputs):
            emit(_SELECT, [base, axis, index], [piece])
        return
    emit(node.operator, node.args, measured := [Var(piece.hint) for piece in node.outputs])
    start: Any = 0
    for piece, twin in zip(node.outputs, measured):
        length = emit(numbers.SIZE, [twin, axis], [Var()])
        emit(_NARROW, [base, axis, start, length], [piece])
        start = emit(numbers.NUMBER_OPERATORS["add"], [start, length], [Var()])
