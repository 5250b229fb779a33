"""A quantized layer's weight and bias as initializers, with 8-bit weights staying 8-bit."""

from collections.abc import Callable

import torch

from torch_onnx_legacy.lowering.compound import Quantized
from torch_onnx_legacy.source.packed import Packed
from torch_onnx_legacy.symbolic_helper import GraphContext, Value
from torch_onnx_legacy.tensors.quantization import Grid

_INT32_BIAS_SINCE = 13  # Runtimes that stop at an older opset cannot dequantize int32.


def load_weight(g: GraphContext, packed: Packed, *, transposed: bool = False) -> Quantized:
    g.require_quantization()
    integers, grid = packed.weight.int_repr(), Grid.of(packed.weight)
    axis, name = grid.axis, f"{packed.name}weight"
    if transposed:
        integers, axis, name = integers.t(), None if axis is None else 1 - axis, f"{name}.Transpose"
    stored = g.store.once((packed, transposed), lambda: g.store.weight(integers, name))
    return g.on_grid(stored, Grid(grid.scale, grid.zero_point, axis))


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
