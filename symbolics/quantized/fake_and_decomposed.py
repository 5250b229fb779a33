"""Quantization spelled out on plain tensors: fake quantizers, and the `quantized_decomposed` operators.

Each becomes QuantizeLinear or DequantizeLinear where it stands, on weights too: compilers read the scales there.
"""

from typing import Any

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import limits

from .dynamic_layers import value_range


def _quantize(
    g: GraphContext, x: Value, scale: Any, zero_point: Any, axis: int | None, low: Any, high: Any, dtype: torch.dtype
) -> Any:
    """Onto the integers from `low` to `high`, where QuantizeLinear would use all of `dtype`."""
    x, (low, high) = g.cast(x, torch.float32), g.require_constant([g.settled(low), g.settled(high)])
    if (low, high) != limits(dtype):
        step, zero = (_broadcastable(g, v, axis, x) for v in (scale, zero_point))
        ends = [(end - zero) * step for end in (low, high)]
        x = g.clip(x, *ends) if axis is None else g.op("Min", g.op("Max", x, ends[0]), ends[1])
    result = g.quantize(x, scale, zero_point, axis, dtype)
    if high <= 127 if dtype == torch.uint8 else low >= -64 and high <= 63:
        g.seven_bits.add(result.integers)
    return result


def _broadcastable(g: GraphContext, value: Any, axis: int | None, x: Value) -> Value:
    vector = g.reshape(g.cast(g.settled(value), torch.float32), [] if axis is None else [-1])
    return g.along(vector, None if axis is None else axis % x.rank, x.rank)


@symbolic("aten::fake_quantize_per_channel_affine")
def fake_quantize(
    g: GraphContext, x: Value, scale: Any, zero_point: Any, axis: int | None, low: int, high: int
) -> Value:
    g.require_quantization()
    dtype = next((dtype for dtype in g.quantized_types if limits(dtype)[0] <= low and high <= limits(dtype)[1]), None)
    if dtype is None:
        bits = 8 * g.quantized_types[-1].itemsize
        refuse(f"This opset quantizes to {bits} bits at most, and the range {low} to {high} needs more. Narrow it.")
    return g.cast(g.dequantize(_quantize(g, x, scale, zero_point, axis, low, high, dtype)), x.dtype)


@symbolic("aten::fake_quantize_per_tensor_affine")
def fake_quantize_per_tensor(g: GraphContext, x: Value, scale: Any, zero_point: Any, low: int, high: int) -> Value:
    return fake_quantize(g, x, scale, zero_point, None, low, high)


symbolic("quantized_decomposed::fake_quant_per_channel")(fake_quantize)


@symbolic("aten::_fake_quantize_learnable_per_channel_affine")
def learnable(
    g: GraphContext, x: Value, scale: Value, zero_point: Value, axis: int | None, low: int, high: int, *_: Any
) -> Value:
    whole = g.op("Min", g.op("Max", g.op("Round", g.cast(g.settled(zero_point), torch.float32)), low), high)
    return fake_quantize(g, x, scale, whole, axis, low, high)


@symbolic("aten::_fake_quantize_learnable_per_tensor_affine")
def learnable_per_tensor(
    g: GraphContext, x: Value, scale: Value, zero_point: Value, low: int, high: int, *_: Any
) -> Value:
    return learnable(g, x, scale, zero_point, None, low, high)


@symbolic("aten::fused_moving_avg_obs_fake_quant")
def fused_with_observer(g: GraphContext, x: Value, *args: Any) -> Value:
    """Uses the range that the observer has seen until the export, and does not update it."""
    state, options = [g.settled(arg).const for arg in args[:6]], args[6:]
    if any(tensor is None for tensor in state):
        refuse("Its observer's state is computed at run time. Keep that state in buffers.")
    observes, is_enabled, least, most, scale, zero_point = (tensor.clone() for tensor in state)
    _, low, high, axis, per_channel, _ = options
    if not is_enabled.any():
        return x
    if not least.numel() or not least.isfinite().all():
        refuse("Its observer is not calibrated. Run the model on representative inputs first.")
    # The operator works out the scale anew at each call, so PyTorch is asked for it.
    probe = torch.zeros(least.numel() if per_channel else 1)
    arguments: Any = (
        torch.zeros_like(observes),
        is_enabled,
        least,
        most,
        scale,
        zero_point,
        *options[:3],
        0,
        *options[4:],
    )
    torch.fused_moving_avg_obs_fake_quant(probe[:, None], *arguments)
    return fake_quantize(g, x, g.constant(scale), g.constant(zero_point), axis if per_channel else None, low, high)


def _to_steps(
    g: GraphContext, x: Value, scale: Value, zero_point: Value, low: Any, high: Any, dtype: torch.dtype
) -> Value:
    """By arithmetic, for the schemes that QuantizeLinear does not have."""
    g.require_quantization()
    steps = g.op("Round", g.cast(x, torch.float32) * (1 / g.cast(scale, torch.float32))) + g.cast(
        zero_point, torch.float32
    )
    return g.cast(g.clip(steps, low, high), dtype)


def _from_steps(g: GraphContext, x: Value, scale: Value, zero_point: Value | None, dtype: torch.dtype | None) -> Value:
    g.require_quantization()
    steps = g.cast(x, torch.float32)
    steps = steps if zero_point is None else steps - g.cast(zero_point, torch.float32)
    return g.cast(steps * g.cast(scale, torch.float32), dtype)


