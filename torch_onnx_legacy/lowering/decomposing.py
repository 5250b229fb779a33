"""Lowers an operator that has no symbolic, through PyTorch's own definition of it."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.builder.values import Number, Value
from torch_onnx_legacy.lowering import edges
from torch_onnx_legacy.lowering.compound import COMPLEX, Complex, Quantized, Sparse, kind_of
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.dispatch import lower_call
from torch_onnx_legacy.source.decomposition import Decompose, FreeInt, FreeTensor, NeedsStaticSizes
from torch_onnx_legacy.source.graph import FROZEN_KINDS, Graph, Node, Operator, Var, substitute


class NoSymbolic(Refusal):
    def __init__(self, name: str, is_inner: bool) -> None:
        super().__init__(f"PyTorch builds it from {name}, which has no ONNX form." if is_inner else "")
        self.name = name


class Fallback:
    def __init__(self, g: GraphContext, decompose: Decompose) -> None:
        self._g = g
        self._decompose = decompose
        self._open: list[tuple[Operator, str]] = []

    def __call__(self, node: Node, args: list[Any]) -> Sequence[Any]:
        operator, free, inputs = node.operator, dict[Dim, FreeInt](), list[Any]()
        described = tuple(_describe(arg, free, inputs) for arg in args)
        call = operator, repr(described)
        try:
            # A definition often ends in the operator itself, by way of a primitive.
            is_circular = call in self._open or sum(other is operator for other, _ in self._open) > 2
            graph = None if is_circular else self._decompose(operator, described)
        except NeedsStaticSizes as error:
            dims.refuse_dynamic(*(size for size, known in free.items() if known.number in error.numbers))
        if graph is None and kind_of(args) == COMPLEX:
            refuse(f"{operator.name} has no ONNX form for complex tensors. Compute on .real and .imag instead.")
        if graph is None:
            raise NoSymbolic(operator.name, bool(self._open) and self._open[0][0].name != operator.name)
        self._open.append(call)
        try:
            return self._inline(graph, inputs)
        finally:
            self._open.pop()

    def _inline(self, graph: Graph, inputs: list[Any]) -> list[Any]:
        values: dict[Var, Any] = dict(zip(graph.inputs, inputs))
        values.update({var: edges.load(self._g, stored) for var, stored in graph.stored.items()})
        for node in graph.nodes:
            args = substitute(node.args, values.__getitem__)
            results = args[1:] if node.operator in FROZEN_KINDS else lower_call(self._g, node, args, self)
            values.update(zip(node.outputs, results))
        return substitute(graph.outputs, values.__getitem__)


def _describe(arg: Any, free: dict[Dim, FreeInt], inputs: list[Any]) -> Any:
    """The argument without its value, which goes to `inputs` if it is known only at run time."""

    def size(value: Any) -> Any:
        if isinstance(value, Dim) and dims.bounds(value) == (0, 1):
            return 1  # As in x[:1]. Definitions take a symbolic size to be at least 2, and so would not broadcast it.
        if isinstance(value, Dim) and value not in free:
            free[value] = FreeInt(len(free), dims.example(value) or 0)
        return free[value] if isinstance(value, Dim) else value

    if isinstance(arg, list):
        return tuple(_describe(item, free, inputs) for item in arg)
    if isinstance(arg, Number):
        refuse("It needs a number that is fixed at export, but this one is known only at run time.")
    if isinstance(arg, Dim) and not dims.at_least(arg, 0):
        dims.refuse_dynamic(arg)
    if isinstance(arg, Dim):
        inputs.append(arg)
        return free.setdefault(arg, FreeInt(len(free), dims.example(arg) or 0))
    if isinstance(arg, Quantized):
        refuse("It has no ONNX form for quantized tensors. Put a DeQuantStub before it, so that it runs in float.")
    if isinstance(arg, Sparse):
        refuse("It has no ONNX form for sparse tensors. Convert this one with to_dense().")
    if isinstance(arg, (Value, Complex)):
        inputs.append(arg)
        return FreeTensor(arg.dtype, tuple(map(size, arg.shape)))
    return torch.device("cpu") if isinstance(arg, torch.device) else arg
