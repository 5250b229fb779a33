"""Activation functions."""

import functools
import math
from typing import TYPE_CHECKING, Any

import torch

from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.lowering.substitutes.table import instead_of

if TYPE_CHECKING:
    from torch_onnx_legacy.lowering.context import GraphContext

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


def _odd_rational(op_type: str, g: "GraphContext", x: Value) -> Value | None:
    if x.dtype != torch.float32:
        return None
    reach, *polynomials = _ODD_RATIONALS[op_type]
    x = g.clip(x, -reach, reach)
    square = x * x
    above, below = (functools.reduce(lambda total, c: square * total + c, p[::-1]) for p in polynomials)
    return g.clip(x * above / below, -1, 1)


for _op_type in _ODD_RATIONALS:
    instead_of(_op_type, rounds=True)(functools.partial(_odd_rational, _op_type))

instead_of("Sigmoid", rounds=True)(lambda g, x: g.op("Reciprocal", g.op("Exp", -x) + 1))
instead_of("Sigmoid", rounds=True)(lambda g, x: g.op("Tanh", x * 0.5) * 0.5 + 0.5)
instead_of("Softsign", rounds=True)(lambda g, x: x / (g.op("Abs", x) + 1))
instead_of("Mish", rounds=True)(lambda g, x: x * g.op("Tanh", g.op("Softplus", x)))
instead_of("HardSigmoid", rounds=True)(lambda g, x, alpha=0.2, beta=0.5: g.clip(x * alpha + beta, 0, 1))
instead_of("Relu")(lambda g, x: g.clip(x, 0))
instead_of("Relu")(lambda g, x: g.op("Where", x < 0, 0, x))


@instead_of("Softplus", rounds=True)
def _softplus(g: "GraphContext", x: Value) -> Value:
    small = g.op("Exp", -g.op("Abs", x))
    rounded = small + 1
    # The last term gives back what the rounding of 1 + small took away.
    return g.op("Relu", x) + (g.op("Log", rounded) + (small - (rounded - 1)) / rounded)


@instead_of("Gelu", rounds=True)
def _gelu(g: "GraphContext", x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (g.op("Tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))) + 1)
    return x * 0.5 * (g.op("Erf", x * math.sqrt(0.5)) + 1)


@instead_of("PRelu")
def _prelu(g: "GraphContext", x: Value, slope: Any) -> Value:
    return g.op("Relu", x) + g.op("Relu", -x) * -slope


instead_of("LeakyRelu", rounds=True)(lambda g, x, alpha=0.01: _prelu(g, x, alpha))


def _exponential_unit(g: "GraphContext", x: Value, alpha: float, input_scale: float = 1) -> Value:
    return g.op("Relu", x) + g.scale(g.op("Exp", g.op("Relu", -x) * -input_scale) - 1, alpha)


instead_of("Elu", rounds=True)(lambda g, x, alpha=1.0: _exponential_unit(g, x, alpha))
instead_of("Celu", rounds=True)(lambda g, x, alpha=1.0: _exponential_unit(g, x, alpha, 1 / alpha))
instead_of("Selu", rounds=True)(lambda g, x, alpha=1.67326319, gamma=1.05070102: g.op("Elu", x, alpha_f=alpha) * gamma)


def _softmax(is_log: bool, g: "GraphContext", x: Value, axis: int | None = None) -> Value:
    # Until opset 13 the operators flatten from their axis onward.
    axes = [-1 if axis is None else axis] if g.opset >= 13 else range((1 if axis is None else axis) % x.rank, x.rank)
    shifted = x - g.reduce("ReduceMax", x, axes, keepdim=True)
    powers = g.op("Exp", shifted)
    total = g.reduce("ReduceSum", powers, axes, keepdim=True)
    return shifted - g.op("Log", total) if is_log else powers / total


instead_of("Softmax", rounds=True)(functools.partial(_softmax, False))
instead_of("LogSoftmax", rounds=True)(functools.partial(_softmax, True))
