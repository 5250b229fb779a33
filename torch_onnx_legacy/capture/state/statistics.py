"""Which arguments' elements an operator reads, and whether any reads the running statistics that a norm updates."""

from torch_onnx_legacy.source.graph import Graph, Node, Var, all_nodes, reads, variables
from torch_onnx_legacy.source.numbers import SIZE_READS

_LIKE = "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full copy fill zero".split()
# The argument of which an operator takes only the shape and the dtype.
_SHAPE_ONLY = {
    **dict.fromkeys((*SIZE_READS, "alias::assign", "alias::positions", *(f"aten::{name}" for name in _LIKE)), 0),
    **dict.fromkeys(("aten::reshape_as", "aten::view_as", "aten::expand_as", "aten::type_as"), 1),
    "aten::embedding_renorm": 1,  # Its indices: a row gets the same norm, whichever call looks it up first.
}
_NORMS = {"aten::batch_norm": "training", "aten::instance_norm": "use_input_stats"}
_NORMS |= {"aten::native_batch_norm": "training", "aten::_batch_norm_with_update": "momentum"}


def _updates_statistics(node: Node) -> bool:
    return node.operator.name in _NORMS and bool(node.argument(_NORMS[node.operator.name]))


def elements_read(node: Node) -> list[Var]:
    if _updates_statistics(node):
        return variables(node.args[:3])  # The input, the weight and the bias.
    if (skipped := _SHAPE_ONLY.get(node.operator.name)) is None:
        return reads(node)
    return variables(arg for index, arg in enumerate(node.args) if index != skipped)


def read_statistics(graph: Graph) -> list[str]:
    """Running statistics that a norm updates, which its schema does not declare, and that another operator reads."""
    updates = list(filter(_updates_statistics, all_nodes(graph.nodes)))
    updated = set(variables(node.argument(name) for node in updates for name in ("running_mean", "running_var")))
    others = graph.nodes if updated else ()
    read = {*variables(graph.outputs), *(var for node in others if not node.blocks for var in elements_read(node))}
    return [stored.name or "" for var, stored in graph.stored.items() if var in updated & read]
