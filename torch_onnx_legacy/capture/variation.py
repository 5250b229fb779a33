"""Tells which of the values that Python code read can differ for other inputs, before anything is lowered.

It may err either way at no risk, since lowering has the last word. It only saves runs of the model.
"""

from typing import Any

import torch

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.foresight import Foresee, Foresight
from torch_onnx_legacy.source.graph import Frozen, Graph, Node, Var, reads, variables


def varying_reads(captured: Captured, foresee: Foresee, kind: Frozen) -> list[Node]:
    graph = captured.graph
    if not (nodes := [node for node in graph.nodes if node.operator is kind.operator and not node.outputs]):
        return []
    if captured.foresight is None:
        captured.foresight = foresee(graph, captured.positions)
    is_static = not captured.foresight.has_dynamic_inputs and not any(map(_makes_a_size, graph.nodes))
    found = []
    for node in nodes:
        read = [var for var in variables(node.args[:1]) if var.number is None or not is_static]
        found += [node] * any(varies(var, graph, captured.foresight) for var in read)
    return found


def varies(var: Any, graph: Graph, foresight: Foresight) -> bool:
    """A tensor is taken to vary if it is computed from an input."""
    if not isinstance(var, Var) or var.number is not None:
        return isinstance(var, Var) and foresight.fixed(var) is None
    pending, seen = [var], {var}
    while pending:
        if (var := pending.pop()) in graph.inputs:
            return True
        new = set(reads(var.producer) if var.producer else ()) - seen
        seen |= new
        pending += new
    return False


def _makes_a_size(node: Node) -> bool:
    """Whether it can give a number or a size that follows a tensor's elements."""
    tags = getattr(node.operator.function, "tags", ())
    is_foreign = not node.operator.name.startswith(("aten::", "number::", "frozen::", "alias::", "quantized::"))
    return is_foreign or node.operator is numbers.ITEM or torch.Tag.dynamic_output_shape in tags
