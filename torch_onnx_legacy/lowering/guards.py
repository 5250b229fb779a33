"""Guards: nodes that stop a run when a condition on sizes, which the capture took for granted, does not hold.

    Reshape([1], 2 - Cast(length <= 512))    named "guard:length <= 512"

If the condition is false, this asks for two elements of one, which every runtime rejects with the node's name. If it is
true the result is 1, by which the next tensor to be read is multiplied. So no optimizer can drop the guard, and it runs
before the nodes that rely on it.
"""

from collections.abc import Iterable
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.errors import Guard, Location
from torch_onnx_legacy.lowering.edges import Edge
from torch_onnx_legacy.source.graph import Var


class Guards:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self.added: dict[tuple[Value, bool], Guard] = {}
        self._passed: Value | None = None  # The last guard's output.
        self._after: set[Var] = set()  # The variables that are computed only once that has passed.

    def add(self, condition: Value, outcome: bool, text: str, location: Location | None) -> None:
        """From here on, the file runs only if the bool tensor `condition` is `outcome`."""
        g = self._g
        if (condition, outcome) in self.added:
            return
        g.require_operator("Reshape", f"The file must check that {text}")
        flag = g.cast(g.sizes.with_rank(condition, 0), torch.int64)
        count = g.constant([2]) - flag if outcome else g.constant([1]) + flag
        self._passed = g.plain("Reshape", g.constant([1.0]) if self._passed is None else self._passed, count)
        node = g.handle(self._passed).producer
        assert node is not None
        self.added[condition, outcome] = node.meta["guard"] = Guard(text, location)
        self._after.clear()

    def hold_back(self, reads: Iterable[Var], values: dict[Var, Any], outputs: Iterable[Var]) -> None:
        """Make a node wait for the guards so far, by giving one of the tensors that it reads a new value."""
        if self._passed is None:
            return
        tensors = [var for var in reads if self._can_wait(values.get(var))]
        if tensors and self._after.isdisjoint(tensors):
            values[tensors[0]] = self._after_guards(values[tensors[0]])
            self._after.add(tensors[0])
        self._after.update(outputs if tensors else ())

    def _can_wait(self, value: Any) -> bool:
        is_plain = type(value) is Value and value.dtype is not None and value not in self._g.near_quotients
        return is_plain and value.origin >= Origin.SIZE and value.contents is None

    def keep_alive(self, outputs: list[Edge]) -> list[Edge]:
        """The outputs, of which one depends on the last guard."""
        if self._passed is None or _is_needed(self._g.handle(self._passed), [self._g.handle(x.value) for x in outputs]):
            return outputs
        for index, edge in enumerate(outputs):
            if type(edge.value) is Value:
                return [*outputs[:index], edge._replace(value=self._after_guards(edge.value)), *outputs[index + 1 :]]
        refuse("The file must check its inputs' sizes, and needs an output that is a tensor for that.")

    def _after_guards(self, x: Value) -> Value:
        g = self._g
        one = g.cast(g.op("Gather", self._passed, g.constant(0), axis_i=0), x.dtype)
        return x & one if x.dtype == torch.bool else x * one


def _is_needed(value: ir.Value, outputs: list[ir.Value]) -> bool:
    pending, seen = [output.producer for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [x.producer for inner in ir.walk([node]) for x in inner.inputs if x is not None]
    return value.producer in seen
