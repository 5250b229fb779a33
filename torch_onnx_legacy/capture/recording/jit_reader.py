"""Reads the tracer's TorchScript graph into a source graph, node by node while the trace is still running.

So the patches can tell at any moment whether a 0-d tensor is really a size, and no node that Python code read has
been removed as dead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture import quantized, synonyms
from torch_onnx_legacy.capture.recording import arithmetic
from torch_onnx_legacy.capture.schemas import decode_enums, operator_of_node
from torch_onnx_legacy.source import graph, numbers
from torch_onnx_legacy.source.graph import Graph, Node, Operator, Scope, Stored, TensorHint, Var
from torch_onnx_legacy.source.location import LONGEST_STACK

_TO_NUMBER = ("aten::Int", "aten::IntImplicit", "aten::ScalarImplicit", "aten::Float", "aten::Bool")
# The tracer inserts these out of order, so they are read when something uses them.
_ON_DEMAND = frozenset(
    (*_TO_NUMBER, "prim::Constant", "prim::ListConstruct", "prim::NumToTensor", "prim::ListUnpack", "prim::PythonOp")
) | {"prim::TupleUnpack", "prim::TracedAttr"}


class JitReader:
    def __init__(self, jit_graph: Any, read_attribute: Callable[[str], Any]) -> None:
        self.graph = Graph()
        self.scope = Scope()
        """The module call that the nodes not yet read belong to."""
        self._from_inputs: set[Var] = set()
        self._unseen: list[Node] = []  # Those that `from_inputs` has yet to look at. Most traces never ask.
        self.on_reading: dict[Any, Callable[[Node], None]] = {}
        """By a node of the tracer's, what to call with ours once that has been appended."""
        self.jit = jit_graph
        self._read_attribute = read_attribute
        self._end = jit_graph.return_node()
        self._last: Any = jit_graph.param_node()
        self.args: dict[Any, Any] = {}
        """What the tracer's values stand for. While a value's Python object lives, PyTorch gives no other for it."""
        self._function_results: dict[Any, Sequence[Any]] = {}
        self._stacks: dict[str, str] = {}

    @property
    def from_inputs(self) -> set[Var]:
        """Variables that depend on the elements of an input, and not only on sizes."""
        found = self._from_inputs
        for node in self._unseen:
            reads_elements = node.operator is not numbers.SIZE and node.operator is not numbers.NUMEL
            if reads_elements and (node.operator.is_random or not found.isdisjoint(graph.variables(node.args))):
                found.update(node.outputs)
        self._unseen.clear()
        return found

    def bind(self, value: Any, arg: Any) -> None:
        self.args[value] = arg

    def note_function(self, node: Any, results: Sequence[Any]) -> None:
        """The outputs of an autograd Function's node are these results of its body."""
        self._function_results[node] = results

    def last_node(self) -> Any:
        return self._end.prev()

    def is_up_to_date(self) -> bool:
        return self._end.prev() is self._last

    def move_to_end(self, node: Any) -> None:
        """Move a node that has been read behind all others, which must have been read too."""
        if node != self._last:
            node.moveAfter(self._last)
            self._last = node

    def catch_up(self) -> None:
        """Read the nodes that have been recorded since the last call."""
        if (newest := self._end.prev()) is self._last:
            return
        fresh, node = [], newest
        while node is not self._last and (kind := node.kind()) != "prim::Return":
            if kind not in _ON_DEMAND:
                fresh.append(node)
            node = node.prev()
        self._last = newest
        for node in reversed(fresh):
            self._read(node)

    def arg(self, value: Any) -> Any:
        if value not in self.args:
            self.args[value] = self._read_on_demand(value)
        return self.args[value]

    def append(self, operator: Operator, args: list[Any], outputs: list[Var], scope: Scope, stack: str) -> Node:
        stack = stack[:LONGEST_STACK]
        node = Node(operator, args, outputs, scope, self._stacks.setdefault(stack, stack))
        self.graph.nodes.append(node)
        self._unseen.append(node)
        return node

    def compute(self, operator: Operator, args: list[Any], scope: Scope, stack: str) -> Any:
        """Append an operation on Python numbers."""
        assert operator.function is not None
        result = operator.function(*map(arithmetic.example, args))
        if not any(isinstance(arg, Var) for arg in args):
            return result
        return self.append(operator, args, [Var(number=result)], scope, stack).outputs[0]

    def _inputs(self, node: Any) -> list[Any]:
        return [self.arg(node.inputsAt(index)) for index in range(node.inputsSize())]

    def _read_on_demand(self, value: Any) -> Any:
        node = value.node()
        kind = node.kind()
        if kind == "prim::Constant":
            constant = value.toIValue()
            if not isinstance(constant, torch.Tensor):
                return constant
            self.graph.stored[var := Var(graph.hint_of(constant))] = Stored(constant.detach())
            return var
        if kind == "prim::ListConstruct":
            return self._inputs(node)
        if kind == "prim::TracedAttr":
            return self._read_attribute(node.s("scope"))
        if kind == "prim::NumToTensor":
            return self.arg(node.inputsAt(0))
        if kind in _TO_NUMBER:
            source = self.arg(node.inputsAt(0))
            if arithmetic.example(source) is not None:
                return source
            return self._item(source, as_int=kind.startswith("aten::Int"))
        function = node.inputsAt(0).node() if kind == "prim::TupleUnpack" else node
        if function in self._function_results:
            return self._function_results[function][value.offset()]
        name = f"prim::PythonOp ({function.pyname()})" if function.kind() == "prim::PythonOp" else function.kind()
        result = _var(value)
        self.append(Operator(name), [], [result], self.scope, function.sourceRange())
        return result

    def _item(self, tensor: Var, as_int: bool) -> Var:
        """A tensor where the schema wants a number. The tracer keeps no values, so the example is a placeholder."""
        origin = (tensor.producer.scope, tensor.producer.stack) if tensor.producer else (self.scope, "")
        floating = tensor.hint is not None and tensor.hint.dtype.is_floating_point
        number = self.append(numbers.ITEM, [tensor], [Var(number=1.0 if floating else 1)], *origin).outputs[0]
        return self.compute(numbers.NUMBER_OPERATORS["trunc"], [number], *origin) if as_int and floating else number

    def _read(self, node: Any) -> None:
        operator, args = operator_of_node(node), self._inputs(node)
        operator, args = synonyms.normalize(operator, decode_enums(operator, args))
        operator = quantized.without_observing(operator)
        scope, stack = self.scope, node.sourceRange()
        values = [node.outputsAt(index) for index in range(node.outputsSize())]
        if (number := self._read_number(operator, args, scope, stack)) is not None:
            self.bind(values[0], number)
            return
        if operator.returns_list and (uses := values[0].uses()) and uses[0].user.kind() == "prim::ListUnpack":
            unpack = uses[0].user
            values = [unpack.outputsAt(index) for index in range(unpack.outputsSize())]
        outputs = [_var(value) for value in values]
        if operator.name == "aten::copy_" and isinstance(args[0], Var):  # The tracer may leave its result untyped.
            outputs[0].hint = args[0].hint
        read = self.append(operator, args, outputs, scope, stack)
        if self.on_reading and node in self.on_reading:
            self.on_reading.pop(node)(read)
        for value, output in zip(values, outputs):
            self.bind(value, output)

    def _read_number(self, operator: Operator, args: list[Any], scope: Scope, stack: str) -> Any:
        if operator.name in ("aten::size", "aten::numel"):
            if arithmetic.example(args[0]) is not None:
                return 1
            sizes = args[0].hint.sizes if args[0].hint else None
            if sizes is not None and operator.name == "aten::numel":
                return self.append(numbers.NUMEL, args, [Var(number=math.prod(sizes))], scope, stack).outputs[0]
            if sizes is not None and isinstance(args[1], int):
                return self.append(numbers.SIZE, args, [Var(number=sizes[args[1]])], scope, stack).outputs[0]
        if operator.name == "aten::detach" and arithmetic.example(args[0]) is not None:
            return args[0]
        found = arithmetic.as_number_operation(operator, args)
        return self.compute(*found, scope, stack) if found else None


def _var(value: Any) -> Var:
    kind = value.type()
    sizes = kind.sizes() if kind.kind() == "TensorType" else None
    if sizes is None:
        return Var()
    return Var(TensorHint(kind.dtype(), tuple(sizes), tuple(kind.strides() or ())))
