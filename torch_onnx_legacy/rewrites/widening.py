"""Runs a node whose dtype the opset or the runtime lacks in a wider one: Pad(uint8) -> Cast(Pad(Cast(x)))."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.schemas import Binding
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION, UINT16, UINT32

# These only move, pick or compare elements, so any type that holds every value gives the same result.
_SELECTING = frozenset(
    "Abs ArgMax ArgMin Clip Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements GatherND Greater "
    "GreaterOrEqual Identity Less LessOrEqual Max MaxPool Min NonZero Pad ReduceMax ReduceMin Relu Reshape "
    "ReverseSequence Scatter ScatterElements ScatterND Shape Sign Size Slice SpaceToDepth Split Squeeze Tile TopK "
    "Transpose Trilu Unique Unsqueeze Where".split()
)
# Computed in a wider integer and cut down, these overflow as the narrow type does.
_WRAPPING = frozenset(
    "Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CumSum Div Einsum MatMul Mod Mul Neg Range Sub".split()
)
_SMALL = (torch.int32, torch.int64, torch.float32, torch.float64)
_WIDER: dict[torch.dtype, Sequence[torch.dtype]] = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, UINT16), _SMALL),
    **dict.fromkeys((torch.int32, UINT32), (torch.int64, torch.float64)),
    **dict.fromkeys(HALF_PRECISION, (torch.float32, torch.float64)),
    torch.float32: (torch.float64,),
}


def in_other_dtypes(g: Builder, node: NodeSpec, binding: Binding) -> Sequence[Value] | None:
    other = {variable: _other_dtype(node, binding, variable) for variable in binding.gaps}
    if None in other.values():
        return None
    converted = [_cast(g, x, other.get(binding.schema.input_variable(index))) for index, x in enumerate(node.inputs)]
    results = g.node(node.op_type, converted, node.attributes, node.outputs)
    variables = map(binding.schema.output_variable, range(node.outputs))
    return [_cast(g, x, binding.dtypes[v] if v in other else None) for x, v in zip(results, variables)]


def wider_dtype(binding: Binding, variable: str) -> torch.dtype | None:
    """A dtype in which the node runs and gives the same result."""
    schema, dtype = binding.schema, binding.dtypes[variable]
    options = [option for option in _WIDER.get(dtype, ()) if option in schema.runnable[variable]]
    if not dtype.is_floating_point and schema.op_type not in _SELECTING:
        options = [option for option in options if schema.op_type in _WRAPPING and not option.is_floating_point]
    return options[0] if options else None


def _other_dtype(node: NodeSpec, binding: Binding, variable: str) -> torch.dtype | None:
    schema = binding.schema
    if variable == "Tind" and binding.dtypes[variable] == torch.int64 and torch.int32 in schema.runnable[variable]:
        indices = [x for i, x in enumerate(node.inputs) if x is not None and schema.input_variable(i) == variable]
        # A fixed index beyond int32 is the open end of a slice, for which int32's own limit does as well.
        return torch.int32 if all(x.const is not None for x in indices) else None
    return wider_dtype(binding, variable)


def _cast(g: Builder, x: Any, dtype: torch.dtype | None) -> Any:
    if x is not None and x.const is not None and (x.dtype, dtype) == (torch.int64, torch.int32):
        return g.constant(x.const.clamp(-(2**31), 2**31 - 1), dtype)
    return x if x is None else g.cast(x, dtype)
