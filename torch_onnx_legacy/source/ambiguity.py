"""Finds the reads that an in-place write reaches on some paths only.

What a branch, a loop or a list gives may be a tensor that also has another name. A write to one of the two then
changes the other for some inputs, which no pure graph can say. So a later read of the other is refused.
"""

from collections.abc import Iterable
from typing import Any

from torch_onnx_legacy.source import sequences, views
from torch_onnx_legacy.source.graph import IF, Graph, Node, Operator, Var, all_nodes, substitute, variables
from torch_onnx_legacy.source.numbers import NUMEL, SIZE

_AMBIGUOUS = Operator("alias::ambiguous")


class Owners:
    """For each view, the variable that owns its memory."""

    def __init__(self, graph: Graph) -> None:
        self._owners: dict[Var, Var] = {}
        for node in all_nodes(graph.nodes):
            for index, output in enumerate(node.outputs):
                base = views.possible_base(node, index)
                if base is not None and views.sharing(node, index, base) in views.SHARED:
                    self._owners[output] = self.of(base)

    def of(self, var: Var) -> Var:
        return self._owners.get(var, var)

    def written_from_within(self, node: Node) -> list[Var]:
        """The owners outside the node's blocks to which those write."""
        inner = list(all_nodes([node]))
        made = {var for other in inner for block in other.blocks for var in block.inputs}
        made.update(var for other in inner for var in other.outputs)
        written = dict.fromkeys(self.of(target) for other in inner for target in views.targets(other))
        return [var for var in written if var not in made]


def mark_ambiguous_reads(graph: Graph, owners: Owners) -> None:
    marker = _Marker(owners)
    graph.nodes, graph.outputs = marker.run(graph.nodes, graph.outputs)


class _Marker:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._memories: dict[Var, set[Any]] = {}  # For an owner that may be others, which memory it may be.
        self._sharers: dict[Any, set[Var]] = {}
        self._stale: dict[Var, Node] = {}  # With the write that may have reached it.
        self._marks = True

    def run(self, nodes: list[Node], results: list[Any]) -> tuple[list[Node], list[Any]]:
        marked: list[Node] = []

        def read(var: Var) -> Var:
            if not self._marks or (write := self._stale.get(self._owners.of(var))) is None:
                return var
            marked.append(Node(_AMBIGUOUS, [var], [result := Var(var.hint)], write.scope, write.stack))
            return result

        for node in nodes:
            written, given = views.targets(node), list(variables(node.args))
            if node.operator not in (SIZE, NUMEL, sequences.LENGTH):
                node.args = substitute(node.args, read)
            for output in node.outputs:
                self._stale.pop(output, None)
            if node.blocks:
                self._branch(node) if node.operator is IF else self._loop(node)
            elif node.operator in sequences.SHARING:
                self._share(node.outputs[0], self._memories_of(given))
            for target in written:
                self._write(self._owners.of(target), node)
            marked.append(node)
        results = substitute(results, read)
        return marked, results

    def _memories_of(self, args: Iterable[Any]) -> set[Any]:
        owners = (self._owners.of(var) for var in variables(args) if var.number is None)
        return {memory for owner in owners for memory in self._memories.get(owner, (owner,))}

    def _share(self, var: Var, memories: set[Any]) -> None:
        self._memories.setdefault(var, set()).update(memories)
        for memory in memories:
            self._sharers.setdefault(memory, set()).add(var)

    def _write(self, owner: Var, node: Node) -> None:
        for memory in self._memories_of([owner]):
            self._stale.update(
                (other, node) for other in (memory, *self._sharers.get(memory, ())) if other is not owner
            )

    def _branch(self, node: Node) -> None:
        before, after = self._stale, {}
        for block in node.blocks:
            self._stale = dict(before)
            block.nodes, block.outputs = self.run(block.nodes, block.outputs)
            after.update(self._stale)
        self._stale = after
        for index, output in enumerate(node.outputs):
            self._stale.pop(output, None)
            self._share(output, self._memories_of(block.outputs[index] for block in node.blocks))

    def _loop(self, node: Node) -> None:
        [body], marks = node.blocks, self._marks
        carried = body.inputs[1:]
        made = {var for inner in all_nodes(body.nodes) for var in inner.outputs}
        for var, first in zip(carried, node.args[2:]):
            self._share(var, self._memories_of([first]))

        def trip() -> tuple[int, int]:
            for var in carried:
                self._stale.pop(var, None)
            body.nodes, body.outputs = self.run(body.nodes, body.outputs)
            for var, result in zip(carried, body.outputs[1:]):
                # What an earlier trip made is other memory than what the same node makes in this one.
                self._share(var, {(node, m) if m in made else m for m in self._memories_of([result])})
            return sum(len(self._memories[var]) for var in carried), len(self._stale)

        self._marks, state = False, None
        while state != (state := trip()):
            pass
        self._marks = marks
        trip()
        for output, var in zip(node.outputs, carried):
            self._stale.pop(output, None)
            self._share(output, self._memories[var])
