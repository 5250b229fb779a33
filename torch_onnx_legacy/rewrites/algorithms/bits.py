"""Bitwise and, shifts and powers, in integer arithmetic."""

import itertools

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, where

_DIGIT_BITS = 4
_BASE = 1 << _DIGIT_BITS


def width(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _and_with_mask(g: Builder, x: Value, mask: int) -> Value:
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


def _and_by_digits(g: Builder, a: Value, b: Value, bits: int) -> Value:
    """Looks up each pair of hexadecimal digits in a table, along a new last axis."""
    units = g.constant([1 << place for place in range(0, bits, _DIGIT_BITS)])
    first, second = (g.op("Mod", g.floor_divide(g.unsqueeze(x, [-1]), units), _BASE) for x in (a, b))
    table = g.constant([i & j for i in range(_BASE) for j in range(_BASE)])
    digits = g.op("Gather", table, first * _BASE + second)
    # ONNX Runtime's ReduceSum is not exact for large integers.
    return g.squeeze(g.op("MatMul", digits, g.unsqueeze(units, [1])), [-1])


def both_bits(g: Builder, a: Value, b: Value) -> Value:
    wide_a, wide_b = g.cast(a, torch.int64), g.cast(b, torch.int64)
    for x, mask in ((wide_a, wide_b), (wide_b, wide_a)):
        if mask.const is not None and not mask.rank:
            return g.cast(_and_with_mask(g, x, int(mask.const)), a.dtype)
    return g.cast(_and_by_digits(g, wide_a, wide_b, width(a)), a.dtype)


def power_of_two(g: Builder, exponent: Value, count: int) -> Value:
    """0 unless the exponent is from 0 to `count` - 1."""
    table = torch.cat([1 << torch.arange(count), torch.tensor([0])])
    index = g.cast(exponent, torch.int64)
    return g.op("Gather", g.constant(table, exponent.dtype), where((index < 0) | (index > count), count, index))


def left_shift(g: Builder, x: Value, places: Value) -> Value:
    return x * power_of_two(g, places, width(x))


def right_shift(g: Builder, x: Value, places: Value) -> Value:
    divisor = power_of_two(g, places, width(x) - x.dtype.is_signed)
    if divisor.const is not None and divisor.const.all():
        return g.floor_divide(x, divisor)
    only_sign = equal(divisor, 0)
    return where(only_sign, -g.cast(x < 0, x.dtype), g.floor_divide(x, where(only_sign, 1, divisor)))


def integer_power(g: Builder, base: Value, exponent: Value) -> Value:
    """By squaring, since runtimes compute Pow in floats."""
    if base.dtype == torch.bool:
        return base | ~exponent
    if exponent.const is not None and not exponent.rank and exponent.const >= 0:
        return _fixed_power(g, base, int(exponent.const))
    if base.const is not None and not base.rank and base.const == 2:
        return power_of_two(g, exponent, width(base))
    # A negative power is 0, but for the bases 1 and -1, where only its parity counts.
    rest = where(exponent < 0, g.op("Mod", exponent, 2), exponent)
    places = width(base) if rest.const is None or not rest.numel else int(rest.const.max()).bit_length()
    result, square = g.cast((exponent >= 0) | equal(absolute(base), 1), base.dtype), base
    for _ in range(places):
        half = rest / 2
        result = where(rest > half + half, result * square, result)
        rest, square = half, square * square
    return result


def _fixed_power(g: Builder, base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else g.full(base.shape, 1, base.dtype)
    even = _fixed_power(g, base * base, exponent // 2)
    return even * base if exponent % 2 else even
