"""Tells how an operator's results would lie in memory, without computing them.

A matrix product's follow from its arguments' sizes, and most layers' from a call on an empty batch. Any other
operator's are those of an earlier call on arguments of the same layouts, so a block that repeats is computed once.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.source.graph import PLAIN_CLASSES, row_major_strides

aten = torch.ops.aten
_FLOATS = frozenset((torch.float32, torch.float64, torch.float16, torch.bfloat16))
_ATOMS = frozenset((int, float, bool, type(None)))


class Layout(NamedTuple):
    dtype: torch.dtype
    sizes: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, x: torch.Tensor) -> "Layout":
        return cls(x.dtype, x.shape, x.stride())

    @classmethod
    def row_major(cls, dtype: torch.dtype, sizes: Sequence[int]) -> "Layout":
        return cls(dtype, sizes, row_major_strides(sizes))

    def allocate(self) -> torch.Tensor:
        """Its pages are not touched, and so cost neither time nor memory."""
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device="cpu")


class Known(NamedTuple):
    layouts: Sequence[Layout]
    multiplications: int = 0
    """What a product takes."""


Layouts = dict[Hashable, Known]
"""By `call_of`."""


class _Unusual(Exception):
    pass


def call_of(func: Any, args: Any, kwargs: Any) -> Hashable | None:
    """All that the results' layouts depend on. None unless the tensors are plain floats or masks, on the CPU.

    An integer may be an index, on which the operator can fail.
    """
    try:
        return func, _described([*args, *kwargs.items()] if kwargs else args), torch.get_default_dtype()
    except _Unusual:
        return None


def _described(items: Sequence[Any]) -> tuple[Any, ...]:
    found: list[Any] = []
    for x in items:
        if type(x) in _ATOMS:
            found += type(x), x
        elif isinstance(x, torch.Tensor):
            is_plain = type(x) in PLAIN_CLASSES and x.is_cpu and x.layout is torch.strided and not x.is_nested
            if not is_plain or (x.dtype not in _FLOATS and x.dtype is not torch.bool and x.dim()):
                raise _Unusual
            found += x.dtype, releases.sizes_of(x), releases.strides_of(x)
        elif isinstance(x, (list, tuple)):
            found.append(_described(x))
        elif isinstance(x, Hashable):
            found += type(x), x
        else:
            raise _Unusual
    return tuple(found)


def of_results(results: Sequence[Any]) -> Known | None:
    """None unless they are plain tensors, of which the first holds floats."""
    is_plain = all(type(x) is torch.Tensor and x.is_cpu and x.layout is torch.strided for x in results)
    return Known([*map(Layout.of, results)]) if is_plain and results[0].dtype in _FLOATS else None


def by_rule(func: Any, args: Any, kwargs: Any) -> Known | None:
    """None leaves the call, and any error, to PyTorch."""
    if func not in _MATRIX_PRODUCTS:
        return _by_empty_batch(func, args, kwargs)
    dtypes = {x.dtype for x in args if x is not None}
    if len(dtypes) != 1 or not dtypes <= _FLOATS or not (found := _MATRIX_PRODUCTS[func](*args)):
        return None
    return Known([Layout.row_major(args[0].dtype, found[0])], found[1])


def _by_empty_batch(func: Any, args: Any, kwargs: Any) -> Known | None:
    """That gives PyTorch's own checks and sizes. With arguments in another order, the strides could be any."""
    x, name = args[0], func._schema.name
    if not isinstance(x, torch.Tensor) or x.dim() < 3 or "attention" in name:
        return None
    if not all(_is_row_major(arg) for arg in (*args, *kwargs.values()) if torch.is_tensor(arg)):
        return None
    is_convolution = func in _CONVOLUTIONS
    others = [y[:0] if not is_convolution and getattr(y, "shape", None) == x.shape else y for y in args[1:]]
    try:
        result = func(x[:0], *others, **kwargs)
    except (RuntimeError, IndexError):
        return None
    results = result if isinstance(result, tuple) else (result,)
    if results[0].dtype not in _FLOATS or results[0].dim() != x.dim() or results[0].shape[0]:
        return None
    found = [Layout.row_major(y.dtype, [x.shape[0], *y.shape[1:]] if y.dim() == x.dim() else y.shape) for y in results]
    if results[0].stride()[1:] != found[0].strides[1:]:
        return None
    return Known(found, math.prod(found[0].sizes) * math.prod(args[1].shape[1:]) if is_convolution else 0)


_Found = tuple[list[int], int] | None
"""The result's sizes, and the multiplications that it takes."""


def _product(rank: int, a: torch.Tensor, b: torch.Tensor) -> _Found:
    left, right = a.shape, b.shape
    if len(left) != rank or len(right) != rank or left[:-2] != right[:-2] or left[-1] != right[-2]:
        return None
    return [*left[:-1], right[-1]], math.prod(left) * right[-1]


def _added_product(rank: int, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> _Found:
    found, sizes = _product(rank, a, b), bias.shape
    fits = found and len(sizes) <= rank and all(own in (1, size) for own, size in zip(sizes[::-1], found[0][::-1]))
    return found if fits else None


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> _Found:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return [*x.shape[:-1], weight.shape[0]], x.numel() * weight.shape[0]


def _is_row_major(x: torch.Tensor) -> bool:
    return 0 not in x.shape and x.stride() == row_major_strides(x.shape)


_MATRIX_PRODUCTS: dict[Any, Callable[..., _Found]] = {
    aten.linear.default: _linear,
    aten.mm.default: functools.partial(_product, 2),
    aten.bmm.default: functools.partial(_product, 3),
    aten.addmm.default: functools.partial(_added_product, 2),
    aten.baddbmm.default: functools.partial(_added_product, 3),
}
_CONVOLUTIONS = (aten.convolution.default, aten._convolution.default)
PRODUCTS = frozenset((*_MATRIX_PRODUCTS, *_CONVOLUTIONS))
