"""Emits the nodes that compute a symbolic size, such as `Shape`, `Gather` and `Mul` for `2 * batch`.

A size gets nodes only when one needs it as an input, and only once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size, Symbol
from torch_onnx_legacy.builder.protocol import NodeBuilder
from torch_onnx_legacy.builder.schemas import INPUTS_SINCE
from torch_onnx_legacy.builder.values import Number, Origin, Value, known_ints


class SizeEmitter:
    def __init__(self, g: NodeBuilder) -> None:
        self._g, self._store = g, g.store

    def read(self, value: Value) -> Size:
        """The other way round: the size that an integer tensor of one element holds."""
        if (known := known_ints(value)) is not None:
            return int(known[0]) if isinstance(known[0], bool) else known[0]
        value = self._g.tensor(self.with_rank(value, 0), torch.int64)
        if value.contents is None:
            symbol = self._store.symbol()
            symbol.low, symbol.from_data = -float("inf"), value.origin is Origin.DATA
            dims.set_for_now(value, "contents", (symbol.dim(),))
            self._store.computed[symbol.dim(), 0] = value
            return symbol.dim()
        return value.contents[0]

    def with_rank(self, value: Value, rank: int) -> Value:
        """A tensor of one element as a scalar or a vector."""
        if value.rank == rank:
            return value
        if value.rank + rank != 1:
            return self._g.op("Reshape", value, [1] * rank)
        op_type = "Unsqueeze" if rank else "Squeeze"
        return (
            self._g.op(op_type, value, [0])
            if self._g.opset >= INPUTS_SINCE[op_type]
            else self._g.op(op_type, value, axes_i=[0])
        )

    def vector(self, items: Sequence[Any], dtype: torch.dtype | None) -> Value:
        """A list of numbers, of which some are known only at run time, as a tensor of one axis."""
        all_sizes = all(isinstance(item, (int, Dim)) for item in items)
        dtype = torch.int64 if all_sizes else dtype or torch.int64
        if all_sizes:
            holder = self._store.holders.get(next(item for item in items if isinstance(item, Dim)))
            if holder is not None and holder[0].shape == tuple(items) and len(items) > 1:
                return self._g.op("Shape", holder[0])
        pieces: list[Any] = []
        for item in items:
            if isinstance(item, Dim):
                pieces.append(self._g.tensor(self.compute(item, 1), dtype))
            elif isinstance(item, (Value, Number)):
                pieces.append(self.with_rank(self._g.tensor(item, dtype), 1))
            elif pieces and isinstance(pieces[-1], list):
                pieces[-1].append(item)
            else:
                pieces.append([item])
        values = [self._g.tensor(piece, dtype) for piece in pieces]
        vector = values[0] if len(values) == 1 else self._g.op("Concat", *values, axis_i=0)
        if all_sizes:
            dims.set_for_now(vector, "contents", tuple(items))
        return vector

    def compute(self, size: Size, rank: int) -> Value:
        """The nodes that compute a size, as a scalar or as a vector of one."""
        if isinstance(size, int):
            return self._g.constant([size] if rank else size)
        if (size, rank) not in self._store.computed:
            holder = self._store.holders.get(size)
            if (size, 1 - rank) in self._store.computed and (holder is None or not size.symbol):
                value = self.with_rank(self._store.computed[size, 1 - rank], rank)
            elif holder is not None and (size.symbol or not all(s.kind == "leaf" for s in dims.symbols_of(size))):
                value = self._g.op(
                    "Gather", self._g.op("Shape", holder[0]), [holder[1]] if rank else holder[1], axis_i=0
                )
            elif size.symbol:
                value = self._compute_symbol(size.symbol, rank)
            else:
                value = self._compute_polynomial(size, rank)
            dims.set_for_now(value, "contents", (size,))
            self._store.computed[size, rank] = value
        return self._store.computed[size, rank]

    def _compute_polynomial(self, size: Dim, rank: int) -> Value:
        total: Value | None = None
        for symbols, factor in sorted(size.terms, key=lambda term: (term[1] < 0, not term[0])):
            subtracts = total is not None and factor < 0
            factors = [self.compute(symbol.dim(), rank) for symbol in symbols]
            if not factors or (abs(factor) if subtracts else factor) != 1:
                factors.append(self.compute(abs(factor) if subtracts else factor, rank))
            term = functools.reduce(lambda a, b: a * b, factors)
            total = term if total is None else total - term if subtracts else total + term
        assert total is not None
        return total

    def _compute_symbol(self, symbol: Symbol, rank: int) -> Value:
        operands = [self.compute(operand, rank) for operand in symbol.operands]
        if symbol.kind == "floordiv":
            is_plain = all(dims.at_least(operand, 0) for operand in symbol.operands)
            return operands[0] / operands[1] if is_plain else self._g.floor_divide(*operands)
        if symbol.kind == "broadcast":
            return functools.reduce(lambda a, b: self._g.op("Where", self._g.op("Equal", a, 1), b, a), operands)
        return self._g.op(symbol.kind.capitalize(), *operands)
