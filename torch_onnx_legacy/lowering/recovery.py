"""After a node has failed: notes why, and lets lowering go on to find the other refusals."""

from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder.refusal import Refusal
from torch_onnx_legacy.builder.values import Origin
from torch_onnx_legacy.lowering import edges
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.findings import Findings, Unsupported
from torch_onnx_legacy.options.settings import supported_opsets
from torch_onnx_legacy.source.graph import FROZEN_KINDS, Frozen, Node, Var


def stand_in(g: GraphContext, output: Var, origin: Origin) -> Any:
    """A result for a refused operator, with which lowering goes on to find the other refusals."""
    if output.hint is not None:
        return edges.leaf(g, output.hint, list(output.hint.sizes), origin)[1]
    if output.number is not None:
        return g.as_scalar(g.store.leaf(torch.tensor(output.number).dtype, (), origin))
    return g.store.leaf(torch.float32, (), origin)


def report(g: GraphContext, findings: Findings, node: Node, error: Exception, retry: Callable[[], Any]) -> None:
    """`retry` lowers the node again, to find an opset at which that works."""
    if isinstance(error, Refusal):
        reason, since, cause = error.reason, error.since, None
    else:
        reason, since, cause = f"Its symbolic failed with {type(error).__name__}: {error}", None, error
    name = node.operator.name
    if name == "alias::unknown_write":
        name = node.args[0]
    elif name == Frozen.STRUCTURE.operator.name:
        name = node.args[2]
    if (found := findings.unsupported.get((name, reason))) is not None:
        found.uses += 1
    else:
        if since not in supported_opsets(g.options.target):
            since = None if node.blocks or node.operator in FROZEN_KINDS else _first_working_opset(g, retry)
        findings.unsupported[name, reason] = Unsupported(name, node, reason, since, cause)


def report_unfit(g: GraphContext, findings: Findings, inputs: list[edges.Edge], outputs: list[edges.Edge]) -> None:
    """Once the graph is whole: the nodes that it needs and that the target cannot have."""
    for node, reason in g.finish([edge.value for edge in inputs], [edge.value for edge in outputs]):
        name = node.operator.name if node else "the model's inputs and outputs"
        findings.unsupported.setdefault((name, reason), Unsupported(name, node, reason, None, uses=0)).uses += 1


def _first_working_opset(g: GraphContext, retry: Callable[[], Any]) -> int | None:
    for opset in range(g.opset + 1, supported_opsets(g.options.target).stop):
        with g.trial(opset):
            try:
                retry()
            except Exception:
                continue
        return opset
    return None


def stands_alone(node: Node) -> bool:
    """Whether its refusal holds whatever its arguments are, of which some only stand in for refused results."""
    return not node.blocks and not node.operator.name.startswith(("sequence::", "frozen::"))
