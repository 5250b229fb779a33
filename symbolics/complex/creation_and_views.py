"""Complex tensors: making them, taking them apart, and the operators that treat both parts alike."""

from functools import partial
from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.builder.parts import Operand, as_complex, conjugate, each
from torch_onnx_legacy.lowering import edges
from torch_onnx_legacy.lowering.compound import Complex
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import complex_dtype

from .operands import convert, same_precision

symbolic("aten::view_as_complex")(edges.from_pairs)
symbolic("aten::complex")(lambda g, real, imag: Complex(*g.broadcast(real, imag)))
symbolic("aten::real", "aten::conj", "aten::_conj", "aten::conj_physical", "aten::_conj_physical")(lambda g, x: x)
symbolic("complex::view_as_real")(lambda g, x: g.stack(x.parts, -1))
symbolic("complex::real")(lambda g, x: x.real)
symbolic("complex::imag")(lambda g, x: x.imag)
symbolic("complex::conj", "complex::_conj", "complex::conj_physical", "complex::_conj_physical")(
    lambda g, x: conjugate(x)
)
symbolic("complex::size", "complex::sym_size")(lambda g, x, dim: x.shape[dim])
symbolic("complex::numel", "complex::sym_numel")(lambda g, x: x.numel)
symbolic("complex::type_as")(lambda g, x, other: convert(g, x, other.dtype))


@symbolic("complex::to", "complex::_to_copy")
def to(g: GraphContext, x: Any, *options: Any, dtype: torch.dtype | None = None, **_: Any) -> Operand:
    given = (getattr(option, "dtype", option) for option in (dtype, *options, x))
    return convert(g, x, next(option for option in given if isinstance(option, torch.dtype)))


def _part(arg: Any, index: int) -> Any:
    if isinstance(arg, list):
        return [_part(item, index) for item in arg]
    return arg.parts[index] if isinstance(arg, Complex) else arg


def on_parts(name: str, g: GraphContext, *args: Any) -> Any:
    # For operators that are linear in their complex arguments, with real coefficients.
    real, imag = (g.call(name, *_part(list(args), index)) for index in (0, 1))
    return [Complex(*pair) for pair in zip(real, imag)] if isinstance(real, (list, tuple)) else Complex(real, imag)


def _joining(name: str, positions: tuple[int, ...], g: GraphContext, *args: Any) -> Any:
    def completed(arg: Any) -> Any:
        return [as_complex(g, item) for item in arg] if isinstance(arg, list) else as_complex(g, arg)

    return on_parts(name, g, *(completed(arg) if index in positions else arg for index, arg in enumerate(args)))


def _writing(name: str, position: int, g: GraphContext, x: Operand, *args: Any) -> Operand:
    # The argument at `position` is written into `x`, and takes its dtype.
    rest = [convert(g, arg, x.dtype) if index == position else arg for index, arg in enumerate(args, 1)]
    return on_parts(name, g, x, *rest) if isinstance(x, Complex) else g.call(name, x, *rest)


_MOVING = """alias clone contiguous detach lift_fresh lift_fresh_copy positive resolve_conj resolve_neg neg
    view.default reshape _unsafe_view flatten ravel unflatten squeeze unsqueeze permute transpose t numpy_T mT movedim
    expand broadcast_to slice select narrow split split.sizes split_with_sizes chunk tensor_split unbind unfold
    index index_select take take_along_dim masked_select flip roll rot90 repeat tile diagonal diag_embed
    tril triu trace fft_fftshift fft_ifftshift"""
_JOINING = {"cat": (0,), "stack": (0,), "hstack": (0,), "vstack": (0,), "dstack": (0,)} | {
    f"where.{overload}": (1, 2) for overload in ("self", "ScalarSelf", "ScalarOther", "Scalar")
}
_WRITING = {
    **dict.fromkeys(("aten::scatter.src", "aten::scatter.value"), 3),
    "aten::masked_scatter": 2,
    **dict.fromkeys(("aten::copy", "aten::fill", "aten::select_scatter", "aten::slice_scatter"), 1),
    **dict.fromkeys(("aten::diagonal_scatter", "alias::narrow_scatter", "alias::assign"), 1),
    "aten::index_put": 2,
    "aten::masked_fill": 2,
    "aten::scatter_add": 3,
    "aten::index_copy": 3,
}
for _name in _MOVING.split():
    symbolic(f"complex::{_name}")(partial(on_parts, f"aten::{_name}"))
