"""Holds a symbolic's results against what capture saw, so that a faulty one is refused and not written."""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.source.graph import FunctionCall, Node, Var, variables


class HintCheck:
    def __init__(self, g: GraphContext) -> None:
        self._g = g
        # Their dtype is not the trace's, where sizes were tensors and promoted as such.
        self._retyped: set[Var] = set()
        self._reshaped: set[Var] = set()  # Computed from a Function whose dummy forward gave other sizes.

    def __call__(self, node: Node, results: Sequence[Any], is_in_block: bool) -> None:
        is_retyped = any(var in self._retyped for var in variables(node.args)) if self._retyped else False
        may_be_dummy = isinstance(node.operator, FunctionCall)
        if is_reshaped := bool(self._reshaped) and not self._reshaped.isdisjoint(variables(node.args)):
            self._reshaped.update(node.outputs)
        for output, result in zip(node.outputs, results):
            if (hint := output.hint) is None or not isinstance(result, (Value, Compound)):
                continue
            if result.dtype is None:
                self._g.declare(result, hint.dtype)
            if result.dtype != hint.dtype:
                if not (is_retyped or may_be_dummy) and all(var.number is None for var in variables(node.args)):
                    raise TypeError(f"the symbolic's result is {result}, and PyTorch's is {hint.dtype}")
                self._retyped.add(output)
            if isinstance(result, Value) and not result.has_rank:
                self._g.assume_shape(result, [None] * len(hint.sizes))
            if result.shape == hint.sizes or is_reshaped:
                continue
            examples = list(map(dims.example, result.shape))
            if tuple(examples) == hint.sizes:
                continue
            # The example need not have run a block, whose sizes are then only made up.
            compared = () if is_in_block or node.blocks or hint.is_guess else zip(examples, hint.sizes)
            if len(examples) != len(hint.sizes) or any(a not in (None, b) for a, b in compared):
                if may_be_dummy:
                    self._reshaped.add(output)
                    continue
                raise TypeError(f"the symbolic's result has the shape {examples}, and PyTorch's {list(hint.sizes)}")
            for size, seen in zip(result.shape, hint.sizes):
                if isinstance(size, Dim) and size.symbol and size.symbol.example is None:
                    size.symbol.example = seen
