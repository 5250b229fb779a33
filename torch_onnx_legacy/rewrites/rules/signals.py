"""Rules for the Fourier transforms. A complex tensor has a last axis of 2, and a real one of 1."""

from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.parts import Complex, Operand, conjugate, each, times
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.rewrites.algorithms.dft_by_matmul import basis, transform
from torch_onnx_legacy.rewrites.operands import with_shortcuts
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import compute_dtype

_KERNEL_LIMIT = 2048  # The kernel grows with the square of a frame's length, and has 17 MB here.


def _operand(g: Builder, x: Value) -> Operand:
    x = g.cast(x, compute_dtype(x.dtype))
    return g.squeeze(x, [-1]) if int(x.shape[-1]) == 1 else Complex(g.gather(x, -1, 0), g.gather(x, -1, 1))


@rule("DFT", When.OTHER_VERSION)
def _fourier(g: Builder, x: Value, length: Any = None, axis: Any = -2, *, inverse: int, onesided: int) -> Value:
    """From matrix products, but for powers of two where the opset has DFT."""
    along = g.require_constant(g.sizes.with_rank(axis, 0) if isinstance(axis, Value) else axis) % x.rank
    signal = each(lambda part: g.swap_axes(part, along, -1), _operand(g, x))
    is_to_real, size = inverse and onesided, signal.shape[-1]
    n = g.as_size(length) if length is not None else 2 * (size - 1) if is_to_real else size
    dims.assume_at_least(n, 1)
    if is_to_real:  # Each bin but 0 and n / 2 also stands for its mirror image.
        twice = g.arange(count := dims.minimum(size, n // 2 + 1)) * 2
        weights = g.cast((twice > 0) & (twice < n), compute_dtype(x.dtype)) + 1
        signal = times(each(lambda part: g.narrow(part, -1, 0, count), signal), weights)
    if inverse:
        result = each(lambda part: part / g.tensor(n, part.dtype), conjugate(transform(g, conjugate(signal), n, n)))
    else:
        result = transform(g, signal, n, n // 2 + 1 if onesided else n)
    parts = [g.swap_axes(part, along, -1) for part in result.parts[: 1 if is_to_real else 2]]
    return g.cast(g.stack(parts, -1), x.dtype)


@rule("STFT")
def _short_time_fourier(
    g: Builder, x: Value, step: Value, window: Any = None, length: Any = None, onesided: int = 1
) -> Value:
    g = with_shortcuts(g)
    signal, dtype = _operand(g, x if x.rank == 3 else g.unsqueeze(x, [2])), compute_dtype(x.dtype)
    hop = g.as_size(step)
    n = g.as_size(length) if length is not None else signal.shape[1] if window is None else window.shape[0]
    bins, window = n // 2 + 1 if onesided else n, g.full([n], 1, dtype) if window is None else g.cast(window, dtype)
    if isinstance(signal, Value) and dims.is_static((hop, n)) and n <= _KERNEL_LIMIT and dtype == torch.float32:
        kernel = g.unsqueeze(g.concat(basis(g, bins, n, n, dtype).parts, 0) * window, [1])
        both = g.op("Conv", g.unsqueeze(signal, [1]), kernel, kernel_shape_i=[n], strides_i=[hop])
        return g.cast(g.transpose(g.reshape(both, [x.shape[0], 2, bins, both.shape[2]]), [0, 3, 2, 1]), x.dtype)
    reads = g.unsqueeze(g.arange((signal.shape[1] - n) // hop + 1) * hop, [1]) + g.arange(n)
    frames = times(each(lambda part: g.op("Gather", part, reads, axis_i=1), signal), window)
    return g.cast(g.stack(transform(g, frames, n, bins).parts, -1), x.dtype)
