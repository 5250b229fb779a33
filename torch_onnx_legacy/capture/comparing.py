"""Compares two captures of one model: the same operators on the same arguments, whatever the example's sizes were."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.source.dead_code import needed_for
from torch_onnx_legacy.source.graph import FROZEN_KINDS, Graph, Node, Opaque, Operator, Scope, Stored, Var
from torch_onnx_legacy.source.packed import Packed

_RETURN = Operator("return")
_CONTIGUOUS = "aten::contiguous"  # Where it returns its argument, a trace has later nodes read its result instead.


def first_difference(a: Graph, b: Graph) -> Node | None:
    """The first node at which two graphs without in-place writes compute their outputs differently, or None.

    A difference in what they return is a node without a stack.
    """
    return _Comparison(a, b).blocks(a, b)


class _Comparison:
    def __init__(self, a: Graph, b: Graph) -> None:
        self._stored = a.stored, b.stored
        self._needed = needed_for(a, a.outputs) | needed_for(b, b.outputs)
        self._twins: dict[Var, Var] = {}

    def blocks(self, a: Any, b: Any) -> Node | None:
        """Each is a graph or a block."""
        self._twins.update(zip(a.inputs, b.inputs))
        ours, theirs = (
            [node for node in side.nodes if node in self._needed and node.operator.name != _CONTIGUOUS]
            for side in (a, b)
        )
        for mine, other in itertools.zip_longest(ours, theirs):
            if mine is None or other is None or not self._is_same_call(mine, other):
                return mine or other
            for pair in zip(mine.blocks, other.blocks):
                if (inner := self.blocks(*pair)) is not None:
                    return inner if inner.stack else mine
            self._twins.update(zip(mine.outputs, other.outputs))
        is_same = len(a.inputs) == len(b.inputs) and self._are_same(a.outputs, b.outputs)
        return None if is_same else Node(_RETURN, [], [], Scope(), "")

    def _is_same_call(self, a: Node, b: Node) -> bool:
        if a.operator.name != b.operator.name or len(a.outputs) != len(b.outputs):
            return False
        first = int(a.operator in FROZEN_KINDS)  # Such a node hands on its later arguments, whatever the first is.
        return self._are_same(a.args[first:], b.args[first:])

    def _are_same(self, a: Sequence[Any], b: Sequence[Any]) -> bool:
        return len(a) == len(b) and all(map(self._is_same, a, b))

    def _is_same(self, a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if type(a) is int:
            return a == b
        if isinstance(a, Var):
            if self._twins.get(a) is b and a.producer and a.producer.operator.name != _CONTIGUOUS:
                return True
            a, b = _before_contiguous(a), _before_contiguous(b)
            if a not in self._twins and a in self._stored[0] and b in self._stored[1]:
                return _is_same_stored(self._stored[0][a], self._stored[1][b])
            return self._twins.get(a) is b
        if isinstance(a, (list, tuple)):
            return self._are_same(a, b)
        if isinstance(a, Opaque):
            return not isinstance(a.value, (int, float, str, list, tuple)) or self._is_same(a.value, b.value)
        if isinstance(a, Packed):
            return a.name == b.name
        if isinstance(a, (float, complex)):
            return repr(a) == repr(b)
        return not isinstance(a, (int, str, torch.dtype)) or a == b


def _before_contiguous(var: Var) -> Var:
    while var.producer and var.producer.operator.name == _CONTIGUOUS and isinstance(var.producer.args[0], Var):
        var = var.producer.args[0]
    return var


def _is_same_stored(a: Stored, b: Stored) -> bool:
    x, y = a.tensor, b.tensor
    if (a.is_weight, x.dtype, x.shape) != (b.is_weight, y.dtype, y.shape):
        return False
    if a.is_weight or x.is_meta or y.is_meta or x.layout != torch.strided:
        return a.name == b.name
    if x.is_quantized:
        return torch.equal(x, y)
    return x.is_set_to(y) or torch.equal(x, y) or bool(((x == y) | (x != x) & (y != y)).all())
