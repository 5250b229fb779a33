"""Rules for activation functions."""

import functools
import math
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.table import When, rule

# Each function as x * P(x^2) / Q(x^2): the point from which it is 1, and the coefficients of P and Q from the constant
# on. They are least-squares fits, reweighted to level the relative error, which in float32 stays below 5e-7.
_ODD_RATIONALS = {
    "Erf": (
        4.25,
        (1.1283791, 0.19354309, 0.05310148, 0.0038832577, 0.00028456366, 1.986794e-06),
        (1.0, 0.50485563, 0.11534918, 0.015207079, 0.0011855497, 3.7420177e-05),
    ),
    "Tanh": (
        10.0,
        (1.0, 0.13381036, 0.0034956003, 2.0609268e-05, 1.33548905e-08),
        (1.0, 0.4671435, 0.025877029, 0.0003285654, 7.776658e-07),
    ),
}
_KEEP_SMALL_NUMBERS = "Add Mul Div Clip Max Min Concat Gather Reshape Slice Squeeze Transpose Unsqueeze".split()


@rule("Erf Tanh", rounds=True, error=5e-7)
def _odd_rational(g: Builder, x: Value, node: NodeSpec) -> Value | None:
    if x.dtype != torch.float32:
        return None
    reach, *polynomials = _ODD_RATIONALS[node.op_type]
    x = g.clip(x, -reach, reach)
    square = x * x
    above, below = (functools.reduce(lambda total, c: square * total + c, p[::-1]) for p in polynomials)
    return g.clip(x * above / below, -1, 1)


@rule("Erf", fault="erf-of-nan")
def _erf_with_nan(g: Builder, x: Value) -> Value:
    return g.op("Where", g.op("IsNaN", x), x, g.plain("Erf", x))


@rule("HardSwish", When.BEFORE_WIDENING)
def _hard_swish(g: Builder, x: Value) -> Value:
    return x * g.op("HardSigmoid", x, alpha_f=1 / 6, beta_f=0.5)


@rule("Relu", When.BEFORE_WIDENING)
def _relu_of_integers(g: Builder, x: Value) -> Value | None:
    return None if x.is_floating else g.op("Max", x, 0)


rule("Sigmoid", rounds=True)(lambda g, x: g.op("Reciprocal", g.op("Exp", -x) + 1))
rule("Sigmoid", rounds=True)(lambda g, x: g.op("Tanh", x * 0.5) * 0.5 + 0.5)
rule("Softsign", rounds=True)(lambda g, x: x / (g.op("Abs", x) + 1))
rule("Mish", rounds=True)(lambda g, x: x * g.op("Tanh", g.op("Softplus", x)))
rule("HardSigmoid", rounds=True)(lambda g, x, alpha=0.2, beta=0.5: g.clip(x * alpha + beta, 0, 1))
rule("Relu")(lambda g, x: g.clip(x, 0))
rule("Relu")(lambda g, x: g.op("Where", x < 0, 0, x))


@rule("Log", When.ALWAYS)
def _log_of_sigmoid(g: Builder, x: Value) -> Value | None:
    """ONNX Runtime's Sigmoid is off by up to 2e-7, however small the result. A logarithm would show that."""
    if not all(map(g.has, ("Exp", "Neg", "Reciprocal"))) or (precise := _with_precise_sigmoid(g, x, 4)) is x:
        return None
    return g.op("Log", precise)


def _with_precise_sigmoid(g: Builder, x: Any, depth: int) -> Any:
    """`x`, with the formula in place of each Sigmoid that it comes from through at most `depth` simple nodes."""
    if x is None or (node := x.producer) is None or x.dtype != torch.float32:
        return x
    if node.op_type == "Sigmoid":
        return g.op("Reciprocal", g.op("Exp", -node.inputs[0]) + 1)
    if not depth or node.op_type not in _KEEP_SMALL_NUMBERS:
        return x
    inputs = [_with_precise_sigmoid(g, operand, depth - 1) for operand in node.inputs]
    if all(new is old for new, old in zip(inputs, node.inputs)):
        return x
    return g.assume_shape(g.node(node.op_type, inputs, node.attributes, 1)[0], x.shape)


@rule("Softplus", rounds=True)
def _softplus(g: Builder, x: Value) -> Value:
    small = g.op("Exp", -g.op("Abs", x))
    rounded = small + 1
    # The last term gives back what the rounding of 1 + small took away.
    return g.op("Relu", x) + (g.op("Log", rounded) + (small - (rounded - 1)) / rounded)


@rule("Gelu", rounds=True)
def _gelu(g: Builder, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (g.op("Tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))) + 1)
    return x * 0.5 * (g.op("Erf", x * math.sqrt(0.5)) + 1)


@rule("PRelu")
def _prelu(g: Builder, x: Value, slope: Any) -> Value:
    return g.op("Relu", x) + g.op("Relu", -x) * -slope


rule("LeakyRelu", rounds=True)(lambda g, x, alpha=0.01: _prelu(g, x, alpha))


def _exponential_unit(g: Builder, x: Value, alpha: float, input_scale: float = 1) -> Value:
    return g.op("Relu", x) + g.scale(g.op("Exp", g.op("Relu", -x) * -input_scale) - 1, alpha)


rule("Elu", rounds=True)(lambda g, x, alpha=1.0: _exponential_unit(g, x, alpha))
rule("Celu", rounds=True)(lambda g, x, alpha=1.0: _exponential_unit(g, x, alpha, 1 / alpha))
rule("Selu", rounds=True)(lambda g, x, alpha=1.67326319, gamma=1.05070102: g.op("Elu", x, alpha_f=alpha) * gamma)


@rule("Softmax LogSoftmax", rounds=True)
def _softmax(g: Builder, x: Value, axis: int | None = None, *, node: NodeSpec) -> Value:
    # Until opset 13 the operators flatten from their axis onward.
    axes = [-1 if axis is None else axis] if g.opset >= 13 else range((1 if axis is None else axis) % x.rank, x.rank)
    shifted = x - g.reduce("ReduceMax", x, axes, keepdim=True)
    powers = g.op("Exp", shifted)
    total = g.reduce("ReduceSum", powers, axes, keepdim=True)
    return shifted - g.op("Log", total) if node.op_type == "LogSoftmax" else powers / total


@rule("LogSoftmax", When.ALWAYS)
def _log_softmax_with_nan(g: Builder, x: Value, axis: int | None = None, *, node: NodeSpec) -> Value | None:
    """ONNX Runtime's float64 kernel gives finite numbers beside a NaN."""
    return _softmax(g, x, axis, node=node) if x.dtype == torch.float64 and g.may_be_nan(x) else None


@rule("Softmax LogSoftmax Hardmax", When.OTHER_VERSION)
def _softmax_of_any_version(g: Builder, x: Value, axis: int, node: NodeSpec) -> Value | None:
    if axis == -1 and not x.has_rank and g.opset >= 11:
        return g.op(node.op_type, x, axis_i=-1)
    if (node.opset or g.opset) >= 13:
        return g.softmax(node.op_type, x, axis)
    return g.reshape(g.softmax(node.op_type, g.flatten(x, axis), -1), x.shape) if g.opset >= 13 else None


@rule("PRelu", When.OTHER_VERSION)
def _prelu_of_any_version(g: Builder, x: Value, slope: Value, node: NodeSpec) -> Value | None:
    """Before opset 7, a vector has a slope for each channel."""
    if (node.opset or g.opset) >= 7:
        return None
    return g.op("PRelu", x, g.along(slope, 1, x.rank) if slope.rank == 1 else slope)
