"""Rules that keep ONNX Runtime's integer kernels, and its fusions into them, from changing a product's result."""

from collections.abc import Callable, Sequence

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.folding import is_foldable
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites.table import rule

# The optimizer removes these nodes, or moves a DequantizeLinear past them.
_SEEN_THROUGH = frozenset("Cast Expand Flatten Identity MaxPool Pad Reshape Slice Squeeze Transpose Unsqueeze".split())
_INTEGER_OPERANDS = {"MatMulInteger": (1, 3), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}
"""The places of the second factor and of its zero point."""


def _integers_behind(x: Value) -> Value | None:
    """The input of the DequantizeLinear that `x` comes from."""
    while x.producer and x.producer.op_type in _SEEN_THROUGH:
        x = x.producer.inputs[0]
    return x.producer.inputs[0] if x.producer and x.producer.op_type == "DequantizeLinear" else None


def _again(g: Builder, node: NodeSpec, changed: dict[int, Value]) -> Sequence[Value]:
    inputs = [changed.get(place, node.input(place)) for place in range(max(len(node.inputs), max(changed) + 1))]
    return g.node(node.op_type, inputs, node.attributes, node.outputs)


def _remade(g: Builder, x: Value, changes: Callable[[NodeSpec], dict[int, Value]]) -> Value:
    assert x.producer is not None and x.handle is not None
    return g.assume_shape(_again(g, x.producer, changes(x.producer))[x.handle.index], x.shape)


def _unsigned(g: Builder, x: Value | None, like: Value | None = None) -> Value:
    """int8 plus 128, as uint8. For a missing zero point, that in the shape of `like`."""
    if x is None:
        return g.full(() if like is None else like.shape, 128, torch.uint8)
    if x.producer and x.producer.op_type == "QuantizeLinear":
        return _remade(g, x, lambda node: {2: _unsigned(g, node.inputs[2])})
    return g.cast(g.cast(x, torch.int32) + 128, torch.uint8)


def _from_unsigned(g: Builder, x: Value) -> Value:
    """The same floats, dequantized from uint8."""

    def changes(node: NodeSpec) -> dict[int, Value]:
        if node.op_type != "DequantizeLinear":
            return {0: _from_unsigned(g, node.inputs[0])}
        return {0: _unsigned(g, node.inputs[0]), 2: _unsigned(g, node.input(2), node.inputs[1])}

    return _remade(g, x, changes)


def _may_saturate(g: Builder, a: Value | None, b: Value | None) -> bool:
    """x86 without VNNI adds pairs of uint8 * int8 products in 16 bits. The optimizer makes uint8 of an int8 `a`."""
    if a is None or b is None or b.dtype != torch.int8:
        return False
    return b not in g.seven_bits and not (a in g.seven_bits and a.dtype == torch.uint8)


@rule("Conv Gemm MatMul", fault="saturating-products")
def _float_product(g: Builder, a: Value, b: Value, *_: Value, node: NodeSpec, **__: object) -> Sequence[Value] | None:
    is_risky = _may_saturate(g, _integers_behind(a), _integers_behind(b))
    return _again(g, node, {1: _from_unsigned(g, b)}) if is_risky else None


@rule("MatMulInteger QLinearConv QLinearMatMul", fault="saturating-products")
def _integer_product(g: Builder, a: Value, *_: Value, node: NodeSpec, **__: object) -> Sequence[Value] | None:
    places = _INTEGER_OPERANDS[node.op_type]
    if a.dtype != torch.uint8 or not _may_saturate(g, a, node.inputs[places[0]]):
        return None
    return _again(g, node, {place: _unsigned(g, node.input(place)) for place in places})


@rule("MatMulInteger", fault="narrow-integer-layers")
def _product_of_unsigned(g: Builder, a: Value, b: Value, *_: Value, node: NodeSpec) -> Sequence[Value] | None:
    return _again(g, node, {1: _unsigned(g, b), 3: _unsigned(g, node.input(3))}) if b.dtype == torch.int8 else None


@rule("Conv ConvTranspose Gemm MatMul", fault="quantized-float-operands")
def _mixed_product(g: Builder, a: Value, b: Value, *_: Value, node: NodeSpec, **__: object) -> Sequence[Value] | None:
    """A `Sum` of one tensor hides the dequantized factor, so that the optimizer does not quantize the other one."""
    if node.op_type != "MatMul":
        place = 0 if _integers_behind(a) is not None and is_foldable(b) else None
    else:
        weight = _integers_behind(b)
        place = 1 if weight is not None and is_foldable(weight) and _integers_behind(a) is None else None
    if place is None or a.dtype != torch.float32:
        return None
    g.require_operator("Sum", "ONNX Runtime would quantize its float factor")
    return _again(g, node, {place: g.plain("Sum", node.inputs[place])})
