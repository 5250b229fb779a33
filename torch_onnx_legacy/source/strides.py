"""`as_strided` reads the memory behind a tensor, so it is restated in terms of the tensor that owns that memory.

`alias::strided(owner, layout, sizes, strides, offset)` is a view of `owner`, whose axes lie in memory in the order
`layout`, as they did on the example. The layout is None if that memory holds more than the owner's own elements.
"""

from collections.abc import Mapping
from typing import Any

from torch_onnx_legacy.source import views
from torch_onnx_legacy.source.graph import Block, Graph, Node, Operator, Parameter, Stored, TensorHint, Var

_STRIDED = Operator(
    "alias::strided",
    parameters=(
        Parameter("owner", is_viewed=True),
        *(Parameter(name, "int") for name in ("layout", "sizes", "strides", "offset")),
    ),
)
_NAMES = ("aten::as_strided", "aten::as_strided_copy", "aten::as_strided_scatter")
_Link = tuple[Node, int, Var]  # A view's node, which of its outputs the view is, and its base.


def resolve_strides(graph: Graph | Block, stored: Mapping[Var, Stored]) -> None:
    for block in (block for node in graph.nodes for block in node.blocks):
        resolve_strides(block, stored)
    if not any(node.operator.name in _NAMES for node in graph.nodes):
        return
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.operator.name in _NAMES and isinstance(node.args[0], Var):
            _Restatement(graph.nodes, node).run(stored)
        else:
            graph.nodes.append(node)


class _Restatement:
    def __init__(self, nodes: list[Node], node: Node) -> None:
        self._nodes, self._node = nodes, node
        self._owner, self._links = _trace_back(node.args[0])

    def run(self, stored: Mapping[Var, Stored]) -> None:
        node, owner = self._node, self._owner
        layout = _layout(owner.hint) if all(views.keeps_dtype(*link) for link in self._links) else None
        sizes, strides, offset = node.args[-3:]
        if offset is not None and owner in stored and (start := stored[owner].tensor.storage_offset()):
            # A weight can be a slice of a larger tensor, from whose start the offset counts.
            layout, offset = (layout, offset - start) if isinstance(offset, int) and offset >= start else (None, 0)
        if offset is None and layout is not None and any(views.may_offset(link[0]) for link in self._links):
            places = self._replay(self._emit(Operator("alias::places"), owner, layout))
            offset = self._emit(Operator("alias::first"), places)
        view = [layout, sizes, strides, 0 if offset is None else offset]
        if node.operator.name == "aten::as_strided":
            self._append(_STRIDED, [owner, *view], node.outputs)
            return
        if node.operator.name == "aten::as_strided_copy":
            result = self._emit(_STRIDED, owner, *view)
        else:
            places = self._emit(_STRIDED, self._emit(Operator("alias::positions"), owner), *view)
            result = self._replay(self._emit(Operator("alias::put"), owner, places, node.args[1]))
        self._append(Operator("aten::clone"), [result], node.outputs)

    def _append(self, operator: Operator, args: list[Any], outputs: list[Var]) -> list[Var]:
        self._nodes.append(Node(operator, args, outputs, self._node.scope, self._node.stack))
        return outputs

    def _emit(self, operator: Operator, *args: Any) -> Var:
        return self._append(operator, list(args), [Var()])[0]

    def _replay(self, value: Var) -> Var:
        """The views that lead from the owner to the operator's argument, applied to `value` instead."""
        for view, index, base in self._links:
            args = views.with_base(view, base, value, lambda var: var)
            value = self._append(view.operator, args, [Var() for _ in view.outputs])[index]
        return value


def _trace_back(var: Var) -> tuple[Var, list[_Link]]:
    links: list[_Link] = []
    while (node := var.producer) is not None:
        index = node.outputs.index(var)
        base = views.possible_base(node, index)
        if base is None or views.sharing(node, index, base) not in views.SHARED:
            break
        if not views.is_identity(node):
            links.insert(0, (node, index, base))
        var = base
    return var, links


def _layout(hint: TensorHint | None) -> list[int] | None:
    if hint is None:
        return None
    order, expected = sorted(range(len(hint.sizes)), key=lambda axis: -hint.strides[axis]), 1
    for axis in reversed(order):
        if hint.sizes[axis] > 1 and hint.strides[axis] != expected:
            return None
        expected *= max(hint.sizes[axis], 1)
    return order
