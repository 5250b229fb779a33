"""Dynamically quantized layers, whose weights are stored small and whose inputs and outputs are floats."""

import math
from functools import partial

import torch

from torch_onnx_legacy.lowering.compound import Quantized
from torch_onnx_legacy.source.packed import Packed
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.quantization import Grid

from ..nn.rnn_cells import STEPS, apply_cell
from .static_layers import convolve, multiply, with_rank
from .weights import dequantize_weight, float_bias, load_weight

_SMALLEST_SCALE = 6.1e-5


def value_range(g: GraphContext, x: Value, axes: list[int] | None = None) -> tuple[Value, Value]:
    """The least and the greatest element, widened to include 0."""
    low, high = (g.reduce(op_type, x, axes, keepdim=axes is not None) for op_type in ("ReduceMin", "ReduceMax"))
    return g.op("Min", low, 0), g.op("Max", high, 0)


@symbolic("aten::quantize_per_tensor_dynamic")
def quantize_per_tensor_dynamic(g: GraphContext, x: Value, dtype: torch.dtype, reduce_range: bool) -> Value | Quantized:
    return g.cast(x, dtype) if dtype == torch.float16 else quantize_dynamically(g, x, dtype, reduce_range)


def quantize_dynamically(g: GraphContext, x: Value, dtype: torch.dtype, reduce_range: bool) -> Quantized:
    g.require_quantization()
    if dtype not in (torch.quint8, torch.qint8):
        refuse("ONNX quantizes to 8 bits only. Use torch.quint8 or torch.qint8.")
    levels = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255  # qnnpack ignores it.
    least = 0 if dtype == torch.quint8 else -(levels + 1) // 2
    low, high = value_range(g, x)
    scale = (high - low) / levels
    scale = g.op("Where", scale > 0, scale, 0.1)
    zero_point = g.op("Round", least - low / scale)
    integers = torch.uint8 if dtype == torch.quint8 else torch.int8
    result = g.quantize(x, g.op("Max", scale, _SMALLEST_SCALE), zero_point, dtype=integers)
    if levels == 127 and least == 0:
        g.seven_bits.add(result.integers)
    return result


def half_weight(g: GraphContext, packed: Packed) -> Value:
    """Stored in float16, and cast by a node that a runtime runs once when it loads the file."""
    stored = g.store.once(packed, lambda: g.store.weight(packed.weight.half(), f"{packed.name}weight"))
    return g.cast(stored, torch.float32)


def linear(g: GraphContext, x: Value, packed: Packed, reduce_range: bool = False) -> Value:
    if not packed.weight.is_quantized:
        return g.call("aten::linear", x, half_weight(g, packed), float_bias(g, packed))
    return multiply(g, quantize_dynamically(g, x, torch.quint8, reduce_range), packed)


symbolic("quantized::linear_dynamic", "quantized::linear_dynamic_fp16")(linear)


@symbolic("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16")
def linear_relu(g: GraphContext, x: Value, packed: Packed, reduce_range: bool = False) -> Value:
    return g.op("Relu", linear(g, x, packed, reduce_range))


def _convolution(spatial: int, g: GraphContext, x: Value, packed: Packed, reduce_range: bool = False) -> Value:
    # PyTorch quantizes the result too, on the input's grid.
    packed, quantized = with_rank(g, packed, spatial), quantize_dynamically(g, x, torch.quint8, reduce_range)
    weight = dequantize_weight(g, load_weight(g, packed))
    y = convolve(g, g.dequantize(quantized), weight, float_bias(g, packed), packed)
    return g.dequantize(g.quantize(y, quantized.scale, quantized.zero_point))


for _spatial in (1, 2, 3):
    _names = f"quantized::conv{_spatial}d_dynamic", f"quantized::conv_transpose{_spatial}d_dynamic"
    symbolic(*_names)(partial(_convolution, _spatial))


for _name, _step in STEPS.items():
    _cell = partial(apply_cell, lambda g, x, packed, bias: linear(g, x, packed, True), _step)
    symbolic(f"quantized::quantized_{_name}_cell_dynamic")(_cell)


def _embedding_parts(g: GraphContext, packed: Packed) -> list[Value]:
    integers, grid = packed.weight.int_repr(), Grid.of(packed.weight)
    scale, offset = grid.scale[:, None], (-grid.zero_point * grid.scale)[:, None]
    if packed.weight.dtype == torch.quint4x2:  # Two elements in a byte, and a scale and an offset in float16.
        integers = torch.stack([integers & 15, integers >> 4], -1).flatten()[: math.prod(packed.weight.shape)]
        scale, offset = scale.half().float(), offset.half().float()
    parts = {"weight": integers.reshape(packed.weight.shape), "scale": scale, "offset": offset}
    return [g.store.weight(tensor, packed.name + role) for role, tensor in parts.items()]


@symbolic("quantized::embedding_byte", "quantized::embedding_4bit")
def embedding(g: GraphContext, packed: Packed, indices: Value, pruned_weights: bool = False) -> Value:
    g.require_quantization()
    if pruned_weights:
        refuse("Pruned embeddings have no ONNX form. Export the dense quantized layer.")
    parts = g.store.once(packed, lambda: _embedding_parts(g, packed))
    integers, scale, offset = (g.op("Gather", part, indices) for part in parts)
    return g.cast(integers, torch.float32) * scale + offset


@symbolic("quantized::embedding_bag_byte", "quantized::embedding_bag_4bit")
def embedding_bag(
    g: GraphContext,
    packed: Packed,
    indices: Value,
    offsets: Value | None,
    scale_grad_by_freq: bool,
    mode: int,
    pruned_weights: bool,
    per_sample_weights: Value | None,
    compressed_indices: Value | None,
    include_last_offset: bool,
) -> Value:
    # The quantized kernel sums, whatever its mode.
    rows = embedding(g, packed, indices, pruned_weights)
    if per_sample_weights is not None:
        rows = rows * g.unsqueeze(g.cast(per_sample_weights, torch.float32), [-1])
    if offsets is None:
        return g.reduce("ReduceSum", rows, [1])
    bags = g.call(
        "aten::embedding_bag", rows, g.arange(rows.shape[0]), offsets, False, 0, False, None, include_last_offset
    )
    return bags[0]
