"""Walks a pure source graph and builds the ONNX nodes for it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.builder.store import require_onnx_dtype
from torch_onnx_legacy.builder.values import MISSING, SCALAR_TYPES, Origin, Value, origin_of
from torch_onnx_legacy.errors import Guard
from torch_onnx_legacy.lowering import edges, recovery
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.lowering.context import CURRENT, GraphContext
from torch_onnx_legacy.lowering.decomposing import Fallback
from torch_onnx_legacy.lowering.edges import Edge, InputSpec
from torch_onnx_legacy.lowering.findings import Findings, Unsupported
from torch_onnx_legacy.lowering.frozen import FrozenReads
from torch_onnx_legacy.lowering.guards import Guards
from torch_onnx_legacy.lowering.hint_check import HintCheck
from torch_onnx_legacy.lowering.name_counters import NameCounters
from torch_onnx_legacy.lowering.routing import lower_node
from torch_onnx_legacy.options.settings import Options, supported_opsets
from torch_onnx_legacy.source.dead_code import is_counting, needed_for
from torch_onnx_legacy.source.decomposition import Decompose
from torch_onnx_legacy.source.graph import (
    FROZEN_KINDS,
    IF,
    Block,
    Graph,
    Node,
    Scope,
    Var,
    reads,
    substitute,
    variables,
)
from torch_onnx_legacy.support.progress import progress_bar
from torch_onnx_legacy.tensors.dtypes import dtype_name
from torch_onnx_legacy.tensors.evaluation import SMALL_BYTES

_NEED_NO_GUARDS = ("number::", "frozen::", "cut::")


class Lowered(NamedTuple):
    specs: Sequence[InputSpec]
    inputs: list[Edge]
    outputs: list[Edge]
    findings: Findings
    guards: list[Guard]
    probes: dict[Var, Edge]
    """Further outputs, for those of the variables asked for that can be one."""
    g: GraphContext


def lower(
    graph: Graph,
    inputs: Sequence[InputSpec],
    options: Options,
    decompose: Decompose,
    caller: str,
    probes: Sequence[Var] = (),
) -> Lowered:
    with _lowering(graph, options, decompose, caller) as lowering:
        return lowering.run(inputs, probes)


def lower_past_refusals(
    graph: Graph, inputs: Sequence[InputSpec], options: Options, decompose: Decompose
) -> tuple[GraphContext, dict[Var, Any], set[Node]]:
    """The nodes that could be built, each variable's value, and the operators whose results only stand in."""
    with _lowering(graph, options, decompose, "") as lowering:
        return lowering.g, *lowering.survey(inputs)


@contextlib.contextmanager
def _lowering(graph: Graph, options: Options, decompose: Decompose, caller: str) -> Iterator["_Lowering"]:
    lowering = _Lowering(graph, options, decompose, caller)
    token = CURRENT.set(lowering.g)
    try:
        with lowering.g.undo:
            yield lowering
    finally:
        CURRENT.reset(token)


