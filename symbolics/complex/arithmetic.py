"""Arithmetic and products of complex tensors.

Where a part is infinite or NaN, the other part of the result may differ from PyTorch's. So may the sign of a zero.
"""

import math
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder.parts import Operand, as_complex, conjugate, each, times
from torch_onnx_legacy.lowering.compound import Complex
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, has_minus_sign, negated_where, sqrt, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import real_dtype

from .operands import same_precision, with_precision

_BOTH = same_precision(0, 1)
_MULTIPLIED_POWERS = 16


def _scaled(g: GraphContext, x: Operand, factor: Any) -> Operand:
    if isinstance(factor, (int, float)) and factor == 1:
        return x
    return times(x, with_precision(g, factor, real_dtype(x.dtype)))


@symbolic("complex::add", promote=_BOTH)
def add(g: GraphContext, a: Operand, b: Operand, alpha: Any = 1) -> Complex:
    b = _scaled(g, b, alpha)
    if isinstance(a, Complex) and isinstance(b, Complex):
        return Complex(a.real + b.real, a.imag + b.imag)
    z, x = (a, b) if isinstance(a, Complex) else (as_complex(g, b), a)
    return Complex(real := z.real + x, g.expand(z.imag, real.shape))


@symbolic("complex::sub", promote=_BOTH)
def sub(g: GraphContext, a: Operand, b: Operand, alpha: Any = 1) -> Complex:
    left, right = as_complex(g, a), as_complex(g, _scaled(g, b, alpha))
    return Complex(left.real - right.real, left.imag - right.imag)


symbolic("complex::rsub", promote=_BOTH)(lambda g, a, b, alpha=1: sub(g, b, a, alpha))
symbolic("complex::mul", promote=_BOTH)(lambda g, a, b: times(a, b))
symbolic("complex::square")(lambda g, x: times(x, x))
symbolic("complex::reciprocal")(lambda g, x: g.call("aten::div", 1, x))


@symbolic("complex::div.Tensor", "complex::div.Scalar", "complex::div.default", promote=_BOTH)
def div(g: GraphContext, a: Operand, b: Operand) -> Complex:
    if isinstance(b, Value):
        return each(lambda part: part / b, a)
    # Scaled, so that the squares neither overflow nor vanish. A divisor of 0 divides each part.
    size = g.op("Max", absolute(b.real), absolute(b.imag))
    is_zero = equal(size, 0)
    unit = Complex(where(is_zero, 1, b.real / size), where(is_zero, 0, b.imag / size))
    norm = unit.real * unit.real + unit.imag * unit.imag
    return each(lambda part: part / norm / size, times(a, conjugate(unit)))


@symbolic("complex::abs")
def magnitude(g: GraphContext, x: Complex) -> Value:
    return g.call("aten::hypot", x.real, x.imag)


@symbolic("complex::angle")
def angle(g: GraphContext, x: Complex) -> Value:
    return g.call("aten::atan2", x.imag, x.real)


@symbolic("aten::polar")
def polar(g: GraphContext, size: Value, phase: Value) -> Complex:
    return Complex(size * g.call("aten::cos", phase), size * g.call("aten::sin", phase))


@symbolic("complex::sgn")
def direction(g: GraphContext, x: Complex) -> Complex:
    size = magnitude(g, x)
    return each(lambda part: where(equal(size, 0), 0, part / size), x)


@symbolic("complex::exp")
def exp(g: GraphContext, x: Complex) -> Complex:
    result = polar(g, g.call("aten::exp", x.real), x.imag)
    return Complex(result.real, where(equal(x.imag, 0), x.imag, result.imag))  # Not inf * 0 where it overflows.


@symbolic("complex::log")
def log(g: GraphContext, x: Complex) -> Complex:
    return Complex(g.call("aten::log", magnitude(g, x)), angle(g, x))


@symbolic("complex::sqrt")
def square_root(g: GraphContext, x: Complex) -> Complex:
    # The smaller part comes from a division, since a difference would cancel.
    larger = sqrt(magnitude(g, x) * 0.5 + absolute(x.real) * 0.5)
    smaller = where(equal(larger, 0), 0, absolute(x.imag) / larger * 0.5)
    real, imag = where(x.real < 0, smaller, larger), where(x.real < 0, larger, smaller)
    return Complex(real, negated_where(has_minus_sign(x.imag), imag))


@symbolic("complex::pow", promote=_BOTH)
def power(g: GraphContext, x: Operand, exponent: Operand) -> Complex:
    base = as_complex(g, x)
    if isinstance(exponent, Value) and exponent.const is not None and exponent.rank == 0:
        if (fixed := exponent.const.item()) == 0:
            return as_complex(g, g.full(x.shape, 1, exponent.dtype))
        if fixed == 0.5:
            return square_root(g, base)
        if abs(fixed) <= _MULTIPLIED_POWERS and fixed == int(fixed):
            result = base
            for _ in range(abs(int(fixed)) - 1):
                result = times(result, base)
            return result if fixed > 0 else g.call("aten::reciprocal", result)
    result = exp(g, times(log(g, base), exponent))
    vanishes = _equal(g, base, g.constant(0, base.real.dtype)) & (as_complex(g, exponent).real > 0)
    return each(lambda part: where(vanishes, 0, part), result)


