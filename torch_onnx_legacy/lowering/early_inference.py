"""Infers sizes for capture, which must know whether a condition can vary before it has the whole graph.

It lowers just the nodes that a question depends on, each by itself, and keeps only their dtypes and shapes. So it
never takes a tensor's elements for known, which a later in-place write could change.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.sizes import SizeEmitter
from torch_onnx_legacy.builder.values import Number, Origin, Value
from torch_onnx_legacy.lowering import edges
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.lowering.context import CURRENT, GraphContext
from torch_onnx_legacy.lowering.dispatch import lower_call
from torch_onnx_legacy.lowering.subgraph_types import common_sizes
from torch_onnx_legacy.options.settings import MAX_OPSET, Options
from torch_onnx_legacy.source.graph import IF, Graph, Node, TensorHint, Var, hint_of, substitute, variables
from torch_onnx_legacy.tensors.dtypes import NUMBER_DTYPES


class _Tensor(NamedTuple):
    hint: TensorHint
    shape: tuple[Size, ...]


class _WithoutNodes(SizeEmitter):
    def compute(self, size: Size, rank: int) -> Value:
        if isinstance(size, int):
            return super().compute(size, rank)
        value = self._store.leaf(torch.int64, [1] * rank, Origin.SIZE)
        value.contents = (size,)
        return value


class Inference:
    def __init__(
        self, options: Options, axes: Sequence[Mapping[int, str]], graph: Graph, positions: Sequence[int]
    ) -> None:
        self._g = GraphContext(dataclasses.replace(options, opset=MAX_OPSET, target=None, avoid_ops=frozenset()))
        self._g.sizes = _WithoutNodes(self._g)
        self._graph = graph
        self.has_dynamic_inputs = any(axes) or any(var.hint is None for var in graph.inputs)
        self._known: dict[Var, Any] = {}
        for var, position in zip(graph.inputs, positions):
            sizes = [None if axis in axes[position] else n for axis, n in enumerate(var.hint.sizes)] if var.hint else []
            self._known[var] = self._unknown(var, sizes)

    def fixed(self, number: Var) -> bool | int | float | None:
        known = self._infer(number)
        return known if isinstance(known, (bool, int, float)) else None

    def is_natural(self, number: Var) -> bool:
        return isinstance(known := self._infer(number), (int, Dim)) and dims.at_least(known, 0)

    def guess(self, node: Node) -> list[TensorHint] | None:
        for var in variables(node.args):
            self._infer(var)
        # Static sizes may themselves be what does not fit, where a condition on them has not folded yet.
        for result in (self._lowered(node), self._lowered(node, forgets_sizes=True)):
            if result and all(isinstance(tensor, _Tensor) for tensor in result):
                return [tensor.hint for tensor in result]
        return self._on_meta(node)

    def _infer(self, wanted: Var) -> Any:
        pending = [wanted]
        while pending:
            if (var := pending[-1]) in self._known:
                pending.pop()
            elif (node := var.producer) is None:
                self._known[var] = self._unknown(
                    var, var.hint.sizes if var.hint and var in self._graph.stored else None
                )
            elif missing := [other for other in _sources(node) if other not in self._known]:
                pending += missing
            else:
                self._known.update(zip(node.outputs, self._results(node)))
        return self._known[wanted]

    def _unknown(self, var: Var, sizes: Sequence[Size | None] | None = None) -> Any:
        """What is known of a variable with these sizes. None stands for any."""
        if var.hint is None:
            kind = NUMBER_DTYPES.get(type(var.number), torch.float64)
            return None if var.number is None else self._g.as_scalar(self._g.store.leaf(kind, (), Origin.DATA))
        shape = []
        for size, seen in zip([None] * len(var.hint.sizes) if sizes is None else sizes, var.hint.sizes):
            if size is None:
                (symbol := self._g.store.symbol()).example = seen
            shape.append(symbol.dim() if size is None else size)
        return _Tensor(var.hint, tuple(shape))

    def _results(self, node: Node) -> list[Any]:
        if node.operator is IF:
            branches = (substitute(block.outputs, self._known.__getitem__) for block in node.blocks)
            return [self._either(*triple) for triple in zip(node.outputs, *branches)]
        results = None if node.blocks else self._lowered(node)
        if results is None:
            return [self._unknown(var, self._plain_sizes(node, var)) for var in node.outputs]
        return [
            self._unknown(var, result.shape if _has_rank_of(result, var) else None) if var.hint else result
            for var, result in zip(node.outputs, results)
        ]

    def _either(self, var: Var, a: Any, b: Any) -> Any:
        a, b = b if a is None else a, a if b is None else b
        if _has_rank_of(a, var) and _has_rank_of(b, var):
            return self._unknown(var, common_sizes(a.shape, b.shape))
        return a if isinstance(a, (int, Dim)) and a == b else self._unknown(var)

    def _lowered(self, node: Node, forgets_sizes: bool = False) -> list[Any] | None:
        g = self._g

        def value(var: Var) -> Any:
            if not isinstance(known := self._known[var], _Tensor):
                return known
            shape: list[Size] = [g.store.symbol().dim() for _ in known.shape] if forgets_sizes else list(known.shape)
            return edges.leaf(g, known.hint, shape, Origin.DATA)[1]

        def run() -> list[Any]:
            CURRENT.set(g)
            with g.subgraph([]):
                operator, args = node.operator, substitute(node.args, value)
                if operator.functional is not None:
                    args = [arg for p, arg in zip(operator.parameters, args) if not (p.is_written and p.keyword_only)]
                pure = Node(operator.functional or operator, [], [Var() for _ in node.outputs], node.scope, "")
                results = lower_call(g, pure, args, lambda *_: refuse("A decomposition cannot be traced in a trace."))
                return [_described(result) for result in results]

        with contextlib.suppress(Exception):  # Whatever is wrong with the node, lowering will say in its turn.
            return contextvars.copy_context().run(run)
        return None

    def _plain_sizes(self, node: Node, var: Var) -> Sequence[Size] | None:
        """The result's sizes for an operator without a symbolic, where PyTorch's own facts about it settle them."""
        if var.hint is None or node.blocks:
            return None
        known = [self._known[arg] for arg in variables(node.args)]
        tensors = [tensor for tensor in known if isinstance(tensor, _Tensor)]
        if tensors and torch.Tag.pointwise in getattr(node.operator.function, "tags", ()):
            return dims.broadcast_shapes(*(tensor.shape for tensor in tensors))
        is_static = all(
            dims.is_static(x.shape) if isinstance(x, _Tensor) else not isinstance(x, (Dim, Number)) for x in known
        )
        return var.hint.sizes if is_static and self._on_meta(node) else None

    def _on_meta(self, node: Node) -> list[TensorHint] | None:
        """The results of a run without elements, which succeeds only if they do not depend on any."""

        def blank(var: Var) -> Any:
            return var.number if var.hint is None else var.hint.on_meta()

        with contextlib.suppress(Exception):
            result = node.operator.run(substitute(node.args, blank))
            return [hint_of(tensor) for tensor in (result if isinstance(result, (list, tuple)) else [result])]
        return None


def _sources(node: Node) -> list[Var]:
    if node.operator is IF:
        return list(variables(block.outputs for block in node.blocks))
    return [] if node.blocks else list(variables(node.args))


def _has_rank_of(result: Any, var: Var) -> bool:
    return isinstance(result, _Tensor) and var.hint is not None and len(result.shape) == len(var.hint.sizes)


def _described(result: Any) -> Any:
    if not isinstance(result, (Value, Compound)):
        return result
    sizes = tuple(1 if (seen := dims.example(size)) is None else max(seen, 1) for size in result.shape)
    sizes = tuple(size if isinstance(size, int) else seen for size, seen in zip(result.shape, sizes))
    return _Tensor(TensorHint(result.dtype, sizes, torch.empty(sizes, device="meta").stride()), result.shape)