class _Lowering:
    def __init__(self, graph: Graph, options: Options, decompose: Decompose, caller: str) -> None:
        self.graph = graph
        self.g = GraphContext(options)
        self._fall_back = Fallback(self.g, decompose)
        self.findings = Findings(options.opset, caller)
        self._counters = NameCounters()
        self._values: dict[Var, Any] = {}
        self._guards = Guards(self.g)
        self._frozen = FrozenReads(self.g, self.findings, self._guards, self._values)
        self._check = HintCheck(self.g)
        self._stand_ins: set[Var] = set()  # Computed from the result of an operator that was refused.
        self._essential = needed_for(graph, graph.outputs)
        self._depth = 0  # Of blocks.
        self._last_read_by: dict[Node | None, list[Var]] = {}

    def run(self, specs: Sequence[InputSpec], probes: Sequence[Var]) -> Lowered:
        g, graph, findings = self.g, self.graph, self.findings
        try:
            inputs = self._inputs(specs)
            self._frozen.note_labels(specs, inputs)
            with progress_bar("Converting", len(graph.nodes), " operators") as advance:
                for node in graph.nodes:
                    self._lower(node)
                    if not probes:
                        self._forget_large_constants(node)
                    advance(1)
            g.scope, g.source, g.doc_string = Scope(), None, None
            outputs = self._guards.keep_alive(self._outputs(inputs))
            if not findings.unsupported:
                recovery.report_unfit(g, findings, inputs, outputs)
        except Refusal as refusal:
            if not findings.unsupported:
                name = "the model's inputs and outputs"
                since = refusal.since if refusal.since in supported_opsets(g.options.target) else None
                findings.unsupported[name, ""] = Unsupported(name, None, refusal.reason, since)
        if findings.unsupported:
            raise findings.unsupported_error()
        if (findings.frozen_data or findings.frozen_sizes) and not g.options.allow_frozen_values:
            raise findings.frozen_error()
        self._name_stored()
        return Lowered(specs, inputs, outputs, findings, [*self._guards.added.values()], self._probes(probes), g)

    def survey(self, specs: Sequence[InputSpec]) -> tuple[dict[Var, Any], set[Node]]:
        values: dict[Var, Any] = {}
        with contextlib.suppress(Refusal):
            self._frozen.note_labels(specs, self._inputs(specs))
        for node in self.graph.nodes:
            self._lower(node)
            values.update((var, self._values[var]) for var in node.outputs if var in self._values)
        return values, {var.producer for var in self._stand_ins if var.producer is not None}

    def _forget_large_constants(self, node: Node) -> None:
        """After their last use. A loop that fills a table makes a new one for each write."""
        for var in node.outputs:
            tensor = getattr(self._values.get(var), "const", None)
            if tensor is not None and tensor.untyped_storage().nbytes() > SMALL_BYTES:
                self._last_read_by.setdefault(self._last_readers.get(var, node), []).append(var)
        for var in self._last_read_by.pop(node, ()):
            del self._values[var]

    @functools.cached_property
    def _last_readers(self) -> dict[Var, Node | None]:
        readers: dict[Var, Node | None] = {var: node for node in self.graph.nodes for var in reads(node)}
        return readers | dict.fromkeys(variables(self.graph.outputs))

    def _probes(self, wanted: Sequence[Var]) -> dict[Var, Edge]:
        probes = {}
        for var in wanted:
            with contextlib.suppress(Refusal):
                if isinstance(value := self._values.get(var), (Value, Compound, *SCALAR_TYPES)):
                    edge = edges.leave(self.g, value)
                    if edge.value.has_rank:
                        probes[var] = edge._replace(value=self.g.unfolded("Identity", edge.value))
        return probes

    def _name_stored(self) -> None:
        """In the model's own order, and not in the order of use."""
        for order, (var, stored) in enumerate(self.graph.stored.items()):
            if (
                stored.name
                and (handle := getattr(self._values.get(var), "handle", None))
                and "order" not in handle.meta
            ):
                handle.meta["name"], handle.meta["order"] = stored.name, order

    def _value(self, var: Var) -> Any:
        if var not in self._values:
            if var.producer is not None:
                refuse(f"It needs a result of {var.producer.operator.name} for which that symbolic gives None.")
            self._values[var] = edges.load(self.g, self.graph.stored[var])
        return self._values[var]

    def _inputs(self, specs: Sequence[InputSpec]) -> list[Edge]:
        inputs = []
        for var, spec in zip(self.graph.inputs, specs):
            edge, self._values[var] = edges.enter(self.g, var, spec)
            inputs.append(edge)
        return inputs

    def _outputs(self, inputs: list[Edge]) -> list[Edge]:
        """Each is the result of a node of its own, since each needs a name of its own."""
        g, outputs, taken = self.g, [], set()
        for edge in inputs:
            require_onnx_dtype(edge.value.dtype)
            g.check_dtype(edge.value.dtype)
            if (target := g.options.target) and (kind := dtype_name(edge.value.dtype)) in target.missing_dtypes:
                refuse(f"An input is {kind}, which {target.name} lacks. Give the example another dtype.")
        for result in substitute(self.graph.outputs, self._value):
            edge = edges.leave(g, result)
            if edge.value.dtype is None:
                refuse("An output comes from a custom operator, and has no dtype. Give it one with setType.")
            if (handle := g.handle(edge.value)).producer is None or handle in taken:
                edge = edge._replace(value=g.unfolded("Identity", edge.value))
            taken.add(edge.value.handle)
            outputs.append(edge)
        return outputs

    def _enter(self, node: Node) -> None:
        """The nodes that are built from now on come from this one."""
        self.g.scope, self.g.source = node.scope, node
        if self.g.options.doc_strings:
            self.g.doc_string = self.findings.line(node).encode(errors="backslashreplace").decode()

    def _lower(self, node: Node) -> None:
        args: list[Any] = []
        is_essential = node in self._essential
        self._enter(node)
        self.g.assumptions.clear()
        is_doubtful = bool(self._stand_ins) and not self._stand_ins.isdisjoint(variables(node.args))
        try:
            args = self._arguments(node)
            if (kind := FROZEN_KINDS.get(node.operator)) is not None:
                is_essential = True
                self._frozen.note_read(node, kind, args[0], self._depth > 0)
                results: Sequence[Any] = args[1:]
            elif node.blocks:
                try:
                    results = self._control(node, args)
                finally:
                    is_doubtful = not self._stand_ins.isdisjoint(reads(node))
                if not is_doubtful:
                    self._check(node, results, self._depth > 0)
            else:
                if is_essential:
                    for op_type in self._counters.taken_before(node, args):
                        self.g.take_name(op_type)
                results = lower_node(self.g, node, args, self._fall_back)
                if self.g.assumptions and (is_essential or is_counting(node)):
                    count = len(self._guards.added)
                    self._frozen.note_assumptions(node, self._depth > 0)
                    if len(self._guards.added) > count:  # Again, so that the guard fails before the node does.
                        results = lower_node(self.g, node, args := self._arguments(node), self._fall_back)
                if not is_doubtful:
                    self._check(node, results, self._depth > 0)
                if is_essential:
                    self._frozen.note_tables(node, results[0] if results else None)
        except Warning:
            raise  # The user has asked for warnings as errors.
        except Exception as error:
            if is_essential and (not is_doubtful or (isinstance(error, Refusal) and recovery.stands_alone(node))):
                recovery.report(self.g, self.findings, node, error, functools.partial(self._retry, node, args))
            results, is_doubtful = [recovery.stand_in(self.g, output, origin_of(args)) for output in node.outputs], True
        if is_doubtful:
            self._stand_ins.update(node.outputs)
        for output, result in zip(node.outputs, results):
            if result is not MISSING:
                self._values[output] = result

    def _arguments(self, node: Node) -> list[Any]:
        if self._guards.added and not self._depth and not node.operator.name.startswith(_NEED_NO_GUARDS):
            self._guards.hold_back(reads(node), self._values, node.outputs)
        return substitute(node.args, self._value)

    def _retry(self, node: Node, args: list[Any]) -> None:
        self._check(node, lower_node(self.g, node, args, self._fall_back), self._depth > 0)

    def _control(self, node: Node, args: list[Any]) -> list[Any]:
        from torch_onnx_legacy.lowering import control_flow

        # Stored tensors are loaded out here, where every block sees them.
        outer = [self._value(var) for var in reads(node) if var in self._values or var in self.graph.stored]
        origin = max(origin_of(outer), Origin.SIZE)
        blocks = [functools.partial(self._block, node, block) for block in node.blocks]
        if node.operator is IF:
            return control_flow.conditional(self.g, args[0], blocks[0], blocks[1], origin)
        start = self.findings.snapshot()
        self._stand_ins.difference_update(carried := node.blocks[0].inputs[1:])
        self._stand_ins.update(var for var, first in zip(carried, node.args[2:]) if first in self._stand_ins)

        def body(*inputs: Any) -> list[Any]:
            self.findings.rewind(start)  # An earlier attempt assumed sizes that turned out to change.
            return blocks[0](*inputs)

        return control_flow.loop(self.g, args[0], args[1], args[2:], body, origin)

    def _block(self, owner: Node, block: Block, *inputs: Any) -> list[Any]:
        self._values.update(zip(block.inputs, inputs))
        self._stand_ins.difference_update(var for node in block.nodes for var in node.outputs)
        self._depth += 1
        try:
            for node in block.nodes:
                self._lower(node)
        finally:
            self._depth -= 1
            self._enter(owner)
        return substitute(block.outputs, self._value)
