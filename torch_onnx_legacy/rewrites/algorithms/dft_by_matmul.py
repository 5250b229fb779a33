"""The discrete Fourier transform along the last axis, from matrix products."""

import math
from functools import partial

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.parts import Complex, Operand, as_complex, conjugate, each, times
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.contraction import matmul
from torch_onnx_legacy.tensors.dtypes import real_dtype

_MATRIX_LIMIT = 128  # A longer transform is factored.


def _roots(g: Builder, powers: Value, n: Size, dtype: torch.dtype) -> Complex:
    """exp(-2 pi i powers / n). Whole turns are dropped in integers, where that is exact."""
    if powers.const is not None and isinstance(n, int):
        rest = powers.const % n
        angles = rest.double() * (-2 * math.pi / n)
        # Exact zeros keep real bins real, and so their angles on the right side of pi.
        cos, sin = (torch.where(4 * rest % n == 0, part.round(), part) + 0.0 for part in (angles.cos(), angles.sin()))
        return Complex(g.constant(cos, dtype), g.constant(sin, dtype))
    turns = g.cast(g.op("Mod", powers, n), torch.float64) / g.tensor(n, torch.float64)
    phase = g.cast(turns * (-2 * math.pi), dtype)
    return Complex(g.op("Cos", phase), g.op("Sin", phase))


def basis(g: Builder, rows: Size, columns: Size, n: Size, dtype: torch.dtype) -> Complex:
    """The top left corner of the matrix of the transform of length `n`."""
    return _roots(g, g.unsqueeze(g.arange(rows), [1]) * g.arange(columns), n, dtype)


def resized(g: Builder, x: Value, length: Size) -> Value:
    """The last axis cut, or padded with zeros."""
    kept, others = dims.minimum(x.shape[-1], length), [0] * (x.rank - 1)
    padded = g.pad(g.narrow(x, -1, 0, kept), [*others, 0], [*others, length - kept])
    return g.assume_shape(padded, [*x.shape[:-1], length])


def transform(g: Builder, x: Operand, n: Size, count: Size) -> Complex:
    """The first `count` bins of the unscaled forward transform of `x`, cut or padded to the length `n`."""
    dtype = real_dtype(x.dtype)
    # ONNX Runtime's DFT loses digits at other lengths than powers of two.
    is_native = g.has("DFT") and isinstance(n, int) and n > 1 and n & (n - 1) == 0
    if isinstance(n, int) and n <= _MATRIX_LIMIT and not is_native:
        rows = min(x.shape[-1], n) if isinstance(x.shape[-1], int) else n
        return _by_matrix(g, each(partial(resized, g, length=rows), x), basis(g, rows, count, n, dtype))
    x = each(partial(resized, g, length=n), x)
    if is_native:
        result = _native(g, x)
    elif isinstance(n, int) and (factor := _factor(n)) > 1:
        result = _in_two_steps(g, x, factor, n // factor)
    else:
        result = _by_chirp(g, x)
    result = each(lambda part: g.narrow(part, -1, 0, count), result)
    return result if isinstance(x, Complex) else _with_real_ends(g, result, n)


def _with_real_ends(g: Builder, spectrum: Complex, n: Size) -> Complex:
    """Bins 0 and n / 2 of a real signal are real. A rounding error there would turn an angle of pi into -pi."""
    twice = g.arange(spectrum.shape[-1]) * 2
    is_end = g.op("Equal", twice, 0) | g.op("Equal", twice, n)
    return Complex(spectrum.real, g.op("Where", ~is_end, spectrum.imag, 0))


def _factor(n: int) -> int:
    return max(factor for factor in range(1, math.isqrt(n) + 1) if n % factor == 0)


def _by_matrix(g: Builder, x: Operand, matrix: Complex) -> Complex:
    return times(x, matrix, partial(matmul, g))


def _native(g: Builder, x: Operand) -> Complex:
    pairs = g.stack(x.parts if isinstance(x, Complex) else [x], -1)
    rows = [dims.product(x.shape[:-1]), x.shape[-1]]
    # With three axes, the default axis is the right one at every opset.
    result = g.assume_shape(g.op("DFT", g.reshape(pairs, [*rows, pairs.shape[-1]])), [*rows, 2])
    result = g.reshape(result, [*x.shape, 2])
    return Complex(g.gather(result, -1, 0), g.gather(result, -1, 1))


def _in_two_steps(g: Builder, x: Operand, rows: Size, columns: Size) -> Complex:
    """Cooley and Tukey: lay the signal out as a matrix, transform its columns, twiddle, and transform its rows."""
    dtype, batch = real_dtype(x.dtype), x.shape[:-1]

    def down_columns(grid: Operand, n: Size) -> Complex:
        grid = each(lambda part: g.swap_axes(part, -1, -2), grid)
        return transform(g, grid, n, n) if isinstance(n, int) else _by_matrix(g, grid, basis(g, n, n, n, dtype))

    first = down_columns(each(lambda part: g.reshape(part, [*batch, rows, columns]), x), rows)
    second = down_columns(times(first, basis(g, columns, rows, rows * columns, dtype)), columns)
    return each(lambda part: g.reshape(g.swap_axes(part, -1, -2), x.shape), second)


def _by_chirp(g: Builder, x: Operand) -> Complex:
    """Bluestein: a prime or dynamic length, as a circular convolution whose length is a square of at least 2n."""
    n, dtype = x.shape[-1], real_dtype(x.dtype)
    side: Size
    if isinstance(n, int):
        side = 8 * (math.isqrt(2 * n) // 8 + 1)
    else:
        side = g.as_size(g.cast(g.op("Sqrt", g.tensor(2 * n, torch.float64)), torch.int64) + 1)
        dims.assume_at_least(side, 1)
    length = side * side
    places = g.arange(length)
    distances = g.op("Where", places < n, places, length - places)
    chirp = _roots(g, distances * distances, 2 * n, dtype)
    head = each(lambda part: g.narrow(part, 0, 0, n), chirp)
    padded = each(partial(resized, g, length=length), times(x, head))
    product = times(_in_two_steps(g, padded, side, side), _in_two_steps(g, conjugate(chirp), side, side))
    convolved = conjugate(_in_two_steps(g, conjugate(product), side, side))
    scaled = each(lambda part: part / g.tensor(length, dtype), head)
    return as_complex(g, times(each(lambda part: g.narrow(part, -1, 0, n), convolved), scaled))
