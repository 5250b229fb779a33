"""Resolve in-place writes, so that every node only computes new values.

Tensors that share memory form a tree of views below one root. A write replaces the written tensor's value and is
carried up to the root; any other view in the tree is computed again from its base when it is next read. Far below the
root a write is carried up only when something above is read, so that a long chain of views and writes stays linear.
"""

import dataclasses
from typing import Any

from torch_onnx_legacy.source import views
from torch_onnx_legacy.source.ambiguity import SHARING, Owners, mark_ambiguous_reads
from torch_onnx_legacy.source.graph import IF, LOOP, Frozen, Graph, Node, Operator, Var, all_nodes, reads, substitute
from torch_onnx_legacy.source.numbers import NUMBER_OPERATORS, SIZE, SIZE_READS
from torch_onnx_legacy.source.pieces import with_single_pieces
from torch_onnx_legacy.source.relabels import resolve_relabels
from torch_onnx_legacy.source.strides import resolve_strides
from torch_onnx_legacy.source.views import Sharing

# PyTorch has these only in place.
_OWN_FUNCTIONALS = {"aten::fill_diagonal_": Operator("aten::fill_diagonal")}
_KEEP_TYPE = Operator("alias::assign")
_UNKNOWN_WRITE = Operator("alias::unknown_write")
_DEEP = 8  # Views between a tensor and its root.


@dataclasses.dataclass(eq=False, repr=False)
class _Memory:
    """What a root and its views share."""

    writes: int = 0
    twins: list[tuple["_Memory", "_Tensor"]] = dataclasses.field(default_factory=list)
    """Memory that other sizes would make the same as this one, each with the copy that separates the two."""
    doubt: tuple["_Tensor", Node] | None = None
    """The latest write to a twin."""
    pending: tuple["_Tensor", Node] | None = None
    """The tensor whose value its bases do not have yet, and the write that gave it."""


@dataclasses.dataclass(eq=False, repr=False)
class _Tensor:
    """A root or a view, as it is after the writes so far."""

    value: Var
    memory: _Memory
    writes: int = 0
    """The memory's count of writes when `value` was computed."""
    base: "_Tensor | None" = None
    view: Node | None = None
    """The original node that made this tensor from `base`, which was `source` there, as its output `index`."""
    source: Var | None = None
    index: int = 0
    sharing: Sharing = Sharing.NO
    depth: int = 0
    overlaps: bool = False
    """Whether it, or a view above it, may hold one element of the root several times."""


def resolve_mutation(graph: Graph) -> None:
    resolve_relabels(graph)
    resolve_strides(graph, graph.stored)
    nodes = list(all_nodes(graph.nodes))
    operators = {node.operator for node in nodes}
    if not any(p.is_written for operator in operators for p in operator.parameters):
        return
    owners = None
    if not operators.isdisjoint((IF, LOOP, *SHARING)):
        mark_ambiguous_reads(graph, owners := Owners(graph))
    written = _written_variables(nodes)
    graph.written |= written & graph.stored.keys()
    graph.nodes, graph.outputs = _Resolver(written, owners).run(with_single_pieces(graph.nodes, written), graph.outputs)


def _written_variables(nodes: list[Node]) -> set[Var]:
    """Every variable that may share memory with one that is written."""
    roots: dict[Var, Var] = {}
    written: set[Var] = set()
    for node in nodes:
        written.update(roots.get(target, target) for target in views.targets(node))
        for index, output in enumerate(node.outputs):
            if (base := views.possible_base(node, index)) is not None:
                roots[output] = roots.get(base, base)
    return written | {var for var, root in roots.items() if root in written}


