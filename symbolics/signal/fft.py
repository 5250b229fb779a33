"""`torch.fft`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.parts import Operand, conjugate, each, times
from torch_onnx_legacy.rewrites.algorithms.dft_by_matmul import transform
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype, real_dtype

from ..complex.operands import with_precision

# Which side of the last transformed axis holds only half of a symmetric spectrum, and whether it is an inverse.
_KINDS = {
    "fft": (None, False),
    "ifft": (None, True),
    "rfft": ("output", False),
    "ihfft": ("output", True),
    "hfft": ("input", False),
    "irfft": ("input", True),
}


def _along(g: GraphContext, x: Operand, axis: int, n: Size, half: str | None) -> Operand:
    x = each(lambda part: g.swap_axes(part, axis, -1), x)
    if half == "input":
        # Each bin but 0 and n / 2 also stands for its mirror image, which has the same real contribution.
        count = dims.minimum(x.shape[-1], n // 2 + 1)
        twice = g.arange(count) * 2
        weights = g.cast((twice > 0) & (twice < n), real_dtype(x.dtype)) + 1
        x = times(each(lambda part: g.narrow(part, -1, 0, count), x), weights)
    result = transform(g, x, n, n // 2 + 1 if half == "output" else n)
    return each(lambda part: g.swap_axes(part, axis, -1), result.real if half == "input" else result)


def fft_n(
    kind: str, g: GraphContext, x: Operand, s: Sequence[Size] | None, dim: Sequence[int] | None, norm: str | None
) -> Any:
    """Built from MatMul. A signal of dynamic length n takes about 45 n^1.5 multiplications.

    From opset 17, a static length that is a power of two uses DFT.
    """
    half, inverse = _KINDS[kind]
    axes = g.require_constant(dim) if dim is not None else list(range(x.rank))[-len(s or ()) :]
    sizes = [x.shape[axis] if n == -1 else n for axis, n in zip(axes, s or [-1] * len(axes))]
    if half == "input" and (not s or s[-1] == -1):
        sizes[-1] = 2 * (sizes[-1] - 1)
    precision = real_dtype(x.dtype) if real_dtype(x.dtype).is_floating_point else torch.get_default_dtype()
    x = with_precision(g, x, compute_dtype(precision))
    x = conjugate(x) if inverse else x
    steps = [(axis, n, half if axis == axes[-1] else None) for axis, n in zip(axes, sizes)]
    for axis, n, side in steps if half == "input" else reversed(steps):
        dims.assume_at_least(n, 1)
        x = _along(g, x, axis, n, side)
    x = conjugate(x) if inverse else x
    if norm == "ortho" or (norm == "forward") != inverse:
        total = g.tensor(dims.product(sizes), real_dtype(x.dtype))
        x = each(lambda part: part / (g.op("Sqrt", total) if norm == "ortho" else total), x)
    return with_precision(g, x, precision)


def _fft_1(kind: str, g: GraphContext, x: Operand, n: Size | None, dim: int, norm: str | None) -> Operand:
    return fft_n(kind, g, x, None if n is None else [n], [dim], norm)


_fft_1.__doc__ = fft_n.__doc__
for _kind in _KINDS:
    for _suffix, _function in (("", _fft_1), ("2", fft_n), ("n", fft_n)):
        symbolic(f"aten::fft_{_kind}{_suffix}", f"complex::fft_{_kind}{_suffix}")(partial(_function, _kind))


def _shift(sign: int, g: GraphContext, x: Value, dim: Sequence[int] | None = None) -> Value:
    axes = list(range(x.rank) if dim is None else dim)
    return g.call("aten::roll", x, [sign * (x.shape[axis] // 2) for axis in axes], axes) if axes else x


symbolic("aten::fft_fftshift")(partial(_shift, 1))
symbolic("aten::fft_ifftshift")(partial(_shift, -1))


def _frequencies(is_half: bool, g: GraphContext, n: Size, d: Any = 1.0, *, dtype: torch.dtype | None = None) -> Value:
    dims.assume_at_least(n, 0)
    bins, dtype = g.arange(n // 2 + 1 if is_half else n), dtype or torch.get_default_dtype()
    signed = bins if is_half else g.op("Where", bins < (n + 1) // 2, bins, bins - n)
    return g.cast(signed, dtype) * g.cast(1 / (g.tensor(n, torch.float64) * g.tensor(d, torch.float64)), dtype)


symbolic("aten::fft_fftfreq")(partial(_frequencies, False))
symbolic("aten::fft_rfftfreq")(partial(_frequencies, True))


# What autograd and `vmap` see. The number says whether the result is divided by 1, by the root of n, or by n.
_FORWARD_NORMS = ("backward", "ortho", "forward")


@symbolic("aten::_fft_r2c")
def real_to_complex(g: GraphContext, x: Value, axes: list[int], norm: int, is_one_sided: bool) -> Any:
    return g.call("aten::fft_rfftn" if is_one_sided else "aten::fft_fftn", x, None, axes, _FORWARD_NORMS[norm])


@symbolic("complex::_fft_c2c")
def complex_to_complex(g: GraphContext, x: Any, axes: list[int], norm: int, is_forward: bool) -> Any:
    name, norm = ("aten::fft_fftn", norm) if is_forward else ("aten::fft_ifftn", 2 - norm)
    return g.call(name, x, None, axes, _FORWARD_NORMS[norm])


@symbolic("complex::_fft_c2r")
def complex_to_real(g: GraphContext, x: Any, axes: list[int], norm: int, length: Size) -> Any:
    return g.call(
        "aten::fft_irfftn", x, [*(x.shape[axis] for axis in axes[:-1]), length], axes, _FORWARD_NORMS[2 - norm]
    )
