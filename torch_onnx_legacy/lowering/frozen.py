"""Decides what becomes of each thing that Python code read from the example, and that the graph takes for granted.

- It is the same for all inputs: nothing.
- It follows a dynamic size, as in `if n > 512`: a guard, which stops the file on the other side.
- It allows an axis only one size, as `range(n)` does, or it follows an input's values: an error.

With `allow_frozen_values=True` the last two are a warning.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Number, Origin, Value, origin_of
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.edges import Edge, InputSpec
from torch_onnx_legacy.lowering.findings import Findings, describe_axes
from torch_onnx_legacy.lowering.guards import Guards
from torch_onnx_legacy.source.graph import Frozen, Node, Var

_BROADCASTING = frozenset(("Add", "Sub", "Mul", "Div", "Where", "And", "Or", "Max", "Min", "Less", "Greater", "Equal"))
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_SIGNS = dict(
    zip("eq ne lt ge gt le add sub mul truediv floordiv mod pow".split(), "== != < >= > <= + - * / // % **".split())
)
_SIGNS |= {"and": "and", "or": "or"}
_MOST_LABEL_GUARDS = 8  # A decoder's cache would need hundreds, which cost each token more than their names are worth.


class _Axis(NamedTuple):
    tensor: Value
    axis: int
    text: str

    @property
    def size(self) -> Size:
        return self.tensor.shape[self.axis]


class FrozenReads:
    def __init__(self, g: GraphContext, findings: Findings, guards: Guards, values: Mapping[Var, Any]) -> None:
        self._g, self._findings, self._guards, self._values = g, findings, guards, values

    def note_read(self, node: Node, kind: Frozen, arg: Any, is_in_block: bool) -> None:
        """In a block a size counts as data, since it may change from trip to trip even for the example."""
        origin = origin_of(arg)
        if kind is Frozen.STRUCTURE and origin is not Origin.CONSTANT:
            axes = _axes(arg) if origin is Origin.SIZE else ()
            refuse(node.args[1] + (f" It would be fixed if {describe_axes(axes)} were static." if axes else ""))
        has_words = kind is Frozen.BRANCH and isinstance(node.args[-1], str)
        what = f"{node.args[-1]} It depends on" if has_words else kind.value
        if origin is Origin.DATA or (origin is Origin.SIZE and is_in_block):
            self._findings.frozen_data.setdefault(self._findings.line(node), f"{what} the values of an input")
        elif origin is Origin.SIZE and kind is Frozen.BRANCH and not isinstance(arg, list):
            self._branch(node, what, node.args[0], node.args[1])
        elif origin is Origin.SIZE:
            read = node.args[0] if isinstance(node.args[0], list) else [node.args[0]]
            for var, value in zip(read, arg if isinstance(arg, list) else [arg]):
                if kind is Frozen.LAYOUT and isinstance(value, Number):
                    self._branch(node, what, var, var.number)
                elif kind is Frozen.NUMBER and isinstance(value, Dim) and var.number is not None:
                    self._compare(node, what, value, "eq", var.number)
                elif origin_of(value) is Origin.SIZE:
                    self._freeze(node, what, value)

    def note_assumptions(self, node: Node, is_in_block: bool) -> None:
        """Those that the node's symbolic has made, with `g.decide`."""
        for size, value, outcome, what, name in self._g.assumptions:
            if is_in_block:
                self._freeze(node, f"{what}, and so depends on", size)
            else:
                self._compare(node, f"{what}, and so depends on", size, "eq" if outcome else "ne", value, name)

    def note_labels(self, specs: Sequence[InputSpec], inputs: Sequence[Edge]) -> None:
        """Axes of one name must be equal: ONNX Runtime's optimizer would give one the other's size."""
        g, pairs = self._g, []
        first: dict[str, _Axis] = {}
        for spec, edge in zip(specs, inputs) if not g.options.allow_frozen_values else ():
            for axis, label in spec.dynamic_axes.items():
                here = _Axis(edge.value, axis, f"{label} of {spec.name}[{axis}]")
                if (there := first.setdefault(label, here)).size != here.size:
                    pairs.append((there, here))
        if len(pairs) > _MOST_LABEL_GUARDS:
            self._guards.add(self._all_equal(pairs), True, "axes of one name have one size", None)
            return
        for there, here in pairs:
            condition = g.tensor(g.call("number::eq", there.size, here.size))
            self._guards.add(condition, True, f"{there.text} == {here.text}", None)

    def _all_equal(self, pairs: Sequence[tuple[_Axis, _Axis]]) -> Value:
        """With one node for each input, where a guard for each pair would take six."""
        g, tensors = self._g, list(dict.fromkeys(axis.tensor for pair in pairs for axis in pair))
        starts = dict(zip(tensors, itertools.accumulate((x.rank for x in tensors), initial=0)))
        sizes = g.plain("Concat", *(g.plain("Shape", x) for x in tensors), axis=0)
        places = (g.constant([starts[axis.tensor] + axis.axis for axis in side]) for side in zip(*pairs))
        same = g.plain("Equal", *(g.plain("Gather", sizes, indices, axis=0) for indices in places))
        return g.reduce("ReduceMin", g.cast(same, torch.float32)) > 0

    def note_tables(self, node: Node, result: Any) -> None:
        """A constant that spans a dynamic axis was most likely made for one size, in an earlier call."""
        if not isinstance(result, Value) or result.producer is None or result.producer.op_type not in _BROADCASTING:
            return
        operands = [x for x in result.producer.inputs if x is not None and x.has_rank]
        for table in operands:
            for other in operands if table.origin <= Origin.BUFFER else ():
                for fixed, size in zip(reversed(table.shape), reversed(other.shape)):
                    if fixed != 1 and isinstance(size, Dim) and (axes := _axes(size)) and _is_plain(size):
                        what = f"pairs {describe_axes(axes)} with a stored tensor of the fixed size {fixed}"
                        self._findings.narrow_axes.setdefault(self._findings.line(node), what)

    def _branch(self, node: Node, what: str, var: Var, outcome: bool) -> None:
        value = self._values[var]
        name = var.producer.operator.name.removeprefix("number::") if var.producer else ""
        if isinstance(value, Dim):
            return self._compare(node, what, value, "ne" if outcome else "eq", 0)
        if var.producer and name in _OPPOSITES:
            a, b = (self._values[x] if isinstance(x, Var) else x for x in var.producer.args)
            if isinstance(a, (int, Dim)) and isinstance(b, (int, Dim)):
                texts = [self._text(x) for x in var.producer.args]
                return self._compare(node, what, a, name if outcome else _OPPOSITES[name], b, *texts)
        text = self._text(var)
        self._guard(node, what, value, outcome, text if outcome else f"not ({text})")

    def _compare(self, node: Node, what: str, a: Size, name: str, b: Size, left: str = "", right: str = "") -> None:
        if name == "eq" and _pins(a - b):
            self._freeze(node, what, [a, b])
        elif (condition := self._g.call(f"number::{name}", a, b)) is not True:
            self._guard(node, what, condition, True, f"{left or _label(a)} {_SIGNS[name]} {right or _label(b)}")

    def _guard(self, node: Node, what: str, condition: Any, outcome: bool, text: str) -> None:
        findings = self._findings
        if self._g.options.allow_frozen_values:
            return self._freeze(node, what, condition)
        findings.guarded.setdefault(line := findings.line(node), f"{what} {describe_axes(_axes(condition))}")
        self._guards.add(self._g.tensor(condition, torch.bool), outcome, text, findings.location(line))

    def _freeze(self, node: Node, what: str, value: Any) -> None:
        self._findings.frozen_sizes.setdefault(self._findings.line(node), f"{what} {describe_axes(_axes(value))}")

    def _text(self, arg: Any, depth: int = 4) -> str:
        """A number as the model computes it from the axes' names, such as `length % 8`."""
        value = self._values.get(arg) if isinstance(arg, Var) else arg
        node = arg.producer if isinstance(arg, Var) and arg.number is not None else None
        name = node.operator.name.removeprefix("number::") if node else ""
        if isinstance(value, (int, float)):
            return str(value)
        if node is None or not depth or name in ("size", "numel", "item"):
            return _label(value) if isinstance(value, Dim) else "a number from sizes"
        parts = [self._text(x, depth - 1) for x in node.args]
        if name not in _SIGNS:
            return f"{name}({', '.join(parts)})"
        return f" {_SIGNS[name]} ".join(f"({part})" if " " in part else part for part in parts)


def _label(size: Size) -> str:
    return dims.label(size) or "size"


def _pins(difference: Size) -> bool:
    """Whether it follows one size, and is 0 for no more than one value of that."""
    leaves = dims.leaves_of(difference)
    if len(leaves) != 1 or any(axis.startswith("the argument") for axis in leaves[0].axes):
        return False
    seen = leaves[0].example or 0
    sizes = {*range(9), seen, seen + 1, seen + 2, max(seen - 1, 0), 2 * seen, 3 * seen}
    return sum(dims.evaluate(difference, {leaves[0]: size}) == 0 for size in sizes) <= 1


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
