"""The bits of floating numbers, and rounding to a narrow format, in plain arithmetic.

A number of the format `dtype` is held in float32, or in float64 if that is the format.
"""

import math

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.primitives import (
    absolute,
    floor,
    has_minus_sign,
    log,
    minimum,
    nearest,
    negated_where,
    where,
)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def holder(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def _steps(dtype: torch.dtype) -> int:
    """How many numbers lie between two powers of two."""
    candidates = (1 + 2.0 ** -torch.arange(1, 53, dtype=torch.float64)).to(dtype).double()
    return 2 ** int((candidates > 1).sum())


def _powers(dtype: torch.dtype) -> list[float]:
    """The format's normal powers of two, and then infinity."""
    least, most = (math.frexp(bound)[1] - 1 for bound in (torch.finfo(dtype).tiny, torch.finfo(dtype).max))
    return [*(2.0**exponent for exponent in range(least, most + 1)), math.inf]


def _binade(g: Builder, size: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """The greatest of `_powers` that is not above `size`, or the first: its place among them, and its value."""
    powers, info = g.constant(_powers(dtype), size.dtype), torch.finfo(dtype)
    size = where(size > info.tiny, minimum(size, info.max), info.tiny)
    guess = g.cast(floor(log(size) / math.log(2) + (0.5 - math.log2(info.tiny))), torch.int64)
    place = guess - g.cast(size < g.op("Gather", powers, guess), torch.int64)
    return place, g.op("Gather", powers, place)


def rounded(g: Builder, x: Value, dtype: torch.dtype) -> Value:
    """`x.to(dtype).float()` of a float32 tensor."""
    if x.const is not None:
        return g.constant(x.const.to(dtype).float())
    power, steps, most = _binade(g, absolute(x), dtype)[1], _steps(dtype), torch.finfo(dtype).max
    result = nearest(x / power * steps) / steps * power
    if dtype == torch.bfloat16:  # It overflows where float32 does.
        return result
    # Some formats have no infinity, and PyTorch gives NaN or the largest number for it.
    too_large, infinite = torch.tensor([4 * most, math.inf]).to(dtype).tolist()
    result = where(absolute(result) > most, negated_where(x < 0, g.constant(too_large)), result)
    return result if repr(too_large) == repr(infinite) else where(g.op("IsInf", x), x * infinite, result)


def _bits_of(number: float, dtype: torch.dtype) -> int:
    return int(torch.tensor(number).to(dtype).view(_INTEGERS[dtype.itemsize]))


def to_bits(g: Builder, x: Value, dtype: torch.dtype) -> Value:
    """As the signed integer of the same width, in int64. Every NaN is PyTorch's own."""
    size, steps, sign_bit = absolute(x), _steps(dtype), -(1 << 8 * dtype.itemsize - 1)
    place, power = _binade(g, size, dtype)
    is_finite = size < math.inf
    bits = place * steps + g.cast(where(is_finite, size / power * steps, 0), torch.int64)
    bits = where(is_finite, bits, where(size > 0, g.constant(_bits_of(math.inf, dtype)), _bits_of(math.nan, dtype)))
    is_negative = has_minus_sign(x) if _bits_of(-0.0, dtype) else x < 0
    return bits + g.cast(is_negative, torch.int64) * sign_bit


def from_bits(g: Builder, bits: Value, dtype: torch.dtype) -> Value:
    """The inverse of `to_bits`."""
    if dtype.itemsize == 1:
        return g.op("Gather", g.constant(torch.arange(-128, 128).to(torch.int8).view(dtype).float()), bits + 128)
    steps, powers, sign_bit = _steps(dtype), _powers(dtype), -(1 << 8 * dtype.itemsize - 1)
    size = where(bits < 0, bits - sign_bit, bits)
    place = size / steps - g.cast(size > steps - 1, torch.int64)
    value = (
        g.cast(size - place * steps, holder(dtype)) / steps * g.op("Gather", g.constant(powers, holder(dtype)), place)
    )
    return negated_where(bits < 0, where(size > _bits_of(math.inf, dtype), math.nan, value))