for _name, _positions in _JOINING.items():
    symbolic(f"complex::{_name}", promote=same_precision(*_positions))(partial(_joining, f"aten::{_name}", _positions))
for _name, _position in _WRITING.items():
    symbolic(f"complex::{_name.partition('::')[2]}")(partial(_writing, _name, _position))

symbolic("complex::view_as", "complex::reshape_as")(lambda g, x, other: g.call("aten::reshape", x, list(other.shape)))
symbolic("complex::gather")(lambda g, x, dim, index, sparse_grad=False: on_parts("aten::gather", g, x, dim, index))
symbolic("complex::expand_as")(lambda g, x, other: g.call("aten::expand", x, list(other.shape)))
symbolic("complex::mH", "complex::adjoint")(lambda g, x: conjugate(g.call("aten::mT", x)))
symbolic("complex::matrix_H")(lambda g, x: conjugate(g.call("aten::t", x)))


@symbolic("complex::pad")
def pad(g: GraphContext, x: Complex, amounts: list[Size], mode: str = "constant", fill: Any = None) -> Complex:
    return Complex(g.call("aten::pad", x.real, amounts, mode, fill), g.call("aten::pad", x.imag, amounts, mode))


@symbolic("complex::constant_pad_nd")
def constant_pad(g: GraphContext, x: Complex, amounts: list[Size], fill: Any = 0) -> Complex:
    return on_parts("aten::pad", g, x, amounts, "constant", convert(g, fill, x.dtype))


@symbolic("complex::retype")
def write_through_view(g: GraphContext, x: Any, new: Any, view_name: str) -> Operand:
    if view_name == "aten::real":
        return Complex(new, x.imag)
    if view_name == "aten::imag":
        return Complex(x.real, new)
    if view_name == "aten::view_as_real":
        return edges.from_pairs(g, new)
    if view_name == "aten::view_as_complex":
        return g.stack(new.parts, -1)
    return g.call("alias::retype", _part(x, 0), _part(new, 0), view_name)


@symbolic("complex::positions")
def positions(g: GraphContext, x: Complex) -> Value:
    # Element numbers would not show that the view conjugates.
    refuse("as_strided, and writes through conjugated or overlapping views, have no form for complex tensors.")


def _summing(name: str, g: GraphContext, x: Operand, *args: Any, dtype: torch.dtype | None = None) -> Operand:
    return each(lambda part: g.call(name, part, *args), convert(g, x, dtype or x.dtype))


for _name in ("sum", "mean", "cumsum"):
    symbolic(f"complex::{_name}")(partial(_summing, f"aten::{_name}"))


@symbolic("complex::full")
def full(g: GraphContext, shape: list[Size], fill: Any, *, dtype: torch.dtype | None = None) -> Operand:
    element = convert(g, fill, dtype or complex_dtype(torch.get_default_dtype()))
    return each(lambda part: g.call("aten::full", shape, part, dtype=part.dtype), element)


@symbolic("complex::full_like")
def full_like(g: GraphContext, x: Operand, fill: Any, *, dtype: torch.dtype | None = None) -> Operand:
    return full(g, list(x.shape), fill, dtype=dtype or x.dtype)


@symbolic("complex::new_full")
def new_full(g: GraphContext, x: Operand, shape: list[Size], fill: Any, *, dtype: torch.dtype | None = None) -> Operand:
    return full(g, shape, fill, dtype=dtype or x.dtype)


for _name, _fill in {"zeros": 0, "ones": 1, "empty": 0}.items():
    symbolic(f"complex::{_name}")(partial(full, fill=_fill))
    symbolic(f"complex::{_name}_like")(partial(full_like, fill=_fill))
    symbolic(f"complex::new_{_name}")(partial(new_full, fill=_fill))
symbolic("complex::zero")(partial(full_like, fill=0))
symbolic("complex::scalar_tensor")(lambda g, number, *, dtype=None: full(g, [], number, dtype=dtype))