@symbolic("quantized_decomposed::quantize_per_channel")
def quantize(
    g: GraphContext, x: Value, scale: Any, zero_point: Any, axis: int | None, low: Any, high: Any, dtype: torch.dtype
) -> Value:
    if dtype in g.quantized_types:
        return _quantize(g, x, scale, zero_point, axis, low, high, dtype).integers
    scale, zero_point = (_broadcastable(g, v, axis, x) for v in (scale, zero_point))
    return _to_steps(g, x, scale, zero_point, low, high, dtype)


@symbolic("quantized_decomposed::quantize_per_tensor")
def quantize_per_tensor(
    g: GraphContext, x: Value, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype
) -> Value:
    return quantize(g, x, scale, zero_point, None, low, high, dtype)


@symbolic("quantized_decomposed::dequantize_per_channel")
def dequantize(
    g: GraphContext,
    x: Value,
    scale: Any,
    zero_point: Any,
    axis: int | None,
    *_: Any,
    out_dtype: torch.dtype | None = None,
) -> Value:
    zero_point = g.full(scale.shape, 0, torch.int64) if zero_point is None else zero_point
    if x.dtype in (*g.quantized_types, torch.int32):
        return g.cast(g.dequantize(g.quantized(x, scale, zero_point, axis)), out_dtype)
    return _from_steps(g, x, _broadcastable(g, scale, axis, x), _broadcastable(g, zero_point, axis, x), out_dtype)


@symbolic("quantized_decomposed::dequantize_per_tensor")
def dequantize_per_tensor(
    g: GraphContext, x: Value, scale: Any, zero_point: Any, *_: Any, out_dtype: torch.dtype | None = None
) -> Value:
    return dequantize(g, x, scale, zero_point, None, out_dtype=out_dtype)


@symbolic("quantized_decomposed::quantize_per_token")
def quantize_per_token(
    g: GraphContext, x: Value, scale: Value, zero_point: Value, low: int, high: int, dtype: torch.dtype
) -> Value:
    g.require_quantization()
    steps = g.cast(x, torch.float32) * (1 / g.cast(scale, torch.float32)) + g.cast(zero_point, torch.float32)
    return g.cast(g.clip(g.op("Round", steps), low, high), dtype)


@symbolic("quantized_decomposed::dequantize_per_token")
def dequantize_per_token(g: GraphContext, x: Value, scale: Value, zero_point: Value, *options: Any) -> Value:
    return _from_steps(g, x, scale, zero_point, options[-1])


@symbolic("quantized_decomposed::quantize_per_channel_group")
def quantize_per_group(
    g: GraphContext, x: Value, scale: Value, zero_point: Value, low: int, high: int, dtype: torch.dtype, size: int
) -> Value:
    rows, scale, zero_point = (g.reshape(v, [scale.numel, -1]) for v in (x, scale, zero_point))
    return g.reshape(quantize_per_token(g, rows, scale, zero_point, low, high, dtype), x.shape)


def dequantize_per_group(g: GraphContext, x: Value, scale: Value, zero_point: Value | None, *options: Any) -> Value:
    rows, column = (g.reshape(v, [scale.numel, -1]) for v in (x, scale))
    zero_point = None if zero_point is None else g.reshape(zero_point, column.shape)
    return g.reshape(_from_steps(g, rows, column, zero_point, options[-1]), x.shape)


@symbolic("quantized_decomposed::convert_element_type")
def convert_element_type(g: GraphContext, x: Value, dtype: torch.dtype) -> Value:
    return g.cast(x, dtype)


def _as_results(g: GraphContext, scale: Value, zero_point: Value) -> tuple[Value, Value]:
    scale, zero_point = (v if v.rank else g.unsqueeze(v, [0]) for v in (scale, zero_point))
    return g.cast(scale, torch.float64), g.cast(zero_point, torch.int64)


@symbolic("quantized_decomposed::choose_qparams")
def choose_qparams(
    g: GraphContext, x: Value, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Value, Value]:
    least, most = value_range(g, g.cast(x, torch.float32))
    scale = g.op("Max", (most - least) / (high - low), eps)
    return _as_results(g, scale, g.clip(low - g.op("Round", least / scale), low, high))


@symbolic("quantized_decomposed::choose_qparams_symmetric")
def choose_symmetric(
    g: GraphContext, x: Value, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Value, Value]:
    reach = g.reduce("ReduceMax", g.op("Abs", g.cast(x, torch.float32)))
    return _as_results(g, g.op("Max", reach / ((high - low) / 2), eps), g.constant(128 if dtype == torch.uint8 else 0))


@symbolic(
    "quantized_decomposed::choose_qparams_per_token_asymmetric",
    "quantized_decomposed::_choose_qparams_per_token_asymmetric_impl",
)
def choose_per_token(g: GraphContext, x: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    least, most = value_range(g, g.cast(x, torch.float32), [-1])
    scale = g.op("Max", (most - least) / 255, torch.finfo(torch.float32).eps)
    return _as_results(g, scale, g.op("Round", g.clip(-128 - least / scale, -128, 127)))