def _wave(g: GraphContext, x: Complex, real: tuple[str, str], imag: tuple[str, str]) -> Complex:
    factors = [(g.call(f"aten::{a}", x.real), g.call(f"aten::{b}", x.imag)) for a, b in (real, imag)]
    return Complex(*(where(equal(a, 0) | equal(b, 0), 0, a * b) for a, b in factors))  # Not inf * 0.


symbolic("complex::sin")(lambda g, x: _wave(g, x, ("sin", "cosh"), ("cos", "sinh")))
symbolic("complex::cos")(lambda g, x: conjugate(_wave(g, x, ("cos", "cosh"), ("sin", "sinh"))))
symbolic("complex::sinh")(lambda g, x: _wave(g, x, ("sinh", "cos"), ("cosh", "sin")))
symbolic("complex::cosh")(lambda g, x: _wave(g, x, ("cosh", "cos"), ("sinh", "sin")))


symbolic("complex::rsqrt")(lambda g, x: g.call("aten::reciprocal", square_root(g, x)))
symbolic("complex::log2")(lambda g, x: _scaled(g, log(g, x), 1 / math.log(2)))
symbolic("complex::log10")(lambda g, x: _scaled(g, log(g, x), 1 / math.log(10)))


@symbolic("complex::tanh")
def tanh(g: GraphContext, x: Complex) -> Complex:
    # Beyond 20 the result is 1 even in float64, and the squares would soon overflow.
    sinh, cosh = (g.call(f"aten::{name}", g.clip(x.real, -20, 20)) for name in ("sinh", "cosh"))
    sin, cos = g.call("aten::sin", x.imag), g.call("aten::cos", x.imag)
    return each(lambda part: part / (sinh * sinh + cos * cos), Complex(sinh * cosh, sin * cos))


@symbolic("complex::tan")
def tan(g: GraphContext, x: Complex) -> Complex:
    swapped = tanh(g, Complex(x.imag, x.real))
    return Complex(swapped.imag, swapped.real)


def _variance(name: str, g: GraphContext, x: Complex, *args: Any) -> Value:
    return g.call(name, x.real, *args) + g.call(name, x.imag, *args)


def _deviation(name: str, g: GraphContext, x: Complex, *args: Any) -> Value:
    return sqrt(_variance(name, g, x, *args))


for _overload in ("default", "dim", "correction"):
    symbolic(f"complex::var.{_overload}")(partial(_variance, f"aten::var.{_overload}"))
    symbolic(f"complex::std.{_overload}")(partial(_deviation, f"aten::var.{_overload}"))


@symbolic("complex::eq", promote=_BOTH)
def _equal(g: GraphContext, a: Operand, b: Operand) -> Value:
    left, right = as_complex(g, a), as_complex(g, b)
    return equal(left.real, right.real) & equal(left.imag, right.imag)


symbolic("complex::ne", promote=_BOTH)(lambda g, a, b: ~_equal(g, a, b))
symbolic("complex::isnan")(lambda g, x: g.call("aten::isnan", x.real) | g.call("aten::isnan", x.imag))
symbolic("complex::isinf")(lambda g, x: g.call("aten::isinf", x.real) | g.call("aten::isinf", x.imag))
symbolic("complex::isfinite")(lambda g, x: g.call("aten::isfinite", x.real) & g.call("aten::isfinite", x.imag))


def _product(name: str, g: GraphContext, a: Operand, b: Operand, *args: Any) -> Complex:
    return times(a, b, lambda left, right: g.call(name, left, right, *args))


for _name in ("matmul", "mm", "bmm", "mv", "dot", "outer", "inner", "kron", "tensordot"):
    symbolic(f"complex::{_name}", promote=_BOTH)(partial(_product, f"aten::{_name}"))
symbolic("complex::vdot")(lambda g, a, b: _product("aten::dot", g, conjugate(a), b))


def _layer(name: str, g: GraphContext, x: Complex, weight: Complex, bias: Complex | None = None, *args: Any) -> Complex:
    result = _product(name, g, x, weight, None, *args)
    return result if bias is None else add(g, result, each(lambda b: g.unsqueeze(b, range(1, weight.rank - 1)), bias))


for _name in ("linear", "convolution", "conv1d.default", "conv2d.default", "conv3d.default"):
    symbolic(f"complex::{_name}")(partial(_layer, f"aten::{_name}"))


@symbolic("complex::einsum", promote=same_precision(1))
def einsum(g: GraphContext, equation: str, operands: list[Operand], path: Any = None) -> Complex:
    """Becomes 4 real einsums for two complex operands, and 8 for three."""
    terms: list[tuple[int, list[Value]]] = [(0, [])]  # The power of i, and the parts that it multiplies.
    for operand in operands:
        parts = operand.parts if isinstance(operand, Complex) else (operand,)
        terms = [(turns + index, [*chosen, part]) for turns, chosen in terms for index, part in enumerate(parts)]
    sums: dict[int, Value] = {}
    for turns, chosen in sorted(terms, key=lambda term: term[0]):
        term, total = g.call("aten::einsum", equation, chosen), sums.get(turns % 2)
        sums[turns % 2] = term if total is None else total + term if turns % 4 < 2 else total - term
    return Complex(sums[0], sums[1])


@symbolic("complex::linalg_vector_norm")
def vector_norm(g: GraphContext, x: Operand, *args: Any, dtype: torch.dtype | None = None) -> Value:
    if dtype is not None:
        refuse("It has no ONNX form for complex tensors with `dtype`. Convert the tensor first.")
    return g.call("aten::linalg_vector_norm", g.call("aten::abs", x), *args)
