"""A quantized layer's weight and bias as initializers, with 8-bit weights staying 8-bit."""

from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder.values import Origin
from torch_onnx_legacy.lowering.compound import Quantized
from torch_onnx_legacy.source.packed import Packed
from torch_onnx_legacy.symbolic_helper import GraphContext, Value
from torch_onnx_legacy.tensors.quantization import Grid

_INT32_BIAS_SINCE = 13  # Runtimes that stop at an older opset cannot dequantize int32.


def load_weight(g: GraphContext, packed: Packed, x: Quantized | None, *, transposed: bool = False) -> Quantized:
    """The weight of a layer whose input is `x`, or one that keeps to 7 bits if that is None."""
    g.require_quantization()
    integers, grid = packed.weight.int_repr(), Grid.of(packed.weight)
    axis, zero_point = grid.axis, grid.zero_point
    if integers.dtype == torch.int8 and x is not None and x.integers.dtype == torch.uint8 and _may_saturate(axis):
        integers, zero_point = integers.view(torch.uint8) ^ 0x80, zero_point + 128
    if transposed:
        integers, axis = integers.t(), None if axis is None else 1 - axis
    key = packed, integers.dtype, transposed
    stored = g.store.once(key, lambda: g.store.weight(integers, f"{packed.name}weight{'.Transpose' * transposed}"))
    return g.on_grid(stored, Grid(grid.scale, zero_point, axis))


def _may_saturate(axis: int | None) -> bool:
    # x86 without VNNI adds uint8 * int8 products in 16 bits, so PyTorch's x86 configurations, which quantize per
    # channel, keep activations to 7 bits. Others use all 8; with unsigned weights no runtime takes that shortcut.
    return axis is None or torch.backends.quantized.engine == "qnnpack"


def is_risky_weight(g: GraphContext, x: Value, dtype: torch.dtype) -> bool:
    """Whether `x`, quantized to `dtype`, is a signed weight among activations that use all of uint8."""
    return g.has_full_range_activations and dtype == torch.int8 and x.origin in (Origin.BUFFER, Origin.PARAMETER)


def unsigned_zero_point(g: GraphContext, zero_point: Any) -> Value:
    return g.cast(g.settled(zero_point), torch.float32) + 128


def unsigned_if_needed(g: GraphContext, x: Quantized) -> Quantized:
    """A weight that a reference model has just quantized, on the same grid in uint8 if int8 could saturate."""
    made = x.integers.producer
    if made is None or made.op_type != "QuantizeLinear" or made.inputs[1] is not x.scale or not _may_saturate(x.axis):
        return x
    if (source := made.inputs[0]) is None or not is_risky_weight(g, source, x.integers.dtype):
        return x
    return g.quantize(source, x.scale, unsigned_zero_point(g, x.zero_point), x.axis)


def shared_zero_point(g: GraphContext, weight: Quantized) -> Value | None:
    """The one zero point of all channels, which integer kernels need, if there is one."""
    points = weight.zero_point.const
    return g.constant(points.flatten()[0]) if points is not None and len(points.unique()) == 1 else None


def dequantize_weight(g: GraphContext, weight: Quantized) -> Value:
    # A runtime would fuse DequantizeLinear into an integer kernel, and that then rejects unequal zero points.
    return g.dequantize(weight) if shared_zero_point(g, weight) is not None else g.rescale(weight)


def float_bias(g: GraphContext, packed: Packed) -> Value | None:
    return None if packed.bias is None else g.store.weight(packed.bias, f"{packed.name}bias")


def integer_bias(g: GraphContext, packed: Packed, x: Quantized, weight: Quantized, step: float) -> Quantized | None:
    """The bias in units of the products, unless that would overflow or move the result by much of its `step`."""
    if (
        packed.bias is None
        or x.scale.const is None
        or weight.scale.const is None
        or (packed.transpose and weight.axis is not None)
    ):
        return None
    scale = x.scale.const * weight.scale.const
    units = (packed.bias.detach().double() / scale).round()
    if not bool((units.abs() < 2**30).all() and ((units * scale - packed.bias).abs() < step / 4).all()):
        return None
    stored = g.store.once((packed, x.scale), lambda: g.store.weight(units.int(), f"{packed.name}bias.quantized"))
    return g.on_grid(stored, Grid(scale, torch.zeros_like(scale), 0 if scale.dim() else None))


def with_bias(
    g: GraphContext,
    layer: Callable[[Value | None], Value],
    packed: Packed,
    x: Quantized,
    weight: Quantized,
    step: float,
) -> Value:
    """Call a float layer with its bias in the form that a runtime fuses, if that is safe. Its channels are axis 1."""
    bias = integer_bias(g, packed, x, weight, step)
    if bias is None and (plain := float_bias(g, packed)) is not None:
        # A runtime would quantize the layer's own bias whether or not it overflows.
        y = layer(None)
        return y + g.reshape(plain, [1, -1, *[1] * (y.rank - 2)])
    return layer(g.dequantize(bias) if bias is not None and g.opset >= _INT32_BIAS_SINCE else float_bias(g, packed))
