"""Chooses who lowers a node of the model: a foreign symbolic, our tables, or nobody, so that it stays as it is."""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.dispatch import Fallback, lower_call
from torch_onnx_legacy.lowering.inner_values import INNER, inner_value
from torch_onnx_legacy.lowering.narrow_floats import in_float32, involves_narrow
from torch_onnx_legacy.options.settings import OperatorExportTypes
from torch_onnx_legacy.source.graph import FunctionCall, Node


def lower_node(g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> Sequence[Any]:
    """The values of the node's outputs."""
    if node.operator is INNER:
        return [inner_value(*args)]
    kind = g.options.operator_export_type
    if kind is OperatorExportTypes.ONNX:
        return _translated(g, node, args, fallback)
    from torch_onnx_legacy.lowering import verbatim

    namespace = node.operator.name.partition("::")[0]
    if kind is OperatorExportTypes.RAW:
        return verbatim.as_source(g, node, args)
    if kind is OperatorExportTypes.ONNX_ATEN and namespace == "aten":
        return verbatim.as_aten(g, node, args)
    try:
        return _translated(g, node, args, fallback)
    except Refusal:
        if kind is OperatorExportTypes.ONNX_FALLTHROUGH and namespace not in ("alias", "number"):
            return verbatim.as_itself(g, node, args)
        if namespace != "aten":
            raise
        return verbatim.as_aten(g, node, args)


def _translated(g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> Sequence[Any]:
    if involves_narrow(g, node, args):
        return in_float32(g, node, args, lambda wide: _by_symbolic(g, node, wide, fallback))
    return _by_symbolic(g, node, args, fallback)


def _by_symbolic(g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> Sequence[Any]:
    if g.options.foreign and (symbolic := g.options.foreign.find(node.operator, g.opset)):
        return symbolic(g, node, args, fallback)
    if isinstance(node.operator, FunctionCall):
        refuse("It has no `symbolic` method. Give it one, or pass autograd_inlining=True to export its forward.")
    return lower_call(g, node, args, fallback)
