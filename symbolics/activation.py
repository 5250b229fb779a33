"""Activation functions."""

import math

import torch

from torch_onnx_legacy.lowering.values import Scalar
from torch_onnx_legacy.lowering.versioned import axis_of
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, parse_args, symbolic


@symbolic("aten::relu")
def relu(g: GraphContext, x: Value) -> Value:
    return g.op("Relu", x)


@symbolic("aten::sigmoid", promote=floating(0))
def sigmoid(g: GraphContext, x: Value) -> Value:
    return g.op("Sigmoid", x)


@symbolic("aten::silu")
def silu(g: GraphContext, x: Value) -> Value:
    return x * g.op("Sigmoid", x)


@symbolic("aten::hardtanh")
def hardtanh(g: GraphContext, x: Value, low: Scalar = -1, high: Scalar = 1) -> Value:
    return g.clip(x, low, high)


@symbolic("aten::relu6")
def relu6(g: GraphContext, x: Value) -> Value:
    return g.clip(x, 0, 6)


@symbolic("aten::hardsigmoid")
def hardsigmoid(g: GraphContext, x: Value) -> Value:
    return g.op("HardSigmoid", x, alpha_f=1 / 6)


@symbolic("aten::hardswish")
def hardswish(g: GraphContext, x: Value) -> Value:
    return g.op("HardSwish", x)


@symbolic("aten::leaky_relu")
def leaky_relu(g: GraphContext, x: Value, slope: Scalar = 0.01) -> Value:
    if isinstance(slope, (int, float)) and x.dtype != torch.float64:
        return g.op("LeakyRelu", x, alpha_f=slope)
    return g.op("Where", x > 0, x, g.scale(x, slope))


@symbolic("aten::gelu", since=9)
def gelu_9(g: GraphContext, x: Value, approximate: str = "none") -> Value:
    # In the order of operations that ONNX Runtime fuses back into one node.
    if approximate == "tanh":
        gate = g.op("Tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * g.op("Pow", x, 3)))
        return x * 0.5 * (gate + 1)
    return x * (g.op("Erf", x / math.sqrt(2)) + 1) * 0.5


@symbolic("aten::gelu", since=20)
def gelu_20(g: GraphContext, x: Value, approximate: str = "none") -> Value:
    return gelu_9(g, x, approximate) if x.dtype == torch.float64 else g.op("Gelu", x, approximate_s=approximate)


def _register_softmax(name: str, op_type: str) -> None:
    @symbolic(name, since=9)
    @parse_args("v", "i", "dtype")
    def softmax_9(g: GraphContext, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
        # Until opset 13 the operator flattens from its axis onward, so it agrees with torch only on the last axis.
        if not x.rank:
            return g.squeeze(softmax_9(g, g.unsqueeze(x, [0]), 0, dtype), [0])
        moved = g.swap_axes(g.cast(x, dtype), dim, -1)
        return g.swap_axes(g.op(op_type, moved, axis_i=x.rank - 1), dim, -1)

    @symbolic(name, since=13)
    @parse_args("v", "i", "dtype")
    def softmax_13(g: GraphContext, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
        return g.op(op_type, g.cast(x, dtype), axis_i=axis_of(x.rank, dim)) if x.rank else softmax_9(g, x, dim, dtype)


_register_softmax("aten::softmax", "Softmax")
_register_softmax("aten::log_softmax", "LogSoftmax")
