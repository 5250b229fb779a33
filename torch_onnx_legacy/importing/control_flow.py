"""Builds a file's `If`, `Loop` and `Scan`. A condition that is known picks its branch, and a loop that the file may not
have is unrolled if its number of trips is known."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size, Symbol
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.importing.containers import (
    Container,
    Items,
    in_graph,
    is_container,
    of_type,
    renamed,
    sizes_of,
    type_of,
)
from torch_onnx_legacy.lowering.subgraph_types import is_outer
from torch_onnx_legacy.passes.dead_nodes import live_nodes
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import TO_ONNX

_MOST_TRIPS = 1024
_CARRIED_SINCE = {"sequence_type": 13, "optional_type": 16}


class Body(NamedTuple):
    proto: onnx.GraphProto
    build: Callable[[Sequence[Any]], list[Any]]
    """Builds its nodes on these inputs, and gives its outputs."""


class _Form(NamedTuple):
    """What is known of a value that enters or leaves a subgraph."""

    kind: onnx.TypeProto
    shape: tuple[Size | None, ...] | None = None

    @classmethod
    def of(cls, x: Any, newest: Symbol) -> "_Form":
        """A size that arose after `newest` means nothing outside the subgraph."""
        if is_container(x) or not x.has_rank:
            return cls(_without_sizes(type_of(x)))
        return cls(_without_sizes(type_of(x)), tuple(size if is_outer(size, newest) else None for size in x.shape))

    def join(self, other: "_Form") -> "_Form":
        kind = other.kind if other.kind.HasField("optional_type") or not self.kind.ByteSize() else self.kind
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return _Form(kind)
        return _Form(kind, tuple(a if a == b else None for a, b in zip(self.shape, other.shape)))

    def stacked(self, length: Size | None, axis: int = 0) -> "_Form":
        if self.shape is None:
            return self
        axis %= len(self.shape) + 1
        return _Form(self.kind, (*self.shape[:axis], length, *self.shape[axis:]))

    def value(self, g: Builder, handle: ir.Value) -> Value:
        value = of_type(g, self.kind, handle)
        return value if self.shape is None else g.assume_shape(value, self.shape)

    def describe(self, handle: ir.Value) -> None:
        if self.kind.HasField("tensor_type"):
            handle.dtype = self.kind.tensor_type.elem_type
            handle.shape = None if self.shape is None else [x if isinstance(x, int) else None for x in self.shape]
        elif self.kind.ByteSize():
            handle.type = self.kind


def _without_sizes(kind: onnx.TypeProto) -> onnx.TypeProto:
    inner = copied = onnx.TypeProto.FromString(kind.SerializeToString())
    while (field := inner.WhichOneof("value")) in _CARRIED_SINCE:
        inner = getattr(inner, field).elem_type
    if field == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return copied


def _subgraph(g: Builder, body: Body, given: Sequence[_Form], newest: Symbol) -> tuple[ir.Graph, list[_Form]]:
    """The graph, and the forms of its outputs."""
    nodes: list[ir.Node] = []
    with g.subgraph(nodes):
        inputs = [ir.Value(meta={"name": declared.name}) for declared in body.proto.input]
        results = [
            in_graph(g, x) for x in body.build([form.value(g, x) for form, x in zip(given, inputs, strict=True)])
        ]
        forms, outputs = [_Form.of(x, newest) for x in results], []
        for x, declared in zip(results, body.proto.output):
            # Each output must come from a node of this subgraph, and have a name of its own.
            is_own = x.handle is not None and x.handle.producer in nodes and x.handle not in outputs
            outputs.append(g.handle(x if is_own else renamed(g, x)))
            outputs[-1].meta.setdefault("name", declared.name)
    for form, handle in zip([*given, *forms], [*inputs, *outputs]):
        form.describe(handle)
    return ir.Graph(inputs, outputs, live_nodes(nodes, outputs), body.proto.name or "body"), forms


def of_unknown_operator(g: Builder, body: Body) -> ir.Graph:
    """Only the file knows the types of its inputs."""
    newest = g.store.symbol()
    given = [_Form.of(of_type(g, declared.type, ir.Value()), newest) for declared in body.proto.input]
    return _subgraph(g, body, given, newest)[0]


def _is_carried(g: Builder, kind: onnx.TypeProto) -> bool:
    return g.opset >= _CARRIED_SINCE.get(kind.WhichOneof("value") or "", 0)


def _emit(
    g: Builder, op_type: str, inputs: Sequence[Any], graphs: Mapping[str, ir.Graph], forms: Sequence[_Form], **more: Any
) -> list[Value]:
    g.require_operator(op_type, "What it runs depends on the inputs")
    if not all(_is_carried(g, form.kind) for form in forms):
        refuse(f"At this opset, {op_type} gives no sequence and no optional.")
    if (schema := schema_at(op_type, g.opset)) and len(inputs) < schema.onnx_schema.min_input:
        refuse(f"At this opset, {op_type} must carry a value from trip to trip.")
    handles = [None if x is None else g.handle(in_graph(g, x)) for x in inputs]
    attributes = [ir.Attr(name, ir.AttributeType.GRAPH, graph) for name, graph in graphs.items()]
    g.append(node := ir.Node("", op_type, handles, [*attributes, *attrs.to_ir(more)], len(forms)))
    return [form.value(g, handle) for form, handle in zip(forms, node.outputs)]


def _conditional(g: Builder, condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Any]:
    if condition.const is not None:
        return (then_branch if condition.const.item() else else_branch).build([])
    newest = g.store.symbol()
    (first, a), (second, b) = (_subgraph(g, body, [], newest) for body in (then_branch, else_branch))
    if g.opset < 11 and [x.shape for x in first.outputs] != [x.shape for x in second.outputs]:
        refuse("Its branches give tensors of different shapes.")
    forms = [one.join(other) for one, other in zip(a, b, strict=True)]
    return _emit(g, "If", [condition], {"then_branch": first, "else_branch": second}, forms)


def _settled(
    g: Builder, body: Body, before: list[_Form], carried: Sequence[Any], after: list[_Form], first_output: int
) -> tuple[ir.Graph, list[_Form]]:
    """The body is built again for as long as it shows that a size of a carried value changes from trip to trip."""
    newest = g.store.symbol()
    known = [_Form.of(x, newest) for x in carried]
    while True:
        graph, forms = _subgraph(g, body, [*before, *known, *after], newest)
        wider = [old.join(new) for old, new in zip(known, forms[first_output:])]
        if wider == known:
            return graph, [*known, *forms[first_output + len(known) :]]
        live_nodes(list(graph), [])
        known = wider


def _loop(g: Builder, trips: Any = None, condition: Any = None, *carried: Any, body: Body) -> Sequence[Any]:
    # The runtime gives the trip's number and the condition the rank that the body declares.
    counters = [
        _Form(onnx.helper.make_tensor_type_proto(TO_ONNX[dtype], None), (1,) * len(sizes_of(declared.type) or ()))
        for dtype, declared in zip((torch.int64, torch.bool), body.proto.input)
    ]
    may_stay = g.has("Loop") and all(_is_carried(g, type_of(x)) for x in carried)
    if not may_stay and (results := _unrolled_loop(g, trips, condition, list(carried), body, counters)) is not None:
        return results
    graph, forms = _settled(g, body, counters, carried, [], 1)
    forms[len(carried) :] = [form.stacked(None) for form in forms[len(carried) :]]
    return _emit(g, "Loop", [trips, condition, *carried], {"body": graph}, forms)


def _unrolled_loop(
    g: Builder, trips: Any, condition: Any, carried: list[Any], body: Body, counters: Sequence[_Form]
) -> Any:
    if trips is None or trips.const is None or not 0 < trips.const.item() <= _MOST_TRIPS:
        return None
    rows: list[Sequence[Value]] = []
    for trip in range(trips.const.item()):
        if condition is not None and condition.const is None:
            return None
        if condition is not None and not condition.const.item():
            break
        own = [g.constant(torch.full(form.shape, x)) for form, x in zip(counters, (trip, True))]  # type: ignore[arg-type]
        goes_on, *results = body.build([*own, *carried])
        condition, carried = None if condition is None else goes_on, results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(g.stack(column, 0) for column in zip(*rows))] if rows else None


def _scan(g: Builder, *inputs: Value, body: Body, num_scan_inputs: int, **given: Any) -> Sequence[Any]:
    states, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    counts = {"input": num_scan_inputs, "output": len(body.proto.output) - len(states)}
    axes, directions, result_axes, result_directions = (
        given.get(f"scan_{side}_{name}") or [0] * counts[side] for side in counts for name in ("axes", "directions")
    )
    axes = [axis % x.rank for axis, x in zip(axes, scanned)]
    length = scanned[0].shape[axes[0]]
    if (not g.has("Scan") or g.opset < 9) and isinstance(length, int) and 0 < length <= _MOST_TRIPS:
        rows: list[Sequence[Value]] = []
        for trip in range(length):
            slices = [
                g.gather(x, axis, -1 - trip if back else trip) for x, axis, back in zip(scanned, axes, directions)
            ]
            results = body.build([*states, *slices])
            states, rows = results[: len(states)], [*rows, results[len(states) :]]
        columns = zip(zip(*rows), result_axes, result_directions)
        return [*states, *(g.stack(column[::-1] if back else column, axis) for column, axis, back in columns)]
    if g.opset < 9:
        refuse("Its number of steps is known only at run time, and this opset's Scan has another form.")
    slices_ = [
        _Form(_without_sizes(type_of(x)), x.shape[:axis] + x.shape[axis + 1 :]) for x, axis in zip(scanned, axes)
    ]
    graph, forms = _settled(g, body, [], states, slices_, 0)
    stacks = [form.stacked(length, axis) for form, axis in zip(forms[len(states) :], result_axes)]
    result_axes = [axis % len(form.shape) if form.shape else axis for form, axis in zip(stacks, result_axes)]
    given |= {"scan_input_axes": tuple(axes), "scan_output_axes": tuple(result_axes)}
    given = {name: own for name, own in given.items() if any(own)}
    return _emit(
        g, "Scan", inputs, {"body": graph}, [*forms[: len(states)], *stacks], num_scan_inputs=num_scan_inputs, **given
    )


def _map(g: Builder, *inputs: Any, body: Body) -> Sequence[Any] | None:
    """Over a sequence of an unknown length it is left to its definition, which is a Loop."""
    if any(isinstance(x, Container) for x in inputs) or not inputs[0].tensors:
        return None
    count = len(inputs[0].tensors)
    rows = [body.build([x.tensors[index] if isinstance(x, Items) else x for x in inputs]) for index in range(count)]
    return [Items(column, column[0].dtype) for column in zip(*rows)]


BUILDERS: dict[str, Callable[..., Sequence[Any] | None]] = {
    "If": _conditional,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _map,
}