class _Resolver:
    def __init__(self, written: set[Var], owners: Owners | None) -> None:
        self._written, self._owners = written, owners
        self._tensors: dict[Var, _Tensor] = {}
        self._nodes: list[Node] = []
        self._current: Node

    def run(self, nodes: list[Node], results: list[Any]) -> tuple[list[Node], list[Any]]:
        outer, self._nodes = self._nodes, []
        for node in nodes:
            self._current = node
            if node.blocks:
                self._control(node)
            elif targets := views.targets(node):
                self._mutate(node, targets)
            elif node.operator.name in SIZE_READS:
                self._nodes.append(self._with_args(node, substitute(node.args, self._any_value)))
            else:
                self._nodes.append(self._with_args(node, substitute(node.args, self._read)))
                self._note_views(node)
        results = substitute(results, self._read)
        nodes, self._nodes = self._nodes, outer
        return nodes, results

    def _control(self, node: Node) -> None:
        """A tensor from outside that a block writes becomes one more result, which a loop also carries."""
        assert self._owners is not None
        written = self._owners.written_from_within(node)
        roots = [self._tensor(var) for var in written]
        args = substitute(node.args, self._read)
        seen = [*roots, *(self._tensors[var] for var in reads(node) if var in self._tensors)]
        for tensor in seen:  # Out here, since a value that a block computes is of no use after it. It grows by bases.
            self._refresh(tensor)
            seen += [tensor.base] if tensor.base else []
        saved = [(tensor, tensor.value) for tensor in seen]
        firsts = [root.value for root in roots]
        place = len(node.outputs) if node.operator is IF else len(args) - 2  # A loop's scanned results come last.
        for block in node.blocks:
            entries = firsts if node.operator is IF else [Var(var.hint) for var in written]
            self._assign(roots, entries)
            block.inputs += entries * (node.operator is LOOP)
            cut = place + (node.operator is LOOP)
            block.nodes, block.outputs = self.run(block.nodes, [*block.outputs[:cut], *written, *block.outputs[cut:]])
            for tensor, value in saved:
                tensor.value = value
        self._assign(roots, results := [Var(var.hint) for var in written])
        node.outputs[place:place] = results
        self._nodes.append(self._with_args(node, args + firsts * (node.operator is LOOP)))

    @staticmethod
    def _assign(roots: list[_Tensor], values: list[Var]) -> None:
        for root, value in zip(roots, values):
            root.memory.writes += 1
            root.value, root.writes = value, root.memory.writes

    @staticmethod
    def _with_args(node: Node, args: list[Any]) -> Node:
        return Node(node.operator, args, node.outputs, node.scope, node.stack, node.blocks)

    def _emit(self, operator: Operator, *args: Any) -> Var:
        self._nodes.append(Node(operator, list(args), [result := Var()], self._current.scope, self._current.stack))
        return result

    def _tensor(self, var: Var) -> _Tensor:
        if var not in self._tensors:
            self._tensors[var] = _Tensor(var, _Memory())
        return self._tensors[var]

    def _note_views(self, node: Node) -> None:
        for index, output in enumerate(node.outputs):
            if output not in self._written or (source := views.possible_base(node, index)) is None:
                continue
            base, sharing = self._tensor(source), views.sharing(node, index, source)
            if sharing in views.SHARED:
                view = _Tensor(output, base.memory, base.memory.writes, base, node, source, index, sharing)
                view.depth, view.overlaps = base.depth + 1, base.overlaps or views.may_overlap(node)
                self._tensors[output] = view
            elif sharing is Sharing.NO_AT_THIS_SIZE:
                copy = self._tensors[output] = _Tensor(output, _Memory(), view=node, source=source, sharing=sharing)
                copy.memory.twins.append((base.memory, copy))
                base.memory.twins.append((copy.memory, copy))

    def _any_value(self, var: Var) -> Var:
        """A value with the shape of `var`, which no write changes."""
        return self._tensors[var].value if var in self._tensors else var

    def _read(self, var: Var) -> Var:
        if (tensor := self._tensors.get(var)) is None:
            return var
        value = self._refresh(tensor)
        return self._doubted(value, *tensor.memory.doubt) if tensor.memory.doubt else value

    def _refresh(self, tensor: _Tensor) -> Var:
        stale = []
        view = tensor
        while view.base is not None and view.writes != view.memory.writes:
            stale.append(view)
            view = view.base
        if view.writes != view.memory.writes and view.memory.pending:
            self._carry_up(view.memory)
            return self._refresh(tensor)
        for view in reversed(stale):
            assert view.base is not None
            view.value, view.writes = self._replay(view, view.base.value)[view.index], view.memory.writes
            if view.sharing is Sharing.YES_AT_THIS_SIZE:
                view.value = self._doubted(view.value, view, self._current)
        return tensor.value

    def _replay(self, tensor: _Tensor, base: Var) -> list[Var]:
        view = tensor.view
        assert view is not None
        args = views.with_base(view, tensor.source, base, self._any_value)
        self._nodes.append(node := Node(view.operator, args, [Var() for _ in view.outputs], view.scope, view.stack))
        return node.outputs

    def _doubted(self, value: Var, link: _Tensor, write: Node) -> Var:
        """`value`, marked as right only while the sizes keep `link` the view or the copy that it was."""
        assert link.source is not None
        shared = link.sharing is Sharing.YES_AT_THIS_SIZE
        conditions = None if shared or link.view is None else views.layout_conditions(link.view, link.source)
        if conditions is None:
            read = [self._size(var, axis) for var, axis in views.deciding_axes(link.source, shared)]
        else:
            read = [
                self._compared(self._size(x, axis), base and self._size(base, axis)) for x, axis, base in conditions
            ]
        self._nodes.append(Node(Frozen.LAYOUT.operator, [read, value], [result := Var()], write.scope, write.stack))
        return result

    def _size(self, var: Var, axis: int) -> Var:
        size = self._emit(SIZE, self._any_value(var), axis)
        size.number = var.hint.sizes[axis] if var.hint else None
        return size

    def _compared(self, size: Var, other: Var | None) -> Var:
        """`size == other`, or `size > 1`."""
        result = self._emit(NUMBER_OPERATORS["gt" if other is None else "eq"], size, other or 1)
        result.number = (size.number or 0) > 1 if other is None else size.number == other.number
        return result

    def _mutate(self, node: Node, targets: list[Var]) -> None:
        operator, functional = node.operator, node.operator.functional or _OWN_FUNCTIONALS.get(node.operator.name)
        if functional is None:
            given = substitute(node.args, self._read)
            results = [Var() for _ in targets]
            self._nodes.append(Node(_UNKNOWN_WRITE, [operator.name, given], results + node.outputs, *_origin(node)))
        else:
            is_out = [p.is_written and p.keyword_only for p in operator.parameters]
            args = substitute((arg for arg, out in zip(node.args, is_out) if not out), self._read)
            results = [Var() for _ in targets]
            self._nodes.append(Node(functional, args, results, *_origin(node)))
            results = [
                self._emit(_KEEP_TYPE, self._any_value(target), result, any(is_out))
                for target, result in zip(targets, results)
            ]
        for target, result in zip(targets, results):
            self._write(self._tensor(target), result)
        for output, target, result in zip(node.outputs, targets, results):
            result.hint = output.hint
            self._tensors[output] = self._tensor(target)

    def _write(self, tensor: _Tensor, value: Var) -> None:
        memory = tensor.memory
        if memory.pending and (tensor.overlaps or not _is_below(tensor, memory.pending[0])):
            self._carry_up(memory)
        if tensor.base is not None and not (memory.pending and memory.pending[0] is tensor):
            self._refresh(tensor.base)
        memory.writes += 1
        for twin, copy in memory.twins:
            twin.doubt = copy, self._current
        if tensor.overlaps:
            tensor, value = self._past_overlaps(tensor, value)
        tensor.value, tensor.writes, memory.pending = value, memory.writes, (tensor, self._current)
        if tensor.depth <= _DEEP:
            self._carry_up(memory)

    def _carry_up(self, memory: _Memory) -> None:
        assert memory.pending is not None
        current = self._current
        (tensor, self._current), memory.pending = memory.pending, None
        while (base := tensor.base) is not None:
            base.value, base.writes = self._write_back(tensor, base.value, tensor.value), memory.writes
            tensor = base
        self._current = current

    def _past_overlaps(self, tensor: _Tensor, value: Var) -> tuple[_Tensor, Var]:
        """The same write, as one to the nearest base above which no view overlaps itself.

        Written back view by view, the untouched rows of an `expand` would overwrite the touched one.
        """
        links: list[tuple[_Tensor, Node]] = []
        top, count, below = tensor, 0, tensor
        while below.base is not None and below.view is not None:
            links.append((below, below.view))
            if views.may_overlap(below.view):
                top, count = below.base, len(links)
            below = below.base
        if not count:
            return tensor, value
        places = self._emit(Operator("alias::positions"), top.value)
        for link, view in reversed(links[:count]):
            if not views.keeps_dtype(view, link.index, link.source):
                return top, self._emit(Operator("alias::retype"), top.value, value, view.operator.name)
            if not views.is_identity(view):
                places = self._replay(link, places)[link.index]
            if link.sharing is Sharing.YES_AT_THIS_SIZE:
                places = self._doubted(places, link, self._current)
        return top, self._emit(Operator("alias::put"), top.value, places, value)

    def _write_back(self, tensor: _Tensor, base: Var, value: Var) -> Var:
        assert tensor.view is not None
        value = views.write_back(
            self._emit, lambda other: self._replay(tensor, other), tensor.view, tensor.index, base, value
        )
        return self._doubted(value, tensor, self._current) if tensor.sharing is Sharing.YES_AT_THIS_SIZE else value


def _is_below(tensor: _Tensor, other: _Tensor) -> bool:
    """Whether it is `other`, or a view of that."""
    while tensor.base is not None and tensor.depth > other.depth:
        tensor = tensor.base
    return tensor is other


def _origin(node: Node) -> tuple[Any, str]:
    return node.scope, node.stack
