"""Lists of tensors whose length is known only at run time.

ONNX has sequences from opset 11, but its `If` and `Loop` carry them only from 13. Below that a list travels flat.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.shape_inference import Partial
from torch_onnx_legacy.builder.values import Origin, Value, origin_of
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import TO_ONNX, dtype_name

SINCE = 11
CARRIED_SINCE = 13
_IDENTITY_SINCE = 14


class SequenceValue(Value):
    """An ONNX sequence. Its dtype and its rank are its tensors'."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class TensorList:
    parts: tuple[Value, ...]
    rank: int
    sizes: Partial | None
    """What the shapes of all its tensors have in common. None if it is sure to be empty."""

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    @property
    def origin(self) -> Origin:
        return origin_of(self.parts)

    @property
    def shape(self) -> Partial:
        return (None,) * self.rank if self.sizes is None else self.sizes


class Held(TensorList):
    """Its part is a sequence."""


class Flat(TensorList):
    """Its parts are a vector of all elements, and a table with a row for each tensor: its count, then its shape."""


@dataclasses.dataclass(frozen=True)
class Pieces(TensorList):
    """Its part is a tensor that has not been cut yet."""

    axis: int
    each: Size | None
    """The size of a piece, but for the last. None if pieces lose the axis."""
    length: Size


def require_sequences(g: GraphContext) -> None:
    if g.opset < SINCE:
        refuse("The length of a list depends on the inputs, and ONNX has no sequences at this opset.", since=SINCE)


def sequence_node(
    g: GraphContext, op_type: str, inputs: Sequence[Any], dtype: torch.dtype, rank: int, **attributes: Any
) -> Value:
    """A node that takes or gives a sequence. Its result has this dtype and rank, or its result's tensors have."""
    require_sequences(g)
    g.check_dtype(dtype)
    g.require_operator(op_type, "The length of a list depends on the inputs")
    schema = schema_at(op_type, g.opset, g.options.target)
    if op_type == "SplitToSequence" and schema and dtype not in schema.runnable["T"]:
        refuse(f"The runtime cannot cut {dtype_name(dtype)} tensors into a sequence. Cast to int32 first.")
    values = [g.tensor(value) for value in inputs]
    node = ir.Node("", op_type, [g.handle(x) for x in values], attrs.to_ir(attrs.parse(attributes)), 1)
    g.append(node)
    origin = max(origin_of(values), Origin.SIZE)
    if op_type in ("SequenceAt", "SequenceLength", "ConcatFromSequence"):
        result = Value(g, dtype, None, origin)
    else:
        result = SequenceValue(g, dtype, (1,) * rank, origin)
    result.handle = node.outputs[0]
    return result


def empty_sequence(g: GraphContext, dtype: torch.dtype, rank: int) -> Value:
    return sequence_node(g, "SequenceEmpty", [], dtype, rank, dtype_i=TO_ONNX.get(dtype, 0))


def renamed(g: GraphContext, value: Value) -> Value:
    """The same tensor or sequence, as the result of a node of its own."""
    if not isinstance(value, SequenceValue):
        return g.unfolded("Identity", value)
    dtype, rank = value.dtype, value.rank
    if g.opset >= _IDENTITY_SINCE:
        result = sequence_node(g, "Identity", [value], dtype, rank)
    else:
        longer = sequence_node(g, "SequenceInsert", [value, g.full([1] * rank, 0, dtype)], dtype, rank)
        result = sequence_node(g, "SequenceErase", [longer], dtype, rank)
    result._shape = value.shape
    return result


def describe(handle: ir.Value, dtype: torch.dtype, shape: Sequence[Any], is_sequence: bool) -> None:
    """Declare a subgraph's input or output, or a sequence that is the file's output: only static sizes count."""
    handle.dtype, handle.is_sequence = TO_ONNX[dtype], is_sequence
    handle.shape = [size if isinstance(size, int) else None for size in shape]
