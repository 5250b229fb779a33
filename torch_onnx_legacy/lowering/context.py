"""`GraphContext`, the `g` of a symbolic: the builder, and what knows PyTorch's operators and quantized tensors."""

import contextlib
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size, axis_of
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering import compound, registry
from torch_onnx_legacy.lowering.compound import Quantized
from torch_onnx_legacy.lowering.registry import Entry
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.rewrites import applying
from torch_onnx_legacy.source.graph import TensorHint
from torch_onnx_legacy.tensors.absence import LOAD_FIRST
from torch_onnx_legacy.tensors.dtypes import UINT16, dtype_name, limits
from torch_onnx_legacy.tensors.quantization import Grid
from torch_onnx_legacy.tensors.weights import model_weights, weight_of

_QUANTIZED_SINCE = 10
_PER_AXIS_SINCE = 13
CURRENT: ContextVar["GraphContext | None"] = ContextVar("graph_context", default=None)
"""For the helpers whose established signatures take no `g`."""


class GraphContext(Builder):
    def __init__(self, options: Options) -> None:
        super().__init__(options, applying)
        self.undo = contextlib.ExitStack()
        """Closed when lowering ends."""
        self.output_count = 1
        """How many results the operator that is being lowered had on the example, for those that return a list."""
        self.example: TensorHint | None = None
        """That operator's first argument on the example, for those whose result depends on its strides."""
        self.assumptions: list[tuple[Size, int, bool, str, str]] = []
        """What `decide` has taken for granted for the current operator."""

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Build another PyTorch operator, through its symbolic for this opset. `name` may end in an overload."""
        operator, _, overload = name.partition(".")
        if (entry := self.entry_for(operator, overload, [*args, *kwargs.values()])) is None:
            refuse(f"It is built from {name}, which has no ONNX form at this opset.")
        return self.invoke(entry, args, kwargs)

    def decide(self, size: Size, value: int, what: str, outcome: bool | None = None, name: str = "") -> bool:
        """Whether `size == value`, where the graph's very form depends on it, as the rank after a `squeeze` does.

        If a dynamic axis could change the answer, it is the example's (or `outcome`), and the file gets a guard, which
        calls the size `name`. Where a guard will not do, the error reads "This line <what>, and so depends on <axis>".
        """
        if size == value or dims.at_least(size, value + 1) or dims.at_least(value - 1, size):
            return size == value
        if outcome is None and (seen := dims.example(size)) is None:
            dims.refuse_dynamic(size)
        outcome = seen == value if outcome is None else outcome
        self.assumptions.append((size, value, outcome, what, name))
        return outcome

    def entry_for(self, name: str, overload: str, args: Sequence[Any]) -> Entry | None:
        """The symbolic for these arguments, which may be complex or quantized tensors."""
        entry = registry.lookup(name, overload, self.opset)
        if (kind := compound.kind_of(args)) is None or not name.startswith(("aten::", "alias::", "number::")):
            return entry
        if entry and kind == compound.QUANTIZED and getattr(entry.function, "takes_quantized", False):
            return entry._replace(promotion=None)
        return registry.lookup(f"{kind}::{name.partition('::')[2]}", overload, self.opset)

    def invoke(self, entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if entry.promotion is None:
            return entry.function(self, *args, **kwargs)
        args, narrow = entry.promotion.apply(self, list(args))
        result = entry.function(self, *args, **kwargs)
        return result if narrow is None else self.cast(result, narrow)

    # Quantized tensors.

    def require_quantization(self) -> None:
        if self.opset < _QUANTIZED_SINCE:
            refuse("ONNX has no quantized operators at this opset.", since=_QUANTIZED_SINCE)

    @property
    def quantized_types(self) -> tuple[torch.dtype, ...]:
        """What `QuantizeLinear` gives at this opset, narrowest first."""
        return (torch.uint8, torch.int8, *((torch.int16, UINT16) if self.opset >= 21 else ()))

    def on_grid(self, integers: Value, grid: Grid) -> Quantized:
        return self.quantized(integers, self.constant(grid.scale), self.constant(grid.zero_point), grid.axis)

    def quantized(self, integers: Value, scale: Any, zero_point: Any, axis: int | None = None) -> Quantized:
        """`integers` read as a quantized tensor."""
        if integers.dtype not in (*self.quantized_types, torch.int32):
            refuse(f"ONNX has no quantized {dtype_name(integers.dtype)} tensors at these opsets. Quantize to 8 bits.")
        axis = None if axis is None else axis_of(integers.rank, axis)
        return Quantized(integers, *self._grid(scale, zero_point, integers.dtype, axis), axis)

    def quantize(
        self, x: Value, scale: Any, zero_point: Any, axis: int | None = None, dtype: torch.dtype = torch.uint8
    ) -> Quantized:
        """`scale` and `zero_point` are numbers or tensors, and vectors along `axis` if that is given."""
        self.require_quantization()
        if dtype not in self.quantized_types:
            refuse(f"ONNX cannot quantize to {dtype_name(dtype)} at these opsets. Quantize to uint8 or int8.")
        x, axis = self.cast(x, torch.float32), None if axis is None else axis_of(x.rank, axis)
        scale, zero_point = self._grid(scale, zero_point, dtype, axis)
        if axis is None or self.opset >= _PER_AXIS_SINCE:
            return Quantized(self.op("QuantizeLinear", x, scale, zero_point, axis_i=axis), scale, zero_point, axis)
        steps = x / self.along(scale, axis, x.rank)
        if not is_zero(zero_point):  # Rounded first, since adding an odd number would change which neighbour is even.
            steps = self.op("Round", steps) + self.along(self.cast(zero_point, torch.float32), axis, x.rank)
        return Quantized(self.op("QuantizeLinear", steps, 1.0, self.constant(0, dtype)), scale, zero_point, axis)

    def dequantize(self, x: Any) -> Value:
        """A quantized tensor in float32. Any other argument stays as it is."""
        if not isinstance(x, Quantized):
            return x
        self.require_quantization()
        is_wide = x.integers.dtype == torch.int32 and not is_zero(x.zero_point)
        if not is_wide and not x.zero_point.is_floating and (x.axis is None or self.opset >= _PER_AXIS_SINCE):
            return self.op("DequantizeLinear", x.integers, x.scale, x.zero_point, axis_i=x.axis)
        return self.rescale(x)

    def rescale(self, x: Quantized) -> Value:
        """The same by plain arithmetic, after a DequantizeLinear that keeps a runtime from folding it into floats."""
        if x.integers.dtype == torch.int32:
            steps = self.cast(x.integers, torch.float32)
        else:
            steps = self.op("DequantizeLinear", x.integers, 1.0, self.constant(0, x.integers.dtype))
        if not is_zero(x.zero_point):
            steps = steps - self.along(self.cast(x.zero_point, torch.float32), x.axis, x.rank)
        return steps * self.along(x.scale, x.axis, x.rank)

    def settled(self, value: Any) -> Any:
        """A buffer as a constant. A scale belongs to the graph's form, and is not a weight to be swapped."""
        weight = weight_of(value.handle) if isinstance(value, Value) and value.const is None else None
        if weight is None:
            return value
        for own in model_weights([weight]):
            if own.is_absent:
                refuse(f"It needs the values of {own.state_name!r}, which are absent. {LOAD_FIRST}")
            self.store.built_in.add(own.state_name)
        return self.constant(weight.evaluate())

    def _grid(self, scale: Any, zero_point: Any, dtype: torch.dtype, axis: int | None) -> tuple[Value, Value]:
        scale, zero_point = self.cast(self.settled(scale), torch.float32), self.tensor(self.settled(zero_point))
        if (known := zero_point.const) is not None:
            low, high = limits(dtype)
            if not bool(((known == known.long()) & (known.long() >= low) & (known.long() <= high)).all()):
                refuse(
                    f"ONNX needs a zero point that is a whole number within {dtype_name(dtype)}. Use an affine scheme."
                )
        scale, zero_point = (
            self.reshape(v, [] if axis is None else [-1]) for v in (scale, self.cast(zero_point, dtype))
        )
        return scale, zero_point


def is_zero(value: Value) -> bool:
    return value.const is not None and not bool(value.const.any())
