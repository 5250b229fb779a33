"""Turns `x.unsqueeze_(0)` and its like, which change a tensor's shape and none of its elements, into views.

Capture has given every name of that tensor the new shape. But at some sizes `y = x.contiguous()` is `x` itself, and
then `unsqueeze_` of one changes both. If the other is read afterwards, the graph holds only for the example's sizes.
"""

from collections.abc import Iterator

from torch_onnx_legacy.source import views
from torch_onnx_legacy.source.graph import Frozen, Graph, Node, Var, all_nodes, reads, variables
from torch_onnx_legacy.source.numbers import SIZE

_SOMETIMES_THE_ARGUMENT = ("aten::diff", "aten::sum_to_size", "aten::broadcast_tensors")


def resolve_relabels(graph: Graph) -> None:
    relabels = [node for node in all_nodes(graph.nodes) if node.operator.name in views.RELABELS]
    if any(map(_changes_shape, relabels)):
        graph.nodes = list(_with_fixed_sizes(graph))
    for node in relabels:
        node.operator = node.operator.functional or node.operator


def _changes_shape(node: Node) -> bool:
    return node.operator.name in views.RELABELS and node.operator.name != "aten::detach_"


def _with_fixed_sizes(graph: Graph) -> Iterator[Node]:
    firsts, twins = _identities(graph.nodes)
    last_reads = {firsts.get(var, var): place for place, node in enumerate(graph.nodes) for var in reads(node)}
    last_reads |= {firsts.get(var, var): len(graph.nodes) for var in variables(graph.outputs)}
    seen: set[Var] = set()
    for place, node in enumerate(graph.nodes):
        if _changes_shape(node):
            own = firsts.get(node.args[0], node.args[0])
            for result, base in twins:
                other = result if own is base else base
                if result in seen and own in (result, base) and last_reads.get(other, 0) > place:
                    yield from _fix_sizes([result, base], node)
        seen.update(node.outputs)
        yield node


def _identities(nodes: list[Node]) -> tuple[dict[Var, Var], list[tuple[Var, Var]]]:
    """For each variable, the first one for the same Python object. And the pairs that are one object at some sizes."""
    firsts: dict[Var, Var] = {}
    twins = []
    for node in nodes:
        name = node.operator.name
        for index, result in enumerate(node.outputs):
            if (base := node.args[0] if name == "aten::diff" else views.possible_base(node, index)) is None:
                continue
            if name in _SOMETIMES_THE_ARGUMENT:
                if base.producer and base.producer.operator.name == "aten::alias":  # Which the trace has put in.
                    base = base.producer.args[0]
                twins.append((result, firsts.get(base, base)))
            elif views.is_identity(node) and name not in ("aten::alias", "aten::detach"):
                if (sharing := views.sharing(node, index, base)) is views.Sharing.YES:
                    firsts[result] = firsts.get(base, base)
                elif sharing is not views.Sharing.NO:
                    twins.append((result, firsts.get(base, base)))
    return firsts, twins


def _fix_sizes(tensors: list[Var], at: Node) -> Iterator[Node]:
    sizes = []
    for tensor in tensors:
        for axis, size in enumerate(tensor.hint.sizes if tensor.hint else ()):
            sizes.append(Var(number=size))
            yield Node(SIZE, [tensor, axis], sizes[-1:], at.scope, at.stack)
    yield Node(Frozen.LAYOUT.operator, [sizes], [], at.scope, at.stack)
