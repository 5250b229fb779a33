"""Bitwise operators, shifts, powers and divisors of integers, all without passing through floats."""

import itertools
import math
from collections.abc import Callable

import torch

from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, symbolic

from .primitives import absolute, equal, where

_DIGIT_BITS = 4
_BASE = 1 << _DIGIT_BITS


def _bits(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _and_with_mask(g: GraphContext, x: Value, mask: int) -> Value:
    """Each run of ones in the mask is the difference of two remainders."""

    def low_bits(count: int) -> Value:
        if count == 63:  # The modulus would overflow.
            return where(x < 0, x - torch.iinfo(torch.int64).min, x)
        return x if count == 64 else g.op("Mod", x, 1 << count)

    runs = []
    for is_set, group in itertools.groupby(range(64), lambda place: mask >> place & 1):
        if is_set:
            places = list(group)
            runs.append(low_bits(places[-1] + 1) - low_bits(places[0]) if places[0] else low_bits(places[-1] + 1))
    return sum(runs[1:], runs[0]) if runs else x * 0


def _and_by_digits(g: GraphContext, a: Value, b: Value, bits: int) -> Value:
    """Looks up each pair of hexadecimal digits in a table, along a new last axis."""
    units = g.constant([1 << place for place in range(0, bits, _DIGIT_BITS)])
    first, second = (g.op("Mod", g.floor_divide(g.unsqueeze(x, [-1]), units), _BASE) for x in (a, b))
    table = g.constant([i & j for i in range(_BASE) for j in range(_BASE)])
    digits = g.op("Gather", table, first * _BASE + second)
    # ONNX Runtime's ReduceSum is not exact for large integers.
    return g.squeeze(g.op("MatMul", digits, g.unsqueeze(units, [1])), [-1])


def _and(g: GraphContext, a: Value, b: Value) -> Value:
    wide_a, wide_b = g.cast(a, torch.int64), g.cast(b, torch.int64)
    for x, mask in ((wide_a, wide_b), (wide_b, wide_a)):
        if mask.const is not None and not mask.rank:
            return g.cast(_and_with_mask(g, x, int(mask.const)), a.dtype)
    return g.cast(_and_by_digits(g, wide_a, wide_b, _bits(a)), a.dtype)


def _register_bitwise(op_type: str, from_and: Callable[[Value, Value, Value], Value]) -> None:
    name = f"aten::bitwise_{op_type.lower()}"

    @symbolic(name, since=9, promote=common(0, 1))
    def bitwise_9(g: GraphContext, a: Value, b: Value) -> Value:
        """Below opset 18, on two integer tensors, it takes 16 to 128 bytes of memory for each element at run time."""
        return g.op(op_type, a, b) if a.dtype == torch.bool else from_and(a, b, _and(g, a, b))

    @symbolic(name, since=18, promote=common(0, 1))
    def bitwise_18(g: GraphContext, a: Value, b: Value) -> Value:
        return g.op(op_type if a.dtype == torch.bool else f"Bitwise{op_type}", a, b)


_register_bitwise("And", lambda a, b, both: both)
_register_bitwise("Or", lambda a, b, both: a - both + b)
_register_bitwise("Xor", lambda a, b, both: (a - both) + (b - both))


@symbolic("aten::bitwise_not")
def bitwise_not(g: GraphContext, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else -1 - x


def _power_of_two(g: GraphContext, exponent: Value, count: int) -> Value:
    """0 unless the exponent is from 0 to `count` - 1."""
    table = torch.cat([1 << torch.arange(count), torch.tensor([0])])
    index = g.cast(exponent, torch.int64)
    return g.op("Gather", g.constant(table, exponent.dtype), where((index < 0) | (index > count), count, index))


@symbolic("aten::bitwise_left_shift", promote=common(0, 1))
def left_shift(g: GraphContext, x: Value, places: Value) -> Value:
    return x * _power_of_two(g, places, _bits(x))


@symbolic("aten::bitwise_right_shift", promote=common(0, 1))
def right_shift(g: GraphContext, x: Value, places: Value) -> Value:
    divisor = _power_of_two(g, places, _bits(x) - x.dtype.is_signed)
    if divisor.const is not None and divisor.const.all():
        return g.floor_divide(x, divisor)
    only_sign = equal(divisor, 0)
    return where(only_sign, -g.cast(x < 0, x.dtype), g.floor_divide(x, where(only_sign, 1, divisor)))


def integer_power(g: GraphContext, base: Value, exponent: Value) -> Value:
    """By squaring, since runtimes compute Pow in floats."""
    if base.dtype == torch.bool:
        return base | ~exponent
    if exponent.const is not None and not exponent.rank and exponent.const >= 0:
        return _fixed_power(g, base, int(exponent.const))
    if base.const is not None and not base.rank and base.const == 2:
        return _power_of_two(g, exponent, _bits(base))
    # A negative power is 0, but for the bases 1 and -1, where only its parity counts.
    rest = where(exponent < 0, g.op("Mod", exponent, 2), exponent)
    places = _bits(base) if rest.const is None or not rest.numel else int(rest.const.max()).bit_length()
    result, square = g.cast((exponent >= 0) | equal(absolute(base), 1), base.dtype), base
    for _ in range(places):
        half = rest / 2
        result = where(rest > half + half, result * square, result)
        rest, square = half, square * square
    return result


def _fixed_power(g: GraphContext, base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else g.full(base.shape, 1, base.dtype)
    even = _fixed_power(g, base * base, exponent // 2)
    return even * base if exponent % 2 else even


@symbolic("aten::gcd", promote=common(0, 1))
def gcd(g: GraphContext, a: Value, b: Value) -> Value:
    """Takes about 150 nodes for int32, and 300 for int64."""
    are_zero = equal(a, 0) & equal(b, 0)
    a, b = where(are_zero, 1, absolute(a)), absolute(b)
    golden_ratio = (1 + math.sqrt(5)) / 2
    for _ in range(math.ceil(_bits(a) / math.log2(golden_ratio)) + 1):
        divisor = where(equal(b, 0), a, b)
        a, b = divisor, g.op("Mod", a, divisor)
    return where(are_zero, 0, a)


@symbolic("aten::lcm", promote=common(0, 1))
def lcm(g: GraphContext, a: Value, b: Value) -> Value:
    """Takes about 150 nodes for int32, and 300 for int64."""
    divisor = gcd(g, a, b)
    return absolute(a / where(equal(divisor, 0), 1, divisor) * b)
