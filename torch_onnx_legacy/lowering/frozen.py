"""Tells which of the values that Python code read can change with the inputs."""

from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Number, Origin, Value, origin_of
from torch_onnx_legacy.lowering.findings import Findings, describe_axes
from torch_onnx_legacy.source.graph import Frozen, Node

_BROADCASTING = frozenset(("Add", "Sub", "Mul", "Div", "Where", "And", "Or", "Max", "Min", "Less", "Greater", "Equal"))


def note_read(findings: Findings, node: Node, kind: Frozen, arg: Any, is_in_block: bool) -> None:
    """In a block a size counts as data, since it may change from trip to trip even for the example."""
    origin = origin_of(arg)
    if kind is Frozen.STRUCTURE and origin is not Origin.CONSTANT:
        axes = _axes(arg) if origin is Origin.SIZE else ()
        refuse(node.args[1] + (f" It would be fixed if {describe_axes(axes)} were static." if axes else ""))
    what = (
        f"{node.args[1]} It depends on" if kind is Frozen.BRANCH and node.args[1:] and not node.outputs else kind.value
    )
    if origin is Origin.DATA or (origin is Origin.SIZE and is_in_block):
        findings.frozen_data.setdefault(findings.line(node), f"{what} the values of an input")
    elif origin is Origin.SIZE:
        findings.frozen_sizes.setdefault(findings.line(node), f"{what} {describe_axes(_axes(arg))}")


def note_assumptions(findings: Findings, node: Node, assumptions: list[tuple[dims.Size, str]]) -> None:
    for size, what in assumptions:
        findings.frozen_sizes.setdefault(findings.line(node), f"{what}, and so depends on {describe_axes(_axes(size))}")


def note_tables(findings: Findings, node: Node, result: Any) -> None:
    """A constant that spans a dynamic axis was most likely made for one size, in an earlier call."""
    if not isinstance(result, Value) or result.producer is None or result.producer.op_type not in _BROADCASTING:
        return
    operands = [x for x in result.producer.inputs if x is not None and x.has_rank]
    for table in operands:
        if table.origin > Origin.BUFFER:
            continue
        for other in operands:
            for fixed, size in zip(reversed(table.shape), reversed(other.shape)):
                if fixed != 1 and isinstance(size, Dim) and (axes := _axes(size)) and _is_plain(size):
                    what = f"pairs {describe_axes(axes)} with a stored tensor of the fixed size {fixed}"
                    findings.frozen_sizes.setdefault(findings.line(node), what)


def _is_plain(size: Dim) -> bool:
    """False for the quotient that a reshape's -1 stands for, which may be the same number at every size."""
    return not any(s.kind == "floordiv" and isinstance(s.operands[1], Dim) for s in dims.symbols_of(size))


def _axes(arg: Any) -> set[str]:
    axes: set[str] = set()
    seen: set[int] = set()
    pending = [arg]
    while pending:
        item = pending.pop()
        if isinstance(item, Dim):
            axes.update(axis for symbol in dims.symbols_of(item) for axis in symbol.axes)
        elif isinstance(item, (list, tuple)):
            pending += item
        elif isinstance(item, Number):
            pending.append(item.value)
        elif isinstance(item, Value) and id(item) not in seen:
            seen.add(id(item))
            pending += item.contents or (item.producer.inputs if item.producer else ())
    return axes
