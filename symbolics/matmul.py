"""Matrix products and linear layers."""

from torch_onnx_legacy.lowering.values import Scalar
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic


@symbolic("aten::matmul", "aten::mm", "aten::bmm", "aten::mv", "aten::dot")
def matmul(g: GraphContext, a: Value, b: Value) -> Value:
    return g.op("MatMul", a, b)


@symbolic("aten::linear")
def linear(g: GraphContext, x: Value, weight: Value, bias: Value | None = None) -> Value:
    # Quantizers and runtimes' fusions look for exactly these two forms.
    if x.rank == 2 and weight.rank == 2:
        return _gemm(g, x, weight, bias, transB_i=1)
    product = g.op("MatMul", x, g.swap_axes(weight, 0, -1))
    return product if bias is None else product + bias


def _gemm(g: GraphContext, a: Value, b: Value, c: Value | None, **attributes: float | None) -> Value:
    if c is None and g.opset < 11:
        c = g.constant([0], a.dtype)
    return g.op("Gemm", a, b, c, **attributes)


@symbolic("aten::addmm")
def addmm(g: GraphContext, c: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    if (alpha, beta) == (1, 1):
        return _gemm(g, a, b, c)
    return baddbmm(g, c, a, b, beta, alpha)


@symbolic("aten::baddbmm", "aten::addmv")
def baddbmm(g: GraphContext, c: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    product = g.scale(g.op("MatMul", a, b), alpha)
    return product if beta == 0 else product + g.scale(c, beta)  # With beta=0 a NaN in `c` does not spread.
