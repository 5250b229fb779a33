"""Python numbers as tensors of the graph, and back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Dim, Size, Symbol
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Number, Origin, Scalar, Value, known_ints
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.tensors.dtypes import TO_ONNX

_AXES_ARE_INPUTS_SINCE = 13


class ScalarBuilder(Builder):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._computed: dict[tuple[Dim, int], Value] = {}  # By the size, and the rank of its tensor: 0 or 1.

    def _scoped_tables(self) -> list[dict[Any, Any]]:
        return [*super()._scoped_tables(), self._computed]

    def tensor(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """Any argument as a tensor: a number as a 0-d one, a list as a vector. Floats default to float32."""
        if isinstance(value, Number):
            value, dtype = value.value, dtype or (torch.float32 if value.value.is_floating else None)
        elif isinstance(value, Dim):
            value = self._compute(value, 0)
        elif isinstance(value, (list, tuple)) and any(isinstance(item, (Dim, Number, Value)) for item in value):
            value = self._vector(value, dtype)
        elif not isinstance(value, Value):
            return self.constant(
                value, dtype or (torch.int64 if isinstance(value, (list, tuple)) and not value else None)
            )
        if dtype is None or dtype == value.dtype:
            return value
        if dtype not in TO_ONNX:
            self.check_dtype(dtype)
        return self.op("Cast", value, to_i=TO_ONNX[dtype])

    def cast(self, value: Any, dtype: torch.dtype | None) -> Value:
        """`value` as a tensor of `dtype`. None keeps its dtype."""
        return self.tensor(value, dtype)

    def as_size(self, value: Value) -> Size:
        """The one element of an integer tensor, as a Python int that can be a size or an index."""
        if (known := known_ints(value)) is not None:
            return int(known[0]) if isinstance(known[0], bool) else known[0]
        value = self.cast(self._with_rank(value, 0), torch.int64)
        if value.contents is None:
            symbol = self.symbol()
            symbol.low, symbol.from_data = -float("inf"), value.origin is Origin.DATA
            dims.set_for_now(value, "contents", (symbol.dim(),))
            self._computed[symbol.dim(), 0] = value
            return symbol.dim()
        return value.contents[0]

    def as_scalar(self, value: Value) -> Scalar:
        """The one element of a tensor, as `Tensor.item()` gives it."""
        if value.const is not None:
            return value.const.item()
        if not value.is_floating and value.dtype != torch.bool:
            return self.as_size(value)
        return Number(self.cast(self._with_rank(value, 0), torch.float64 if value.is_floating else None))

    def require_constant(self, value: Any) -> Any:
        """An argument as plain Python numbers and lists, or a refusal if it is known only at run time."""
        if isinstance(value, (list, tuple)):
            return [self.require_constant(item) for item in value]
        if isinstance(value, Dim):
            dims.refuse_dynamic(value)
        if isinstance(value, Value) and value.const is not None:
            return value.const.tolist()
        if isinstance(value, (Value, Number)):
            refuse("It needs a number that is fixed at export, but this one is known only at run time.")
        return value

    def floor_divide(self, a: Value, b: Any) -> Value:
        """Python's `//` on integer tensors. ONNX's `Div` truncates."""
        b = self.tensor(b, a.dtype)
        quotient = a / b
        if not a.dtype.is_signed:
            return quotient
        rest = a - quotient * b
        inexact = (
            rest < 0
            if b.const is not None and bool((b.const > 0).all())
            else ((rest < 0) ^ (b < 0)) & self.tensor(rest, torch.bool)
        )
        return quotient - self.cast(inexact, a.dtype)

    def _with_rank(self, value: Value, rank: int) -> Value:
        """A tensor of one element as a scalar or a vector."""
        if value.rank == rank:
            return value
        if value.rank + rank != 1:
            return self.op("Reshape", value, [1] * rank)
        op_type = "Unsqueeze" if rank else "Squeeze"
        return (
            self.op(op_type, value, [0])
            if self.opset >= _AXES_ARE_INPUTS_SINCE
            else self.op(op_type, value, axes_i=[0])
        )

    def _vector(self, items: Sequence[Any], dtype: torch.dtype | None) -> Value:
        all_sizes = all(isinstance(item, (int, Dim)) for item in items)
        dtype = torch.int64 if all_sizes else dtype or torch.int64
        if all_sizes:
            holder = self.holders.get(next(item for item in items if isinstance(item, Dim)))
            if holder is not None and holder[0].shape == tuple(items) and len(items) > 1:
                return self.op("Shape", holder[0])
        pieces: list[Any] = []
        for item in items:
            if isinstance(item, Dim):
                pieces.append(self.cast(self._compute(item, 1), dtype))
            elif isinstance(item, (Value, Number)):
                pieces.append(self._with_rank(self.tensor(item, dtype), 1))
            elif pieces and isinstance(pieces[-1], list):
                pieces[-1].append(item)
            else:
                pieces.append([item])
        values = [self.tensor(piece, dtype) for piece in pieces]
        vector = values[0] if len(values) == 1 else self.op("Concat", *values, axis_i=0)
        if all_sizes:
            dims.set_for_now(vector, "contents", tuple(items))
        return vector

    def _compute(self, size: Size, rank: int) -> Value:
        """The nodes that compute a size, as a scalar or as a vector of one."""
        if isinstance(size, int):
            return self.constant([size] if rank else size)
        if (size, rank) not in self._computed:
            holder = self.holders.get(size)
            if (size, 1 - rank) in self._computed and (holder is None or not size.symbol):
                value = self._with_rank(self._computed[size, 1 - rank], rank)
            elif holder is not None and (size.symbol or not all(s.kind == "leaf" for s in dims.symbols_of(size))):
                value = self.op("Gather", self.op("Shape", holder[0]), [holder[1]] if rank else holder[1], axis_i=0)
            elif size.symbol:
                value = self._compute_symbol(size.symbol, rank)
            else:
                value = self._compute_polynomial(size, rank)
            dims.set_for_now(value, "contents", (size,))
            self._computed[size, rank] = value
        return self._computed[size, rank]

    def _compute_polynomial(self, size: Dim, rank: int) -> Value:
        total: Value | None = None
        for symbols, factor in sorted(size.terms, key=lambda term: (term[1] < 0, not term[0])):
            subtracts = total is not None and factor < 0
            factors = [self._compute(symbol.dim(), rank) for symbol in symbols]
            if not factors or (abs(factor) if subtracts else factor) != 1:
                factors.append(self._compute(abs(factor) if subtracts else factor, rank))
            term = functools.reduce(lambda a, b: a * b, factors)
            total = term if total is None else total - term if subtracts else total + term
        assert total is not None
        return total

    def _compute_symbol(self, symbol: Symbol, rank: int) -> Value:
        operands = [self._compute(operand, rank) for operand in symbol.operands]
        if symbol.kind == "floordiv":
            is_plain = all(dims.at_least(operand, 0) for operand in symbol.operands)
            return operands[0] / operands[1] if is_plain else self.floor_divide(*operands)
        if symbol.kind == "broadcast":
            return functools.reduce(lambda a, b: self.op("Where", self.op("Equal", a, 1), b, a), operands)
        return self.op(symbol.kind.capitalize(), *operands)
