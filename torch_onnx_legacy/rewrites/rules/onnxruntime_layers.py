"""Reads the fused layers of ONNX Runtime's own domain, which its optimizer and its quantizers write into files."""

from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Unusable, Value
from torch_onnx_legacy.rewrites.rules.linear_quantization import dequantized
from torch_onnx_legacy.rewrites.table import When, rule
from torch_onnx_legacy.tensors.dtypes import UINT2, UINT4, compute_dtype
from torch_onnx_legacy.tensors.stored import unpacked
from torch_onnx_legacy.tensors.weights import Weight, weight_of

_CODES = {2: UINT2, 4: UINT4, 8: torch.uint8}


def fused(name: str) -> Callable[[Any], Any]:
    return rule(f"com.microsoft::{name}", When.OTHER_VERSION)


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


fused("Gelu")(lambda g, x: g.op("Gelu", x))
fused("BiasGelu")(lambda g, x, bias: g.op("Gelu", x + bias))
fused("FastGelu")(lambda g, x, bias=None: g.op("Gelu", plus(x, bias), approximate_s="tanh"))
fused("QuickGelu")(lambda g, x, alpha=1.702: x * g.op("Sigmoid", g.scale(x, alpha)))


@rule("SimplifiedLayerNormalization", When.OTHER_VERSION)  # ONNX Runtime keeps it in ONNX's own domain.
def root_mean_square_norm(
    g: Builder, x: Value, gain: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    wide = g.cast(x, compute_dtype(x.dtype))
    root = g.op("Sqrt", g.reduce("ReduceMean", wide * wide, range(axis % x.rank, x.rank), True) + epsilon)
    return g.cast(wide / root * g.cast(gain, wide.dtype), gain.dtype), g.cast(g.op("Reciprocal", root), torch.float32)


def _with_sum(g: Builder, result: Value, total: Value) -> list[Value]:
    absent = Unusable(g, torch.float32, None, "A skip normalization's mean and deviation are only for training.")
    return [result, absent, absent, total]


@fused("SkipLayerNormalization")
def _skip_norm(
    g: Builder, x: Value, skip: Value, gain: Value, shift: Any = None, bias: Any = None, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(x, bias) + skip
    return _with_sum(g, g.op("LayerNormalization", total, gain, shift, epsilon_f=epsilon), total)


@fused("SkipSimplifiedLayerNormalization")
def _simplified_skip_norm(
    g: Builder, x: Value, skip: Value, gain: Value, bias: Any = None, epsilon: float = 1e-12
) -> Any:
    total = plus(x, bias) + skip
    return _with_sum(g, root_mean_square_norm(g, total, gain, epsilon=epsilon)[0], total)


@fused("EmbedLayerNormalization")
def _embeddings(g: Builder, *_: Any, node: NodeSpec, epsilon: float = 1e-12, mask_index_type: int = 1) -> list[Value]:
    """The second output is each row's number of tokens."""
    ids, segments, words, places, kinds, gain, shift, mask, positions = map(node.input, range(9))
    assert ids is not None and words is not None and places is not None
    total = g.gather(words, 0, ids) + g.gather(places, 0, g.arange(ids.shape[1]) if positions is None else positions)
    total = total if kinds is None or segments is None else total + g.gather(kinds, 0, segments)
    if mask is None:
        counts = g.full(ids.shape[:1], 0, torch.int32)
    else:
        counts = g.cast(g.reduce("ReduceSum", g.cast(g.op("Equal", mask, 1), torch.int64), [1]), torch.int32)
    return [g.op("LayerNormalization", total, gain, shift, epsilon_f=epsilon), counts, total]


@fused("FusedMatMul")
def _product(g: Builder, a: Value, b: Value, alpha: float = 1, **flips: int) -> Value:
    def arranged(x: Value, name: str) -> Value:
        x = g.move_axis(x, 0, -2) if flips.get(f"transBatch{name}") else x
        return g.swap_axes(x, -1, -2) if flips.get(f"trans{name}") and x.rank > 1 else x

    return g.scale(g.op("MatMul", arranged(a, "A"), arranged(b, "B")), alpha)


@fused("MatMulNBits")
def _quantized_product(
    g: Builder,
    x: Value,
    codes: Value,
    scales: Value,
    zero: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only allows a runtime to round `x`, which this does not."""
    if groups is not None or weight_prepacked or bits not in _CODES:
        refuse("Its weight has group indices, a layout for one device, or other than 2, 4 or 8 bits.")
    blocks = -(-K // block_size)
    weight, scales = _columns(g, codes, N, K, bits), g.transpose(g.reshape(scales, [N, blocks]), [1, 0])
    if zero is not None and zero.is_floating:
        shifts = g.transpose(g.reshape(zero, [N, blocks]), [1, 0]) * scales
        offsets = g.op("Gather", shifts, g.arange(K) / block_size)
        return plus(g.op("MatMul", x, dequantized(g, weight, scales, None, 0, block_size) - offsets), bias)
    if zero is None:
        middle = torch.full((), 2 ** (bits - 1), dtype=torch.uint8).expand(blocks, N)
        recipe = Weight(lambda: middle.view(_CODES[bits]), (), _CODES[bits], middle.shape)
        zero = g.store.once(
            ("middle", bits, blocks, N), lambda: g.store.initializer(recipe, "zero_point", codes.origin)
        )
    else:
        zero = _columns(g, zero, N, blocks, bits)
    return plus(g.op("MatMul", x, dequantized(g, weight, scales, zero, 0, block_size)), bias)


def _columns(g: Builder, packed: Value, rows: int, length: int, bits: int) -> Value:
    """A weight of `rows` rows of packed numbers, as [length, rows]."""
    if (weight := weight_of(packed.handle)) is None or packed.handle is None or packed.dtype != torch.uint8:
        refuse("Its packed weight must be an initializer of uint8.")

    def compute(data: torch.Tensor) -> torch.Tensor:
        return unpacked(data.reshape(rows, -1), bits)[:, :length].T.contiguous().view(_CODES[bits])

    recipe, name = Weight(compute, [weight], _CODES[bits], (length, rows)), packed.handle.meta["name"]
    return g.store.once(
        ("columns", packed, rows, length, bits), lambda: g.store.initializer(recipe, name, packed.origin)
    )
