"""Finds the reads that an in-place write reaches on some paths only.

What a branch, a loop or a list gives may be a tensor that also has another name. A write to one of the two then
changes the other for some inputs, which no pure graph can say. So a later read of the other is refused.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch_onnx_legacy.source import sequences, views
from torch_onnx_legacy.source.graph import IF, Graph, Node, Operator, Var, all_nodes, reads, substitute, variables
from torch_onnx_legacy.source.numbers import NUMEL, SIZE

_AMBIGUOUS = Operator("alias::ambiguous")
RESIZED = Operator("alias::resized")
"""(new, old): a tensor after `resize_`, which has the elements of `new`, and still shares memory with `old`."""
SHARING = sequences.SHARING | {RESIZED}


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
        made = set(_made(node))
        written = dict.fromkeys(self.of(target) for other in all_nodes([node]) for target in views.targets(other))
        return [var for var in written if var not in made]


def _made(node: Node) -> Iterator[Var]:
    """The variables that a node and its blocks define."""
    for inner in all_nodes([node]):
        yield from inner.outputs
        yield from (var for block in inner.blocks for var in block.inputs)


def mark_ambiguous_reads(graph: Graph, owners: Owners) -> None:
    marker = _Marker(graph, owners)
    graph.nodes, graph.outputs = marker.run(graph.nodes, graph.outputs)


class _Marker:
    def __init__(self, graph: Graph, owners: Owners) -> None:
        self._owners = owners
        last_users = {owners.of(var): node for node in graph.nodes for var in (*_made(node), *reads(node))}
        results = set(map(owners.of, variables(graph.outputs)))
        self._dying: dict[Node, list[Var]] = {}
        for var, node in last_users.items():
            self._dying.setdefault(node, []).extend(() if var in results else [var])
        self._memories: dict[Var, set[Any]] = {}  # For an owner, which memory it may be.
        self._sharers: dict[Any, set[Var]] = {}
        self._stale: dict[Var, Node] = {}  # With the write that may have reached it.
        self._tangled: set[Var] = set()  # Lists and tensors that may hold the same memory in several places.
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
            if node.operator is sequences.PUT_BACK and given[0] not in self._tangled:
                self._stale.pop(given[0], None)  # The write has reached none of the other items.
            if node.operator not in (SIZE, NUMEL, sequences.LENGTH):
                node.args = substitute(node.args, read)
            for output in node.outputs:
                self._stale.pop(output, None)
            if node.blocks:
                self._branch(node) if node.operator is IF else self._loop(node)
            elif node.operator in SHARING:
                self._gather(node, given)
            else:
                self._note_overlaps(node, given)
            for target in written:
                self._write(self._owners.of(target), node)
            marked.append(node)
            self._forget(self._dying.get(node, []), node)
        results = substitute(results, read)
        return marked, results

    def _gather(self, node: Node, given: list[Var]) -> None:
        """A list, or an item of one, which may be any memory that went into it."""
        [result], memories = node.outputs, [self._memories_of([var]) for var in given]
        self._share(result, whole := set().union(*memories))
        repeats = node.operator not in (sequences.AT, sequences.PUT_BACK) and len(whole) < sum(map(len, memories))
        if repeats or not self._tangled.isdisjoint(given):
            self._tangled.add(result)

    def _note_overlaps(self, node: Node, given: list[Var]) -> None:
        if views.may_overlap(node) or not self._tangled.isdisjoint(given):
            self._tangled.update(var for var in node.outputs if self._owners.of(var) is not var)

    def _pass_on(self, var: Var, sources: list[Any]) -> None:
        if not self._tangled.isdisjoint(variables(sources)):
            self._tangled.add(var)

    def _memories_of(self, args: Iterable[Any]) -> set[Any]:
        owners = [self._owners.of(var) for var in variables(args) if var.number is None]
        for owner in owners:
            if owner not in self._memories:
                self._share(owner, {owner})
        return {memory for owner in owners for memory in self._memories[owner]}

    def _forget(self, dead: list[Var], node: Node) -> None:
        """Drop what nothing reads any more, so that a long chain of branches takes linear time."""
        for var in dead:
            self._stale.pop(var, None)
            for memory in self._memories.pop(var, ()):
                self._sharers[memory].discard(var)
        for var in (output for output in node.outputs if dead and output in self._memories):
            self._memories[var] = {memory for memory in self._memories[var] if len(self._sharers[memory]) > 1}
            self._share(var, {var})

    def _share(self, var: Var, memories: set[Any]) -> None:
        self._memories.setdefault(var, set()).update(memories)
        for memory in memories:
            self._sharers.setdefault(memory, set()).add(var)

    def _write(self, owner: Var, node: Node) -> None:
        for memory in self._memories_of([owner]):
            self._stale.update((other, node) for other in self._sharers[memory] if other is not owner)

    def _branch(self, node: Node) -> None:
        before, after = self._stale, {}
        for block in node.blocks:
            self._stale = dict(before)
            block.nodes, block.outputs = self.run(block.nodes, block.outputs)
            after.update(self._stale)
        self._stale = after
        for index, output in enumerate(node.outputs):
            self._stale.pop(output, None)
            self._share(output, self._memories_of(results := [block.outputs[index] for block in node.blocks]))
            self._pass_on(output, results)

    def _loop(self, node: Node) -> None:
        [body], marks = node.blocks, self._marks
        carried = body.inputs[1:]
        made = {var for inner in all_nodes(body.nodes) for var in inner.outputs}
        for var, first in zip(carried, node.args[2:]):
            self._share(var, self._memories_of([first]))
            self._pass_on(var, [first])

        def trip() -> tuple[int, ...]:
            for var in carried:
                self._stale.pop(var, None)
            body.nodes, body.outputs = self.run(body.nodes, body.outputs)
            for var, result in zip(carried, body.outputs[1:]):
                # What an earlier trip made is other memory than what the same node makes in this one.
                self._share(var, {(node, m) if m in made else m for m in self._memories_of([result])})
                self._pass_on(var, [result])
            return sum(len(self._memories[var]) for var in carried), len(self._stale), len(self._tangled)

        self._marks, state = False, None
        while state != (state := trip()):
            pass
        self._marks = marks
        trip()
        for output, var in zip(node.outputs, carried):
            self._stale.pop(output, None)
            self._share(output, self._memories[var])
            self._pass_on(output, [var])
