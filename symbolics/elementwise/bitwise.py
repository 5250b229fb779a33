"""Bitwise operators, shifts and divisors of integers, all without passing through floats."""

import functools
import math

import torch

from torch_onnx_legacy.rewrites.algorithms.bits import left_shift, right_shift, width
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, equal, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, symbolic


def _bitwise(op_type: str, g: GraphContext, a: Value, b: Value) -> Value:
    """Below opset 18, on two integer tensors, it takes 16 to 128 bytes of memory for each element at run time."""
    return g.op(op_type if a.dtype == torch.bool else f"Bitwise{op_type}", a, b)


for _op_type in ("And", "Or", "Xor"):
    symbolic(f"aten::bitwise_{_op_type.lower()}", promote=common(0, 1))(functools.partial(_bitwise, _op_type))
symbolic("aten::bitwise_left_shift", promote=common(0, 1))(left_shift)
symbolic("aten::bitwise_right_shift", promote=common(0, 1))(right_shift)


@symbolic("aten::bitwise_not")
def bitwise_not(g: GraphContext, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else -1 - x


@symbolic("aten::gcd", promote=common(0, 1))
def gcd(g: GraphContext, a: Value, b: Value) -> Value:
    """Takes about 150 nodes for int32, and 300 for int64."""
    are_zero = equal(a, 0) & equal(b, 0)
    a, b = where(are_zero, 1, absolute(a)), absolute(b)
    golden_ratio = (1 + math.sqrt(5)) / 2
    for _ in range(math.ceil(width(a) / math.log2(golden_ratio)) + 1):
        divisor = where(equal(b, 0), a, b)
        a, b = divisor, g.op("Mod", a, divisor)
    return where(are_zero, 0, a)


@symbolic("aten::lcm", promote=common(0, 1))
def lcm(g: GraphContext, a: Value, b: Value) -> Value:
    """Takes about 150 nodes for int32, and 300 for int64."""
    divisor = gcd(g, a, b)
    return absolute(a / where(equal(divisor, 0), 1, divisor) * b)
