"""Turns `x.unsqueeze_(0)` and its like, which change a tensor's shape and none of its elements, into views.

Capture has given every name of that tensor the new shape. But at some sizes `y = x.contiguous()` is `x` itself, and
then `y.unsqueeze_(0)` changes `x` too. If `x` is read afterwards, the graph holds only for the example's sizes.
"""

from collections.abc import Iterator

from torch_onnx_legacy.source import views
from torch_onnx_legacy.source.graph import Frozen, Graph, Node, Var, all_nodes, reads, variables
from torch_onnx_legacy.source.numbers import SIZE

_SOMETIMES_THE_ARGUMENT = ("aten::diff", "aten::sum_to_size", "aten::broadcast_tensors")


def resolve_relabels(graph: Graph) -> None:
    for place, node in reversed(list(enumerate(graph.nodes))):
        if node.operator.name in views.RELABELS - {"aten::detach_"} and (twin := _twin(node.args[0])) is not None:
            later = (var for other in graph.nodes[place + 1 :] for var in reads(other))
            if twin in (*later, *variables(graph.outputs)):
                graph.nodes[place:place] = _fix_sizes([twin, node.args[0]], node)
    for node in all_nodes(graph.nodes):
        if node.operator.name in views.RELABELS and node.operator.functional:
            node.operator = node.operator.functional


def _twin(var: Var) -> Var | None:
    """The tensor that `var` is at some sizes, and is not at others."""
    while (node := var.producer) is not None:
        index = node.outputs.index(var)
        base = node.args[0] if node.operator.name == "aten::diff" else views.possible_base(node, index)
        if base is None:
            break
        if node.operator.name in _SOMETIMES_THE_ARGUMENT:
            # The trace hands these an alias of the tensor.
            return base.producer.args[0] if base.producer and base.producer.operator.name == "aten::alias" else base
        if not views.is_identity(node) or node.operator.name in ("aten::alias", "aten::detach"):
            break
        if (sharing := views.sharing(node, index, base)) is not views.Sharing.YES:
            return None if sharing is views.Sharing.NO else base
        var = base
    return None


def _fix_sizes(tensors: list[Var], at: Node) -> Iterator[Node]:
    sizes = []
    for tensor in tensors:
        for axis, size in enumerate(tensor.hint.sizes if tensor.hint else ()):
            sizes.append(Var(number=size))
            yield Node(SIZE, [tensor, axis], sizes[-1:], at.scope, at.stack)
    yield Node(Frozen.LAYOUT.operator, [sizes], [], at.scope, at.stack)
