"""Follows sizes through the nodes with which a file computes shapes, as in `Shape`, `Gather`, `Mul`, `Concat`.

A result that is made of known sizes needs none of those nodes: it is a constant, or the builder computes it once. That
also gives the tensors after a `Reshape` their shapes, which most rules need.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX
from torch_onnx_legacy.tensors.evaluation import EVALUATORS

_MOST_ELEMENTS = 64
_INTEGERS = (torch.int64, torch.int32)
_REARRANGING = frozenset("Concat Expand Flatten Gather Reshape Slice Squeeze Tile Transpose Unsqueeze".split())


def _equal(a: Size, b: Size) -> bool | None:
    return True if a == b else False if dims.at_least(a, b + 1) or dims.at_least(b, a + 1) else None


def _less(a: Size, b: Size) -> bool | None:
    return True if dims.at_least(b, a + 1) else False if dims.at_least(a, b) else None


def _if_natural(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    """Python rounds a quotient down, and ONNX towards 0."""
    return lambda a, b: function(a, b) if dims.at_least(a, 0) and dims.at_least(b, 0) and b != 0 else None


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _if_natural(operator.floordiv),
    "Mod": _if_natural(operator.mod),
    "Abs": lambda a: a if dims.at_least(a, 0) else None,
    "Max": lambda *sizes: functools.reduce(dims.maximum, sizes),
    "Min": lambda *sizes: functools.reduce(dims.minimum, sizes),
    "Where": lambda condition, a, b: a if condition else b,
    "Cast": lambda a: a,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {"Equal": _equal, "Less": _less, "Greater": lambda a, b: _less(b, a)}


class ShapeArithmetic:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self._tables: dict[Value, np.ndarray] = {}
        """The elements of small integer tensors: sizes, and None for an unknown one."""

    def build(self, node: NodeSpec, otherwise: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        """The node's outputs. `otherwise` builds it."""
        g, table = self._g, self._evaluate(node)
        if table is not None and None not in (elements := table.ravel().tolist()):
            dtype = torch.bool if node.op_type in _COMPARISONS else self._dtype(node)
            if dims.is_static(elements):
                return [g.constant(torch.tensor(elements, dtype=torch.int64).reshape(table.shape), dtype)]
            if table.ndim <= 1:
                self._tables[result := g.tensor(table.tolist(), dtype)] = table
                return [result]
        results = otherwise()
        if table is not None and node.op_type not in _COMPARISONS:
            self._tables[results[0]] = table
        if node.op_type == "Reshape" and (target := self._tables.get(node.input(1))) is not None:  # type: ignore[arg-type]
            g.assume_shape(results[0], [size if isinstance(size, int) and size > 0 else None for size in target])
        return results

    def _dtype(self, node: NodeSpec) -> torch.dtype:
        return (
            FROM_ONNX[node.attributes["to"]] if node.op_type == "Cast" else node.inputs[node.op_type == "Where"].dtype
        )

    def _table(self, x: Any) -> np.ndarray | None:
        if x is None or x.dtype not in (*_INTEGERS, torch.bool) or not x.has_rank or not dims.is_static(x.shape):
            return None
        if x in self._tables or x.numel > _MOST_ELEMENTS:
            return self._tables.get(x)
        elements = x.const.flatten().tolist() if x.const is not None else x.contents or [None] * x.numel
        return _array(elements, x.shape)

    def _evaluate(self, node: NodeSpec) -> np.ndarray | None:
        op_type, inputs = node.op_type, node.inputs
        if not any(x is not None and (x.contents is not None or x in self._tables) for x in inputs):
            return None
        count = 1 if op_type in _REARRANGING - {"Concat"} or op_type == "ReduceProd" else len(inputs)
        tables: list[Any] = [self._table(x) for x in inputs[:count]]
        if any(table is None for table in tables) or any(x is not None and x.const is None for x in inputs[count:]):
            return None
        if op_type == "ReduceProd" and tables[0].ndim == 1 and not node.attributes.get("noop_with_empty_axes"):
            total = None if None in tables[0].tolist() else dims.product(tables[0])
            return _array([total], (1,) if node.attributes.get("keepdims", 1) else ())
        if op_type in _REARRANGING:
            return _rearranged(node, tables)
        function = _ELEMENTWISE.get(op_type) or _COMPARISONS.get(op_type)
        if function is None or "axis" in node.attributes:
            return None
        if op_type == "Cast" and FROM_ONNX.get(node.attributes["to"]) not in _INTEGERS:
            return None
        columns = np.broadcast_arrays(*tables)
        rows = zip(*(column.ravel() for column in columns))
        return _array([None if None in row else function(*row) for row in rows], columns[0].shape)


def _array(elements: Sequence[Any], shape: Sequence[Any]) -> np.ndarray:
    array = np.empty(len(elements), object)
    for index, element in enumerate(elements):
        array[index] = element
    return array.reshape(shape)


def _rearranged(node: NodeSpec, tables: Sequence[np.ndarray]) -> np.ndarray | None:
    """The operator runs on the elements' numbers, which then pick the elements."""
    elements = np.concatenate([table.ravel() for table in tables])
    numbers = torch.arange(len(elements)).split([table.size for table in tables])
    operands = [part.reshape(table.shape) for part, table in zip(numbers, tables)]
    operands += [None if x is None else x.const for x in node.inputs[len(tables) :]]
    try:
        picks = EVALUATORS[node.op_type](*operands, **node.attributes)
    except (RuntimeError, IndexError, TypeError):
        return None
    return _array(elements[picks.reshape(-1).numpy()], picks.shape) if picks.numel() <= _MOST_ELEMENTS else None
