"""Tensors of 2 to 8 bits at opsets that lack their type.

A weight is stored in a wider type, which holds every value, or for 4-bit integers in pairs.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Origin, Unusable, Value
from torch_onnx_legacy.tensors.dtypes import INT2, INT4, STORAGE_SINCE, TO_ONNX, UINT2, UINT4, dtype_name
from torch_onnx_legacy.tensors.stored import WIDER, Widened
from torch_onnx_legacy.tensors.weights import Weight, weight_of

INTEGER_RANGES = {INT4: (-8, 7), UINT4: (0, 15), INT2: (-2, 1), UINT2: (0, 3)}


class Narrow(Unusable):
    """A result of such a type. Only the rules that ask for its `widened` form can use it."""

    def __init__(self, g: Builder, wide: Value, dtype: torch.dtype) -> None:
        super().__init__(
            g, dtype, wide.shape if wide.has_rank else None, f"This opset has no {dtype_name(dtype)} tensors."
        )
        self.wide = wide


def is_held(g: Builder, dtype: torch.dtype) -> bool:
    return g.opset >= STORAGE_SINCE.get(dtype, 0)


def widened(g: Builder, x: Any) -> Any:
    """The same numbers in a plain dtype."""
    if x is None or x.dtype not in WIDER:
        return x
    if isinstance(x, Narrow):
        return x.wide
    if (weight := weight_of(x.handle)) is None:
        return g.op("Cast", x, to_i=TO_ONNX[WIDER[x.dtype]])
    return g.store.once(("widened", x), lambda: g.store.initializer(Widened(weight), x.handle.meta["name"], x.origin))


def pairing_axis(sizes: Sequence[Any]) -> int | None:
    return next((axis for axis in reversed(range(len(sizes))) if sizes[axis] % 2 == 0), None)


def in_pairs(weight: Weight) -> Weight:
    """4-bit integers as uint8: along `pairing_axis`, the first half in the low bits and the second in the high ones.

    Signed ones count from -8.
    """
    axis, least = pairing_axis(weight.sizes), INTEGER_RANGES[weight.torch_dtype][0]
    assert axis is not None

    def compute(codes: torch.Tensor) -> torch.Tensor:
        low, high = ((codes.view(torch.uint8) + -least) & 15).chunk(2, axis)
        return low | (high << 4)

    sizes = [size // 2 if index == axis else size for index, size in enumerate(weight.sizes)]
    return Weight(compute, [weight], torch.uint8, sizes)


def from_pairs(g: Builder, pairs: Value, sizes: Sequence[Any]) -> Value:
    """The numbers from 0 to 15 that `in_pairs` made of a weight of these sizes, in float32."""
    both = g.cast(pairs, torch.int32)
    high = both / 16
    return g.cast(g.op("Concat", both - high * 16, high, axis_i=pairing_axis(sizes)), torch.float32)


def unpacked(g: Builder, x: Value) -> Value | None:
    """A weight of 4-bit integers in float32, from an initializer of the same size. None for any other value."""
    if x.dtype not in (INT4, UINT4) or isinstance(x, Narrow) or (weight := weight_of(x.handle)) is None:
        return None
    if pairing_axis(weight.sizes) is None or not weight.numel:
        return None
    name = g.handle(x).meta["name"]
    pairs = g.store.once(("pairs", x), lambda: g.store.initializer(in_pairs(weight), name, Origin.SIZE))
    steps = from_pairs(g, pairs, weight.sizes)
    return steps - 8 if x.dtype == INT4 else steps
