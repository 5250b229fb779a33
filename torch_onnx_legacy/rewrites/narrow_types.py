"""Tensors of 2 to 8 bits at opsets that lack their type. A weight is stored in a wider one, which holds every value."""

from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import Unusable, Value
from torch_onnx_legacy.tensors.dtypes import INT2, INT4, STORAGE_SINCE, TO_ONNX, UINT2, UINT4, dtype_name
from torch_onnx_legacy.tensors.stored import WIDER, Widened
from torch_onnx_legacy.tensors.weights import weight_of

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
