"""The `g` that symbolics build with."""

import contextlib
import dataclasses
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.lowering import compound, registry
from torch_onnx_legacy.lowering.quantizing import QuantizingBuilder
from torch_onnx_legacy.lowering.registry import Entry
from torch_onnx_legacy.options.settings import Options

CURRENT: ContextVar["GraphContext | None"] = ContextVar("graph_context", default=None)
"""For the helpers whose established signatures take no `g`."""


class GraphContext(QuantizingBuilder):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.undo = contextlib.ExitStack()
        """Closed when lowering ends."""
        self.output_count = 1
        """How many results the operator that is being lowered had on the example, for those that return a list."""
        self.assumptions: list[tuple[Size, str]] = []
        self.has_full_range_activations = False
        """Whether an activation has been quantized to all of uint8, whose products with int8 can saturate."""

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Build another PyTorch operator, through its symbolic for this opset. `name` may end in an overload."""
        operator, _, overload = name.partition(".")
        if (entry := self.entry_for(operator, overload, [*args, *kwargs.values()])) is None:
            refuse(f"It is built from {name}, which has no ONNX form at this opset.")
        return self.invoke(entry, args, kwargs)

    def decide(self, size: Size, value: int, what: str, outcome: bool | None = None) -> bool:
        """Whether `size == value`, where the graph's very form depends on it, as the rank after a `squeeze` does.

        If a dynamic axis could change the answer, it is the example's (or `outcome`), and the user gets a warning
        that reads "This line <what>, and so depends on <the axis>".
        """
        if size == value or dims.at_least(size, value + 1) or dims.at_least(value - 1, size):
            return size == value
        if outcome is None and (seen := dims.example(size)) is None:
            dims.refuse_dynamic(size)
        self.assumptions.append((size, what))
        return seen == value if outcome is None else outcome

    def entry_for(self, name: str, overload: str, args: Sequence[Any]) -> Entry | None:
        """The symbolic for these arguments, which may be complex or quantized tensors."""
        entry = registry.lookup(name, overload, self.opset)
        if (kind := compound.kind_of(args)) is None or not name.startswith(("aten::", "alias::", "number::")):
            return entry
        if entry and kind == compound.QUANTIZED and getattr(entry.function, "takes_quantized", False):
            return dataclasses.replace(entry, promotion=None)
        return registry.lookup(f"{kind}::{name.partition('::')[2]}", overload, self.opset)

    def invoke(self, entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if entry.promotion is None:
            return entry.function(self, *args, **kwargs)
        args, narrow = entry.promotion.apply(self, list(args))
        result = entry.function(self, *args, **kwargs)
        return result if narrow is None else self.cast(result, narrow)
