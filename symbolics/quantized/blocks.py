"""Weights in 4 bits, and scales for each block of a row: `DequantizeLinear` from opset 21, and arithmetic before."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.folding import folds, recipes_of
from torch_onnx_legacy.builder.values import Origin
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.rewrites.narrow_types import is_held, unpacked
from torch_onnx_legacy.rewrites.rules.linear_quantization import dequantized
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic
from torch_onnx_legacy.tensors.dtypes import INT4, UINT4
from torch_onnx_legacy.tensors.weights import Weight, absent_names

from .fake_and_decomposed import dequantize, dequantize_per_group

_RANGES = {INT4: (-8, 7), UINT4: (0, 15), torch.int8: (-128, 127), torch.uint8: (0, 255)}


def _fits(dtype: torch.dtype, x: torch.Tensor) -> bool:
    low, high = _RANGES[dtype]
    return not x.numel() or (low <= x.min().item() and x.max().item() <= high and bool((x % 1 == 0).all()))


def _narrowed(dtype: torch.dtype, name: str, x: torch.Tensor) -> torch.Tensor:
    if not _fits(dtype, x):  # A checkpoint has given other values than the export saw.
        raise InvalidArgumentError("{!r} must hold whole numbers from {} to {}.".format(name, *_RANGES[dtype]))
    return x.to(torch.int8 if _RANGES[dtype][0] else torch.uint8).view(dtype)


def _stored_as(g: GraphContext, x: Value, dtype: torch.dtype) -> Value | None:
    """None unless `x` has that type, or is a weight whose values fit into it."""
    if x.dtype == dtype or not folds(g.options, [x]):
        return x if x.dtype == dtype else None
    weight, _, name = recipes_of([x])[0]
    if not absent_names([weight]) and not _fits(dtype, weight.evaluate()):
        return None
    recipe = Weight(functools.partial(_narrowed, dtype, name), [weight], dtype, weight.sizes)
    origin = max(x.origin, Origin.BUFFER)
    return g.store.once((x, dtype), lambda: g.store.initializer(recipe, f"{name or 'constant'}.Cast", origin))


def _dequantized(g: GraphContext, x: Value, scale: Value, zero: Value | None, ends: Any, **where: Any) -> Value | None:
    """From the narrowest type that holds the range `ends`. In float32, or None if ONNX has no such form."""
    if not all(type(end) is int for end in ends):
        return None
    if not g.has("DequantizeLinear") or not is_held(g, INT4):
        return _from_pairs(g, x, scale, zero, ends, where["axis_i"], where.get("block_size_i", 0))
    for dtype, (low, high) in _RANGES.items():
        if low <= ends[0] and ends[1] <= high and ("block_size_i" in where or dtype in (INT4, UINT4)):
            integers = [_stored_as(g, value, dtype) for value in (x, zero) if value is not None]
            if None not in integers:
                return g.op("DequantizeLinear", integers[0], g.cast(scale, torch.float32), *integers[1:], **where)
    return None


def _from_pairs(
    g: GraphContext, x: Value, scale: Value, zero: Value | None, ends: Any, axis: int, size: int
) -> Value | None:
    """By arithmetic, from a weight of 4 bits that is stored two to a byte."""
    dtype = next((x for x in (INT4, UINT4) if _RANGES[x][0] <= ends[0] and ends[1] <= _RANGES[x][1]), None)
    if dtype is None or (codes := _stored_as(g, x, dtype)) is None or (steps := unpacked(g, codes)) is None:
        return None
    return dequantized(g, steps, g.cast(scale, torch.float32), zero, axis, size)


def _in_blocks(g: GraphContext, x: Value, scale: Value, zero: Any, ends: Any, axis: int, size: int) -> Value | None:
    if not dims.is_static(x.shape) or x.shape[axis] % size:
        return None
    shape = [length // size if index == axis else length for index, length in enumerate(x.shape)]
    zero = None if zero is None else g.reshape(zero, shape)
    return _dequantized(g, x, g.reshape(scale, shape), zero, ends, axis_i=axis, block_size_i=size)


@symbolic("quantized_decomposed::dequantize_per_channel_group")
def dequantize_in_groups(
    g: GraphContext, x: Value, scale: Value, zero: Value | None, low: int, high: int, _: Any, size: int, dtype: Any
) -> Value:
    g.require_quantization()
    result = _in_blocks(g, x, scale, zero, (low, high), 1, size)
    return dequantize_per_group(g, x, scale, zero, dtype) if result is None else g.cast(result, dtype)


@symbolic("quantized_decomposed::dequantize_per_channel", since=21)
def dequantize_21(
    g: GraphContext, x: Value, scale: Value, zero: Value | None, axis: int, *options: Any, out_dtype: Any = None
) -> Value:
    result = _dequantized(g, x, scale, zero, options[:2], axis_i=axis % x.rank)
    return dequantize(g, x, scale, zero, axis, out_dtype=out_dtype) if result is None else g.cast(result, out_dtype)


@symbolic("torchao::dequantize_affine")
def dequantize_affine(
    g: GraphContext,
    x: Value,
    block: list[Any],
    scale: Value,
    zero: Value | None,
    _: Any,
    low: Any,
    high: Any,
    dtype: Any,
) -> Value:
    long = [axis for axis, size in enumerate(block) if size != 1]
    if len(long) == 1 and dims.is_static(block) and x.dtype in _RANGES:
        ends = _RANGES[x.dtype] if None in (low, high) else (low, high)
        if (result := _in_blocks(g, x, scale, zero, ends, long[0], block[long[0]])) is not None:
            return g.cast(result, dtype)
    split = [size for length, own in zip(x.shape, block) for size in (length // own, own)]
    shared = [1 if index % 2 else size for index, size in enumerate(split)]
    steps = g.reshape(g.cast(x, torch.float32), split)
    steps = steps if zero is None else steps - g.reshape(g.cast(zero, torch.float32), shared)
    return g.cast(g.reshape(steps * g.reshape(g.cast(scale, torch.float32), shared), x.shape), dtype)
