"""Builds `If` and `Loop` nodes from functions that build their subgraphs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Symbol
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Number, Origin, Value, origin_of
from torch_onnx_legacy.lowering import subgraph_types
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.subgraph_types import Form, Parts, Port
from torch_onnx_legacy.lowering.tensor_lists import SequenceValue, describe, renamed
from torch_onnx_legacy.passes.dead_nodes import live_nodes

Build = Callable[..., list[Any]]

_UNEQUAL_BRANCHES_SINCE = 11
_ITERATION = Form(int, (Port(torch.int64, ()),), is_natural=True)
_CONDITION = Form(bool, (Port(torch.bool, ()),))


@dataclasses.dataclass
class _Subgraph:
    nodes: list[ir.Node]
    inputs: list[Value]
    results: list[Any]
    parts: list[Parts]


def conditional(g: GraphContext, condition: Any, then: Build, otherwise: Build, origin: Origin) -> list[Any]:
    """The results of `then()` if the condition holds, else those of `otherwise()`."""
    condition = _truth(g, condition)
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    newest = g.store.symbol()
    first, second = branches = [_build(g, build, [], origin, newest) for build in (then, otherwise)]
    varying = [index for index, pair in enumerate(zip(first.results, second.results)) if not _same(*pair, newest)]
    merged = [_merged(g, first.parts[index].form, second.parts[index].form) for index in varying]
    # Before that opset, the runtime takes a static size that it finds in one branch for the other's too.
    unknown = g.as_size(g.tensor(condition, torch.int64)) if g.opset < _UNEQUAL_BRANCHES_SINCE else 0
    graphs = {
        name: _finish(g, name, branch, [], [branch.parts[index] for index in varying], merged, unknown)
        for name, branch in zip(("then_branch", "else_branch"), branches)
    }
    origin = max(origin, origin_of([first.results, second.results]))
    outputs = dict(zip(varying, _emit(g, "If", [g.tensor(condition)], graphs, merged, origin)))
    return [outputs.get(index, result) for index, result in enumerate(first.results)]


def loop(g: GraphContext, trips: Any, condition: Any, carried: Sequence[Any], body: Build, origin: Origin) -> list[Any]:
    """The carried values after the last trip, then the scanned ones, stacked.

    `body` takes (iteration, *carried) and gives (condition, *carried, *scanned). It is built again for as long as
    it shows that a size which it was given changes from trip to trip.
    """
    condition, trips = _truth(g, condition), g.as_size(trips) if isinstance(trips, Value) else trips
    newest, count = g.store.symbol(), len(carried)
    initial = [subgraph_types.take_apart(g, value, newest) for value in carried]
    known = [parts.form for parts in initial]

    def trip(iteration: Any, _: Any, *values: Any) -> list[Any]:
        goes_on, *results = body(iteration, *values)
        return [_truth(g, goes_on), *results]

    while True:
        built = _build(g, trip, [_ITERATION, _CONDITION, *known], origin, newest)
        what = "The loop starts with {} and replaces it with {}"
        wider = [subgraph_types.join(form, parts.form, what) for form, parts in zip(known, built.parts[1:])]
        if wider == known:
            break
        live_nodes(built.nodes, [])
        known = wider
    is_counted = trips is not None and condition is True and built.results[0] is True
    length = dims.maximum(trips, 0) if is_counted else None
    scanned = [parts.form for parts in built.parts[1 + count :]]
    graph = _finish(g, "body", built, [_ITERATION, _CONDITION, *known], built.parts, [_CONDITION, *known, *scanned])
    inputs = [None if trips is None else g.tensor(trips, torch.int64), g.tensor(condition)]
    inputs += [
        tensor for parts, form in zip(initial, known) if form for tensor in subgraph_types.fitted(g, parts, form)
    ]
    stacked = [_stacked(form, length) for form in scanned]
    results = _emit(g, "Loop", inputs, {"body": graph}, [*known, *stacked], max(origin, origin_of(built.results)))
    return results[:count] + [_sized_when_empty(g, *pair) for pair in zip(results[count:], stacked)]


def _truth(g: GraphContext, condition: Any) -> bool | Number:
    if not isinstance(condition, (Value, Number, Dim)):
        return bool(condition)
    return g.as_scalar(g.tensor(condition, torch.bool))  # type: ignore[return-value]


def _same(a: Any, b: Any, newest: Symbol) -> bool:
    """Whether two branches give one value, which they then have from outside."""
    if isinstance(a, Dim):
        return a == b and subgraph_types.is_outer(a, newest)
    return a is b or (isinstance(a, (int, float, Number)) and type(a) is type(b) and a == b and str(a) == str(b))


def _merged(g: GraphContext, a: Form | None, b: Form | None) -> Form | None:
    form = subgraph_types.join(a, b, "One branch gives {} and the other {}")
    if a and b and g.opset < _UNEQUAL_BRANCHES_SINCE and [p.shape for p in a.ports] != [p.shape for p in b.ports]:
        refuse("Its branches give tensors of different shapes.", since=_UNEQUAL_BRANCHES_SINCE)
    return form


def _stacked(form: Form | None, length: dims.Size | None) -> Form:
    if form is None or form.kind is subgraph_types.Quantized:
        refuse("A loop can stack only plain tensors and numbers.")
    ports = tuple(Port(port.dtype, (length, *port.shape)) for port in form.ports)
    return Form(form.kind if len(ports) > 1 else Value, ports)


def _sized_when_empty(g: GraphContext, stack: Any, form: Form) -> Any:
    """After no trip at all, the runtime knows only the static sizes of what it would have stacked."""
    shape = form.ports[0].shape[1:]
    if form.kind is not Value or None in shape or dims.is_static(shape) or dims.at_least(stack.shape[0], 1):
        return stack
    return g.reshape(g.flatten(stack), stack.shape)


def _build(g: GraphContext, build: Build, given: Sequence[Form | None], origin: Origin, newest: Symbol) -> _Subgraph:
    nodes: list[ir.Node] = []
    with g.subgraph(nodes):
        inputs = [_value(g, port, ir.Value(), origin) for port in _ports(given)]
        pending = iter(inputs)
        results = build(*(subgraph_types.put_together(g, form, pending) for form in given))
        return _Subgraph(nodes, inputs, results, [subgraph_types.take_apart(g, result, newest) for result in results])


def _ports(described: Sequence[Form | None]) -> list[Port]:
    return [port for form in described if form for port in form.ports]


def _value(g: GraphContext, port: Port, handle: ir.Value, origin: Origin) -> Value:
    value = (SequenceValue if port.is_sequence else Value)(g, port.dtype, None, origin)
    value.handle = handle
    return value


def _finish(
    g: GraphContext,
    name: str,
    built: _Subgraph,
    given: Sequence[Form | None],
    results: Sequence[Parts],
    wanted: Sequence[Form | None],
    unknown: dims.Size = 0,
) -> ir.Graph:
    outputs: list[ir.Value] = []
    with g.subgraph(built.nodes):
        tensors = [
            x for parts, form in zip(results, wanted) if form for x in subgraph_types.fitted(g, parts, form, unknown)
        ]
        own = set(built.nodes)
        for tensor in tensors:
            # Each output must come from a node of this subgraph, and have a name of its own.
            if tensor.handle is None or tensor.handle.producer not in own or tensor.handle in outputs:
                tensor = renamed(g, tensor)
            outputs.append(g.handle(tensor))
    inputs = [g.handle(value) for value in built.inputs]
    for handle, port in zip([*inputs, *outputs], _ports([*given, *wanted])):
        describe(handle, *port)
    return ir.Graph(inputs, outputs, live_nodes(built.nodes, outputs), name)


def _emit(
    g: GraphContext,
    op_type: str,
    inputs: Sequence[Value | None],
    graphs: dict[str, ir.Graph],
    results: Sequence[Form | None],
    origin: Origin,
) -> list[Any]:
    if ports := _ports(results):
        g.require_operator(op_type, "What it runs depends on the inputs")
    for port in ports:
        g.check_dtype(port.dtype)
    handles = [None if value is None else g.handle(value) for value in inputs]
    blocks = [ir.Attr(name, ir.AttributeType.GRAPH, graph) for name, graph in graphs.items()]
    node = ir.Node("", op_type, handles, blocks, len(ports))
    g.append(node)
    tensors = iter([_value(g, port, handle, origin) for port, handle in zip(ports, node.outputs)])
    return [subgraph_types.put_together(g, form, tensors) for form in results]
