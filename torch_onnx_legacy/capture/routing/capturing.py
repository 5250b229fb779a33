"""Captures a mixture of experts so that the graph is right for any routing.

The model is traced with every expert visited. That is the model's own result if a visit without tokens changes
nothing. So it is traced again with some experts skipped, and must then give the first graph less its idle writes.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture.captured import Captured
from torch_onnx_legacy.capture.comparing import first_difference
from torch_onnx_legacy.capture.isolation.quiet import unheard
from torch_onnx_legacy.capture.routing.emptiness import Emptiness
from torch_onnx_legacy.capture.routing.plans import ROUTES, Routes, name_of, reads_of_values
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.capture.turning import Site
from torch_onnx_legacy.errors import ExportError
from torch_onnx_legacy.source.dead_code import remove_dead_code
from torch_onnx_legacy.source.graph import Block, Frozen, Graph, Node, Var, substitute
from torch_onnx_legacy.source.mutation import resolve_mutation
from torch_onnx_legacy.source.numbers import ITEM, NUMBER_OPERATORS

_MOST_ROUNDS = 8


def with_every_route(captured: Captured, leaves: Sequence[Any], harmless: Collection[Site]) -> Captured | None:
    """None if the model cannot be traced so. Branches that do more than skip idle work stay in the graph."""
    search, ruled_out = _Search(captured, leaves), set(harmless)
    general: dict[Site, bool] = {}
    for _ in range(_MOST_ROUNDS):
        try:
            routed, raw = search.run(routes := Routes(general))
        except ExportError:
            return None
        facts = Emptiness(raw)
        tests = ((_site(node), facts.test(node.args[0], node)) for node in raw.nodes if _site(node))
        of_values = {_site(node) for node in reads_of_values(raw)} - ruled_out - general.keys()
        if new := {site: test[1] for site, test in tests if site and site in of_values and test}:
            general |= new
        elif failed := {site for site in general if not search.only_skips_idle_work(site, raw, facts, routes)}:
            if failed & ruled_out:  # A loop over the experts that were hit, which has no other form.
                return None
            ruled_out |= failed
            general = {site: outcome for site, outcome in general.items() if site not in failed}
        else:
            routed.again = functools.partial(_again, captured.again, general)
            return routed
    return None


def _site(node: Node) -> Site | None:
    return node.args[-1] if node.operator is Frozen.BRANCH.operator and isinstance(node.args[-1], Site) else None


def _without_branches(general: Mapping[Site, bool], graph: Graph) -> Graph:
    """Where a skipped expert would add `mask * y`, that becomes 0, which it is not if `y` is infinite."""
    facts, conditions, nodes = Emptiness(graph), dict[Hashable, Node](), []
    for node in graph.nodes:
        if (site := _site(node)) is not None and site in general:
            conditions.update({test[0]: node} if (test := facts.test(node.args[0], node)) else {})
            continue
        for branch in (conditions[key] for key in conditions.keys() & facts.addend_keys(node) if conditions):
            nodes += (steps := _zero_unless(branch.args[0], general[branch.args[-1]], node))
            node.args[1] = steps[-1].outputs[0]
            break
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes)


def _zero_unless(condition: Var, outcome: bool, addition: Node) -> list[Node]:
    aten, addend, origin = torch.ops.aten, addition.args[1], (addition.scope, addition.stack)
    flag, scalar = Var(), Var()
    return [
        Node(operator_of(aten.eq.Scalar if outcome else aten.ne.Scalar), [condition, 0], [flag], *origin),
        Node(operator_of(aten.any.default), [flag], [scalar], *origin),
        Node(operator_of(aten.masked_fill.Scalar), [addend, scalar, 0], [Var(addend.hint)], *origin),
    ]


def _under(routes: Routes, capture: Callable[..., Captured], leaves: Sequence[Any]) -> Captured:
    token = ROUTES.set(routes)
    try:
        return capture(leaves)
    finally:
        ROUTES.reset(token)


def _again(again: Any, general: dict[Site, bool], leaves: Sequence[Any]) -> Captured:
    return _under(Routes(dict(general), functools.partial(_without_branches, general)), again, leaves)


class _Search:
    def __init__(self, captured: Captured, leaves: Sequence[Any]) -> None:
        self._captured, self._leaves = captured, leaves

    def run(self, routes: Routes) -> tuple[Captured, Graph]:
        """With the graph as it was traced."""
        raws: list[Graph] = []

        def finish(graph: Graph) -> Graph:
            raws.append(graph)
            return _without_branches(routes.general, _copy(graph, lambda node: node.args, lambda *_: None))

        routes.finish = finish
        with unheard():
            return _under(routes, self._captured.again, self._leaves), raws[-1]  # type: ignore[arg-type]

    def only_skips_idle_work(self, site: Site, raw: Graph, facts: Emptiness, routes: Routes) -> bool:
        """Tries to skip every other expert, the rest, and all. With none left, a model may fail in any way."""
        count = routes.visits[site]
        for skipped in dict.fromkeys(filter(None, (range(0, count, 2), range(1, count, 2), range(count)))):
            plan = Routes(dict(routes.general), skips=functools.partial(_is_among, site, skipped), joined=routes.joined)
            try:
                _, other = self.run(plan)
            except ExportError:
                return len(skipped) == count > 1
            if plan.visits[site] != count:
                return False
            graphs = [
                _if_zero(raw, facts, site, skipped, True),
                _if_zero(other, Emptiness(other), site, skipped, False),
            ]
            if graphs[0] is None or graphs[1] is None or first_difference(graphs[0], graphs[1]):
                return False
        return True


def _is_among(site: Site, visits: range, other: Site, visit: int) -> bool:
    return other == site and visit in visits


def _if_zero(graph: Graph, facts: Emptiness, site: Site, visits: range, drops_zeros: bool) -> Graph | None:
    """The pure graph that is left if these visits of the branch find no tokens.

    Only the full graph `drops_zeros` that are added. So the two agree only if the skipped code adds them all.
    """
    branches = [node for node in graph.nodes if _site(node) == site]
    keys = set[Hashable]()
    for node in (branches[visit] for visit in visits):
        if (test := facts.test(node.args[0], node)) is None:
            return None
        keys.add(test[0])

    def arguments(node: Node) -> list[Any]:
        if name_of(node) not in ("cat", "vstack"):
            return node.args
        return [[piece for piece in node.args[0] if not facts.is_empty(piece, keys)], *node.args[1:]]

    def replacement(node: Node, args: list[Any]) -> Any:
        if node.operator is ITEM and facts.is_zero(node.outputs[0], node, keys):
            return 0
        if node.operator is NUMBER_OPERATORS["add"] and 0 in args:
            return args[1 - args.index(0)]
        if drops_zeros and not keys.isdisjoint(facts.addend_keys(node)):
            return args[0]
        unchanged = facts.left_unchanged(node, keys)
        return unchanged and args[node.args.index(unchanged)]

    resolve_mutation(result := _copy(graph, arguments, replacement))
    result = _copy(result, lambda node: node.args, lambda node, args: args[0] if name_of(node) == "clone" else None)
    remove_dead_code(result)
    return result


def _copy(graph: Graph, arguments: Callable[[Node], list[Any]], replacement: Callable[..., Any]) -> Graph:
    """A graph with nodes of its own. One for which `replacement` gives an argument is left out."""
    new: dict[Var, Any] = {}

    def renamed(args: list[Any]) -> list[Any]:
        return substitute(args, lambda var: new.get(var, var))

    def copied(nodes: list[Node], is_outermost: bool) -> list[Node]:
        result = []
        for node in nodes:
            args = renamed(arguments(node))
            if is_outermost and len(node.outputs) == 1 and (same := replacement(node, args)) is not None:
                new[node.outputs[0]] = same
                continue
            blocks = [Block([*b.inputs], copied(b.nodes, False), renamed(b.outputs)) for b in node.blocks]
            new.update((var, Var(var.hint, var.number)) for var in node.outputs)
            result.append(Node(node.operator, args, renamed(node.outputs), node.scope, node.stack, blocks))
        return result

    nodes = copied(graph.nodes, True)
    return Graph([*graph.inputs], dict(graph.stored), nodes, renamed(graph.outputs))
