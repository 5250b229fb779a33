"""What a tensor was computed from, in a graph that still has its in-place writes."""

import bisect
from collections.abc import Hashable
from typing import Any

import torch

from torch_onnx_legacy.capture.eager import replay
from torch_onnx_legacy.capture.routing.plans import name_of
from torch_onnx_legacy.source import views
from torch_onnx_legacy.source.graph import Graph, Node, Var, all_nodes, variables


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPIES = names("to _to_copy type_as clone contiguous detach alias lift_fresh")
RESHAPES = names("view reshape flatten ravel squeeze unsqueeze")
_CHOOSERS = {"argmax": 0, "argmin": 0, "argsort": 0, "max": 1, "min": 1, "topk": 1, "sort": 1}
"""Which of their results holds positions along `dim`."""
_PARTS = COPIES | RESHAPES | names("select slice index index_select gather unbind t transpose permute sort")


def is_whole(node: Node) -> bool:
    """Whether it is the slice `[:]`."""
    if name_of(node) != "slice":
        return False
    start, end, step = node.args[2:]
    return start in (0, None) and step == 1 and (end is None or (isinstance(end, int) and end >= 2**62))


class History:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._times = {node: time for time, node in enumerate(all_nodes(graph.nodes))}
        self._roots: dict[Var, Var] = {}
        self._writes: dict[Var, list[int]] = {}
        self._numbers: dict[Var, int] = {}
        self._constants: dict[Var, Any] = {}
        calls: dict[Hashable, int] = {}
        for node, time in self._times.items():
            for target in views.targets(node):
                self._writes.setdefault(self._roots.get(target, target), []).append(time)
            is_pure = not (node.blocks or node.operator.is_random or "empty" in node.operator.name)
            call = (node.operator, self.identity(node.args, node)) if is_pure else node
            for index, output in enumerate(node.outputs):
                self._numbers[output] = calls.setdefault((call, index), len(calls))
                if (base := views.possible_base(node, index)) is not None:
                    self._roots[output] = self._roots.get(base, base)

    def _writes_before(self, var: Var, reader: Node | None) -> int:
        writes = self._writes.get(self._roots.get(var, var), [])
        return len(writes) if reader is None else bisect.bisect_left(writes, self._times[reader])

    def identity(self, arg: Any, reader: Node | None) -> Hashable:
        """Equal for two arguments that hold the same when their readers run. No reader stands for the graph's end."""
        if isinstance(arg, list):
            return tuple(self.identity(item, reader) for item in arg)
        if not isinstance(arg, Var):
            return repr(arg) if isinstance(arg, (int, float)) else arg
        return self._numbers.get(arg, arg), self._writes_before(arg, reader)

    def producer(self, var: Any, reader: Node | None) -> Node | None:
        """The node whose result `reader` sees, unless a write has come between them."""
        if not isinstance(var, Var) or (node := var.producer) is None:
            return None
        own = bool(views.targets(node))
        return node if self._writes_before(var, node) + own == self._writes_before(var, reader) else None

    def integer(self, arg: Any) -> int | None:
        """The one whole number that `arg` holds for all inputs, if so."""
        value = self._constant(arg, 8)
        value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
        return int(value) if isinstance(value, (int, float)) and value % 1 == 0 else None

    def _constant(self, arg: Any, depth: int) -> Any:
        if not isinstance(arg, Var):
            return arg
        if self._writes_before(arg, None) or not depth:
            return replay.UNKNOWN
        if (stored := self._graph.stored.get(arg)) is not None:
            return replay.UNKNOWN if stored.is_weight else stored.tensor
        if arg not in self._constants and (node := arg.producer) is not None and not node.blocks:
            known = {var: self._constant(var, depth - 1) for var in variables(node.args)}
            results = replay.call(node, [replay.argument(item, known) for item in node.args])
            self._constants.update(zip(node.outputs, results or [replay.UNKNOWN] * len(node.outputs)))
        return self._constants.get(arg, replay.UNKNOWN)

    def choices(self, var: Any) -> tuple[Var, int] | None:
        """For indices such as `topk` gives, the tensor and the axis whose size they all lie below."""
        reader = None
        while (node := self.producer(var, reader)) is not None:
            if _CHOOSERS.get(name_of(node)) == node.outputs.index(var) and type(node.argument("dim")) is int:
                return (node.args[0], node.argument("dim")) if node.args[0].hint.sizes else None
            if name_of(node) not in _PARTS or node.args[0].hint.dtype not in (torch.int64, torch.int32):
                break
            var, reader = node.args[0], node
        return None
