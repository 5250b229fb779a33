"""Takes `QuantizeLinear` and `DequantizeLinear` to opsets that lack their axis, their blocks or their dtypes."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.narrow_types import INTEGER_RANGES, Narrow, is_held, unpacked, widened
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, compute_dtype, dtype_name, limits
from torch_onnx_legacy.tensors.stored import WIDER

_BYTES = (torch.uint8, torch.int8)


def _takes(g: Builder, op_type: str, inputs: Sequence[Any], result: torch.dtype, attributes: dict[str, Any]) -> bool:
    """Whether this opset's version of the operator has these dtypes and attributes."""
    if not g.has(op_type) or (schema := schema_at(op_type, g.opset)) is None:
        return False
    typed = [(schema.input_variable(index), x.dtype) for index, x in enumerate(inputs) if x is not None]
    typed.append((schema.output_variable(0), result))
    if len(dict(typed)) != len(set(typed)) or any(dtype not in schema.allowed[variable] for variable, dtype in typed):
        return False
    return set(attributes) <= set(schema.onnx_schema.attributes)


def _granularity(g: Builder, scale: Value, zero: Any, axis: int, block_size: int) -> tuple[Value, Any, dict[str, Any]]:
    """The scale and the zero point, as scalars if they are for the whole tensor, and the attributes that place them."""
    if block_size:
        return scale, zero, {"axis": axis, "block_size": block_size}
    if scale.numel != 1:
        return scale, zero, {"axis": axis}
    if zero is not None and zero.dtype in WIDER:
        return scale, zero, {}
    return g.reshape(scale, []), None if zero is None else g.reshape(zero, []), {}


def _by_block(g: Builder, x: Value, parameters: list[Any], where: dict[str, Any]) -> tuple[Value, list[Any]]:
    """`x` and its scale and zero point in shapes that broadcast."""
    if not where:
        return x, [p if p is None else g.reshape(p, []) for p in parameters]
    axis, block = where["axis"] % x.rank, where.get("block_size")
    if block is None:
        return x, [p if p is None else g.along(p, axis, x.rank) for p in parameters]
    if (count := parameters[0].shape[axis]) * block == x.shape[axis]:
        blocks = g.reshape(x, [*x.shape[:axis], count, block, *x.shape[axis + 1 :]])
        return blocks, [p if p is None else g.unsqueeze(p, [axis + 1]) for p in parameters]
    owners = g.arange(x.shape[axis]) / block
    return x, [p if p is None else g.op("Gather", p, owners, axis_i=axis) for p in parameters]


@rule("DequantizeLinear", When.OTHER_VERSION)
def dequantized(
    g: Builder, x: Value, scale: Value, zero: Any = None, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    dtype = FROM_ONNX[output_dtype] if output_dtype else scale.dtype
    if block_size and not _takes(g, "DequantizeLinear", [x], dtype, {"block_size": block_size}):
        x = x if (steps := unpacked(g, x)) is None else steps
    x, scale, zero = (v if v is None or is_held(g, v.dtype) else widened(g, v) for v in (x, scale, zero))
    scale, zero, where = _granularity(g, scale, zero, axis, block_size)
    attributes = where if dtype == scale.dtype else {**where, "output_dtype": output_dtype}
    if _takes(g, "DequantizeLinear", [x, scale, zero], dtype, attributes):
        return g.node("DequantizeLinear", [x, scale, zero], attributes, 1)[0]
    x, scale, zero = (widened(g, v) for v in (x, scale, zero))
    inner = compute_dtype(dtype)
    if not where and x.dtype in _BYTES and g.has("DequantizeLinear"):
        return g.cast(g.op("DequantizeLinear", x, g.cast(scale, torch.float32), zero), dtype)
    # After a Cast, a runtime would fold the weight into floats, and take several times the memory.
    is_kept = x.dtype in _BYTES and g.has("DequantizeLinear")
    steps = g.op("DequantizeLinear", x, g.constant(1.0), g.constant(0, x.dtype)) if is_kept else x
    zero = None if zero is None or (zero.const is not None and not zero.const.any()) else g.cast(zero, inner)
    steps, (scale, zero) = _by_block(g, g.cast(steps, inner), [g.cast(scale, inner), zero], where)
    result = (steps if zero is None else steps - zero) * scale
    return g.cast(g.reshape(result, x.shape) if block_size else result, dtype)


@rule("QuantizeLinear", When.OTHER_VERSION)
def _quantized(
    g: Builder,
    x: Value,
    scale: Value,
    zero: Any = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    dtype = FROM_ONNX[output_dtype] if output_dtype else torch.uint8 if zero is None else zero.dtype
    if zero is None and dtype in _BYTES and not block_size:
        zero = g.full(scale.shape, 0, dtype)
    scale, zero, where = _granularity(g, scale, zero, axis, block_size)
    is_float = dtype in WIDER and dtype not in INTEGER_RANGES
    options = {"output_dtype": output_dtype if zero is None else 0, "precision": precision}
    attributes = {**where, **{name: value for name, value in options.items() if value}}
    attributes.update({"saturate": 0} if is_float and not saturate else {})
    if x.is_floating and _takes(g, "QuantizeLinear", [x, scale, zero], dtype, attributes):
        return g.node("QuantizeLinear", [x, scale, zero], attributes, 1)[0]
    if is_float:
        refuse(f"This opset cannot round to {dtype_name(dtype)}" + " in blocks" * bool(block_size) + ".")
    scale, zero = widened(g, scale), widened(g, zero)
    inner = FROM_ONNX[precision] if precision else scale.dtype if scale.is_floating else torch.float32
    zero = None if zero is None else g.cast(zero, torch.float32)
    steps, (scale, zero) = _by_block(g, g.cast(x, inner), [g.cast(scale, inner), zero], where)
    # Rounded first, since adding an odd number would change which neighbour is even.
    steps = g.op("Round", g.cast(steps / scale, torch.float32))
    steps = steps if zero is None else steps + zero
    steps, wide = g.reshape(steps, x.shape) if block_size else steps, WIDER.get(dtype, dtype)
    if dtype in _BYTES and g.has("QuantizeLinear"):
        return g.op("QuantizeLinear", steps, g.constant(1.0), g.constant(0, dtype))
    result = g.cast(g.clip(steps, *(INTEGER_RANGES.get(dtype) or limits(dtype))), wide)
    return result if wide == dtype else Narrow(g, result, dtype)


@rule("QLinearMatMul", When.OTHER_VERSION)
def _product_with_any_scales(g: Builder, *inputs: Value) -> Value:
    return g.op("QLinearMatMul", *(g.cast(x, torch.float32) if i in (1, 4, 6) else x for i, x in enumerate(inputs)))
