"""float8, and bfloat16 where the opset lacks it, are computed in float32. Each result is rounded as PyTorch's is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import BFLOAT16_SINCE, Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.lowering.compound import NarrowFloat
from torch_onnx_legacy.rewrites.algorithms.float_formats import from_bits, rounded
from torch_onnx_legacy.source.graph import Node, Stored
from torch_onnx_legacy.tensors.dtypes import STORAGE_SINCE, dtype_name
from torch_onnx_legacy.tensors.weights import ModelWeight, Weight

_FLOAT8 = frozenset(dtype for dtype in STORAGE_SINCE if dtype.is_floating_point)
_MOVING = frozenset(f"aten::{name}" for name in "cat stack clone index index_select gather embedding repeat".split())
# They work from the format's own limits or spacing.
_INEXACT = frozenset(f"aten::{name}" for name in "nan_to_num nextafter rand rand_like uniform".split())


def is_narrow(g: Builder, dtype: Any) -> bool:
    return g.opset < BFLOAT16_SINCE if dtype is torch.bfloat16 else isinstance(dtype, torch.dtype) and dtype in _FLOAT8


def load(g: Builder, stored: Stored) -> NarrowFloat:
    """A float8 weight keeps its one byte in the file."""
    tensor, name, dtype = stored.tensor, stored.name or "weight", stored.tensor.dtype
    if not stored.is_weight:
        return NarrowFloat(g.constant(tensor.float()), dtype)
    g.store.model_weights.append(weight := ModelWeight(tensor, name))
    origin = Origin.BUFFER if stored.is_buffer else Origin.PARAMETER

    def as_stored(convert: Callable[[torch.Tensor], torch.Tensor], kind: torch.dtype) -> Value:
        return g.store.initializer(Weight(convert, [weight], kind, tensor.shape), name, origin)

    if dtype == torch.bfloat16:
        return NarrowFloat(as_stored(torch.Tensor.float, torch.float32), dtype)
    bits = as_stored(lambda x: x.view(torch.int8), torch.int8)
    return NarrowFloat(from_bits(g, g.cast(bits, torch.int64), dtype), dtype)


def involves_narrow(g: Builder, node: Node, args: list[Any]) -> bool:
    if not node.operator.name.startswith(("aten::", "alias::", "number::")):
        return False
    for var in node.outputs:
        if var.hint is not None and is_narrow(g, var.hint.dtype):
            return True
    kinds = set(map(type, args))
    return NarrowFloat in kinds or (list in kinds and any(NarrowFloat in map(type, x) for x in args if type(x) is list))


def in_float32(g: Builder, node: Node, args: list[Any], lower: Callable[[list[Any]], Sequence[Any]]) -> Sequence[Any]:
    """`lower` gives the node's results for other arguments."""
    operator, first = node.operator, args[0].dtype if args and isinstance(args[0], NarrowFloat) else None
    if operator.full_name == "aten::view.dtype":
        return lower(args)
    if operator.name in _INEXACT:
        refuse("It has no form for float8, nor for bfloat16 at this opset. Call it on x.float().")

    def wide(arg: Any) -> Any:
        if isinstance(arg, list):
            return [wide(item) for item in arg]
        if isinstance(arg, Value) and (arg.dtype == torch.bfloat16 or is_narrow(g, arg.dtype)):
            g.check_dtype(arg.dtype)
            return g.cast(arg, torch.float32)
        return arg.wide if isinstance(arg, NarrowFloat) else torch.float32 if is_narrow(g, arg) else arg

    is_moving = operator.name in _MOVING or any(p.is_viewed for p in operator.parameters)
    sources = {x.dtype for x in (args[0] if args and isinstance(args[0], list) else args[:1]) if hasattr(x, "dtype")}

    def narrowed(result: Any, dtype: torch.dtype | None) -> Any:
        if dtype is None or getattr(result, "dtype", None) != torch.float32:
            return result
        if not is_narrow(g, dtype):
            return g.cast(result, dtype) if dtype == torch.bfloat16 else result
        if is_moving and sources == {dtype}:
            return NarrowFloat(result, dtype)
        if not dtype.is_signed:
            refuse(f"It has no form that rounds to {dtype_name(dtype)}.")
        return NarrowFloat(rounded(g, result, dtype), dtype)

    # A node without a hint is a step of a write, and keeps the dtype of the tensor that is written.
    return [narrowed(x, var.hint.dtype if var.hint else first) for x, var in zip(lower(wide(args)), node.outputs)]
