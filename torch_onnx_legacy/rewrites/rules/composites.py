"""Rules for the operators that are whole computations. Most of the work is in `algorithms/`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.algorithms import bits, contraction, sliding_windows
from torch_onnx_legacy.rewrites.algorithms.accumulation import accumulate, scan
from torch_onnx_legacy.rewrites.algorithms.deformation import as_pointwise
from torch_onnx_legacy.rewrites.algorithms.gaussian_elimination import signed_pivots
from torch_onnx_legacy.rewrites.algorithms.primitives import expm1, log1p
from torch_onnx_legacy.rewrites.algorithms.sliding_windows import Slide
from torch_onnx_legacy.rewrites.operands import ints, with_shortcuts
from torch_onnx_legacy.rewrites.table import When, rule

rule("Log1p", rounds=True)(lambda g, x: log1p(x))
rule("Expm1", rounds=True)(lambda g, x: expm1(x))
rule("Det", rounds=True)(lambda g, x: g.reduce("ReduceProd", signed_pivots(with_shortcuts(g), x), [-1]))
rule("BitwiseNot")(lambda g, x: g.cast(-1 - g.cast(x, torch.int64), x.dtype))


@rule("BitwiseAnd BitwiseOr BitwiseXor")
def _bitwise(g: Builder, a: Value, b: Value, node: NodeSpec) -> Value:
    both = bits.both_bits(with_shortcuts(g), a, b)
    if node.op_type == "BitwiseAnd":
        return both
    return a - both + (b if node.op_type == "BitwiseOr" else b - both)


@rule("BitShift", When.OTHER_VERSION)
@rule("BitShift")
def _shift(g: Builder, x: Value, places: Value, direction: str) -> Value:
    """Opset 28 defines it for signed integers and for any number of places."""
    return (bits.left_shift if direction == "LEFT" else bits.right_shift)(with_shortcuts(g), x, places)


@rule("CumSum CumProd")
def _running(g: Builder, x: Value, axis: Value, exclusive: int = 0, reverse: int = 0, *, node: NodeSpec) -> Value:
    g, is_sum = with_shortcuts(g), node.op_type == "CumSum"
    along = g.require_constant(g.sizes.with_rank(axis, 0)) % x.rank
    x = g.slice(x, along, step=-1) if reverse else x
    if exclusive:
        first = g.full([*x.shape[:along], 1, *x.shape[along + 1 :]], 0 if is_sum else 1, x.dtype)
        x = g.narrow(g.concat([first, x], along), along, 0, x.shape[along])
    # In float64 the product of a part does not overflow where the running one does not.
    wide = g.cast(x, torch.float64 if x.is_floating and not is_sum else None)
    result = accumulate(g, wide, wide.dtype, lambda x: scan(g, x, along, operator.add if is_sum else operator.mul))
    return g.cast(g.slice(result, along, step=-1) if reverse else result, x.dtype)


@rule("Einsum")
def _einsum(g: Builder, *operands: Value, equation: str) -> Value:
    return g.cast(
        contraction.contract(g, *contraction.parsed(with_shortcuts(g), equation, operands)), operands[0].dtype
    )


@rule("Col2Im")
def _columns_to_image(g: Builder, x: Value, image: Value, block: Value, **windows: Sequence[int]) -> Value:
    sizes, widths = ints(g, image), g.require_constant(ints(g, block))
    strides, dilations = (windows.get(name) or [1] * len(sizes) for name in ("strides", "dilations"))
    pads = windows.get("pads") or [0] * 2 * len(sizes)
    axes = list(map(Slide, sizes, widths, strides, pads, pads[len(sizes) :], dilations))
    shape = [x.shape[0], x.shape[1] // dims.product(widths), *widths, *(axis.count for axis in axes)]
    return sliding_windows.overlap_add(g, with_shortcuts(g).reshape(x, shape), axes)


@rule("DeformConv", rounds=True)
def _deformable_convolution(
    g: Builder, x: Value, weight: Value, offset: Value, bias: Any = None, mask: Any = None, **given: Any
) -> Value | None:
    if x.rank != 4:
        return None
    windows = given.get("strides", (1, 1)), given.get("pads", (0, 0)), given.get("dilations", (1, 1))
    operands = as_pointwise(with_shortcuts(g), x, weight, offset, mask, given.get("offset_group", 1), *windows)
    return g.op("Conv", *operands, bias, kernel_shape_i=[1, 1], group_i=given.get("group", 1))
