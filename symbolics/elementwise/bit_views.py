"""Reading a tensor's bits as another dtype."""

from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.lowering.compound import NarrowFloat
from torch_onnx_legacy.lowering.narrow_floats import is_narrow
from torch_onnx_legacy.rewrites.algorithms.float_formats import from_bits, holder, to_bits
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import TO_ONNX, dtype_name, is_plain

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(g: GraphContext, x: Any) -> Value:
    """In int64, of which the lowest bytes count."""
    if not x.dtype.is_floating_point:
        return g.cast(x, torch.int64)
    if not x.dtype.is_signed:
        refuse(f"It has no form for the bits of {dtype_name(x.dtype)}.")
    return to_bits(g, x.wide if isinstance(x, NarrowFloat) else g.cast(x, holder(x.dtype)), x.dtype)


def _regrouped(g: GraphContext, bits: Value, size: int, new_size: int) -> Value:
    """Along the last axis, with the low bytes first."""
    if size == new_size:
        return bits
    *batch, length = bits.shape
    base = 1 << 8 * min(size, new_size)
    if new_size < size:
        units = g.constant([base**place for place in range(size // new_size)])
        return g.reshape(g.floor_divide(g.unsqueeze(bits, [-1]), units), [*batch, length * (size // new_size)])
    count = new_size // size
    dims.assume_at_least(length // count, 0)
    groups = g.reshape(bits, [*batch, length // count, count])
    total = g.cast(g.cast(g.gather(groups, -1, count - 1), _SIGNED[size]), torch.int64)
    for place in reversed(range(count - 1)):
        total = total * base + g.op("Mod", g.gather(groups, -1, place), base)
    return total


@symbolic("aten::view.dtype")
def view_as_dtype(g: GraphContext, x: Any, dtype: torch.dtype) -> Any:
    """With another dtype, a float's bits take about 30 nodes below opset 26, and a NaN does not keep its own."""
    if dtype == x.dtype:
        return x
    if not (is_plain(dtype) or is_narrow(g, dtype)):
        refuse("ONNX cannot read these bits as that dtype. Use .to(dtype) if you mean to convert the values.")
    is_castable = isinstance(x, Value) and is_plain(dtype) and torch.bool not in (dtype, x.dtype)
    if is_castable and g.has("BitCast") and dtype.itemsize == x.dtype.itemsize:
        return g.assume_shape(g.op("BitCast", x, to_i=TO_ONNX[dtype]), x.shape)
    bits = _regrouped(g, bits_of(g, x), x.dtype.itemsize, dtype.itemsize)
    if not dtype.is_floating_point:
        return g.cast(g.cast(bits, torch.uint8) if dtype == torch.bool else bits, dtype)
    value = from_bits(g, g.cast(g.cast(bits, _SIGNED[dtype.itemsize]), torch.int64), dtype)
    return NarrowFloat(value, dtype) if is_narrow(g, dtype) else g.cast(value, dtype)
