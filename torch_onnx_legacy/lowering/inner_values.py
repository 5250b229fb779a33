"""Values that the file has and PyTorch does not, such as the `Sigmoid` within a SiLU, at which a file may be cut.

One is known by the steps that lead back to it from an operator's result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering.compound import Compound
from torch_onnx_legacy.source.graph import Operator

INNER = Operator("cut::inner")
"""(result, steps)"""
Step = tuple[int, str]
"""Which input of a node, or which part of a complex or quantized tensor, and the operator that computes that."""


def steps_from(value: Any) -> Iterator[tuple[Step, Value]]:
    producer = getattr(value, "producer", None)
    for index, earlier in enumerate(
        value.parts if isinstance(value, Compound) else producer.inputs if producer else ()
    ):
        if isinstance(earlier, Value) and earlier.producer is not None:
            yield (index, earlier.producer.op_type), earlier


def inner_value(value: Any, steps: Sequence[Step]) -> Value:
    for step in steps:
        if (value := dict(steps_from(value)).get(step)) is None:
            refuse("The cut file does not compute this value as the whole one does. Name one before or after it.")
    return value
