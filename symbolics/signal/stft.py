"""The short-time Fourier transform and its inverse."""

from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.parts import Operand, each, times
from torch_onnx_legacy.lowering.compound import Complex
from torch_onnx_legacy.rewrites.algorithms.dft_by_matmul import basis, resized
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import real_dtype

from ..complex.operands import with_precision
from .fft import fft_n

_KERNEL_LIMIT = 512  # The kernel grows with the square of n_fft, and has 1 MB here.


def _window(g: GraphContext, window: Operand | None, length: int | None, n_fft: int, dtype: torch.dtype) -> Operand:
    """Centered in a frame."""
    length = length or n_fft
    window = g.full([length], 1, dtype) if window is None else with_precision(g, window, dtype)
    return each(lambda part: g.pad(part, [(n_fft - length) // 2], [(n_fft - length + 1) // 2]), window)


@symbolic("aten::stft.default", "complex::stft.default")
def stft(
    g: GraphContext,
    x: Operand,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Operand:
    """One Conv if `n_fft` is 512 or less, otherwise an FFT of each frame. The signal's length may be dynamic."""
    if align_to_window:
        refuse("align_to_window=True has no ONNX form. Pad the signal by (n_fft - win_length) // 2 instead.")
    n_fft, hop, win_length = g.require_constant([n_fft, hop or n_fft // 4, win_length])
    dtype = torch.promote_types(x.dtype, x.dtype if window is None else window.dtype)
    x, window = with_precision(g, x, real_dtype(dtype)), _window(g, window, win_length, n_fft, real_dtype(dtype))
    onesided = not dtype.is_complex if onesided is None else onesided
    if isinstance(x, Value) and isinstance(window, Value) and n_fft <= _KERNEL_LIMIT and onesided:
        bins = n_fft // 2 + 1
        kernel = g.concat(basis(g, bins, n_fft, n_fft, dtype).parts, 0) * g.scale(window, n_fft ** (-0.5 * normalized))
        both = g.call("aten::conv1d", g.unsqueeze(x, [-2]), g.unsqueeze(kernel, [1]), None, [hop], [0], [1], 1)
        spectrum = Complex(*g.split(both, [bins, bins], -2))
    else:
        frames = times(g.call("aten::unfold", x, -1, n_fft, hop), window)
        spectrum = fft_n("rfft" if onesided else "fft", g, frames, None, [-1], "ortho" if normalized else None)
        spectrum = each(lambda part: g.swap_axes(part, -1, -2), spectrum)
    return spectrum if return_complex or (return_complex is None and dtype.is_complex) else g.stack(spectrum.parts, -1)


@symbolic("aten::stft.center", "complex::stft.center")
def centered_stft(g: GraphContext, x: Operand, n_fft: int, *args: Any) -> Operand:
    hop, win_length, window, center, mode, *rest = args
    if center:
        x = each(lambda part: g.squeeze(g.call("aten::pad", g.unsqueeze(part, [0]), [n_fft // 2] * 2, mode), [0]), x)
    return stft(g, x, n_fft, hop, win_length, window, *rest)


def _overlap_add(g: GraphContext, frames: Value, hop: int) -> Value:
    """[..., count, n_fft] to a signal. Frames are cut into blocks of one hop, each delayed by its place."""
    *batch, count, n_fft = frames.shape
    blocks, rows = dims.ceil_divide(n_fft, hop), dims.product(batch)
    cut = g.transpose(g.reshape(resized(g, frames, blocks * hop), [rows, count, blocks, hop]), [0, 2, 1, 3])
    delays = g.constant(torch.eye(int(blocks))[:, None, :, None], frames.dtype)
    added = g.call("aten::convolution", cut, delays, None, [1, 1], [0, 0], [1, 1], True, [0, 0], 1)
    return g.reshape(added, [*batch, (count + blocks - 1) * hop])


@symbolic("complex::istft")
def istft(
    g: GraphContext,
    x: Complex,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Operand:
    """The number of frames and `length` may be dynamic."""
    n_fft, step, win_length = g.require_constant([n_fft, hop or n_fft // 4, win_length])
    if window is not None and real_dtype(window.dtype) != x.real.dtype:
        refuse("The window has another precision than the spectrum. Convert one of them.")
    window, count = _window(g, window, win_length, n_fft, x.real.dtype), x.shape[-1]
    spectra = each(lambda part: g.swap_axes(part, -1, -2), x)
    frames = fft_n("ifft" if return_complex else "irfft", g, spectra, [n_fft], [-1], "ortho" if normalized else None)
    energies = each(lambda part: g.expand(part, [count, n_fft]), times(window, window))
    start, total = n_fft // 2 * center, n_fft + step * (count - 1)
    length = total - 2 * start if length is None else length
    dims.assume_at_least(length, 0)

    def joined(pieces: Value) -> Value:
        return g.narrow(_overlap_add(g, pieces, step), -1, start, dims.minimum(length, total - start))

    signal = g.call("aten::div", each(joined, times(frames, window)), each(joined, energies))
    return each(lambda part: resized(g, part, length), signal)
