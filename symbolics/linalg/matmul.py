"""Matrix products and linear layers."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.values import Scalar
from torch_onnx_legacy.rewrites.algorithms.contraction import matmul
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, common, parse_args, refuse, symbolic

symbolic("aten::matmul", "aten::mm", "aten::bmm", "aten::mv", "aten::dot", "aten::vdot")(matmul)


@symbolic("aten::_int_mm")
def integer_product(g: GraphContext, a: Value, b: Value) -> Value:
    # As uint8, which every runtime has a kernel for, and none that saturates.
    zeros = [g.constant(128 * (x.dtype == torch.int8), torch.uint8) for x in (a, b)]
    a, b = (g.cast(g.cast(x, torch.int32) + 128, torch.uint8) if x.dtype == torch.int8 else x for x in (a, b))
    return g.op("MatMulInteger", a, b, *zeros)


@symbolic("aten::linear")
def linear(g: GraphContext, x: Value, weight: Value, bias: Value | None = None) -> Value:
    # Quantizers and runtimes' fusions look for exactly these two forms.
    if x.rank == 2 and weight.rank == 2:
        return _gemm(g, x, weight, bias, transB_i=1)
    product = g.op("MatMul", x, g.swap_axes(weight, 0, -1))
    return product if bias is None else product + bias


def _gemm(g: GraphContext, a: Value, b: Value, c: Value | None, **attributes: Any) -> Value:
    if c is None and g.opset < 11:
        c = g.constant([0], a.dtype)
    return g.op("Gemm", a, b, c, **attributes)


@symbolic("aten::addmm")
def addmm(g: GraphContext, c: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    if (alpha, beta) == (1, 1):
        return _gemm(g, a, b, c)
    return baddbmm(g, c, a, b, beta, alpha)


def _add_scaled(g: GraphContext, c: Value, product: Value, beta: Scalar, alpha: Scalar) -> Value:
    product = product if alpha == 1 else g.call("aten::mul", product, g.tensor(alpha, product.dtype))
    if beta == 0:  # Then a NaN in `c` does not spread.
        return product
    c = c if beta == 1 else g.call("aten::mul", c, g.tensor(beta, c.dtype))
    return g.assume_shape(g.call("aten::add", product, c), product.shape)


@symbolic("aten::baddbmm", "aten::addmv")
def baddbmm(g: GraphContext, c: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    return _add_scaled(g, c, matmul(g, a, b), beta, alpha)


@symbolic("aten::addbmm")
def addbmm(g: GraphContext, c: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    return _add_scaled(g, c, g.call("aten::tensordot", a, b, [0, 2], [0, 1]), beta, alpha)


@symbolic("aten::addr", promote=common(0, 1, 2))
def addr(g: GraphContext, c: Value, a: Value, b: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    return _add_scaled(g, c, outer(g, a, b), beta, alpha)


@symbolic("aten::outer")
def outer(g: GraphContext, a: Value, b: Value) -> Value:
    return g.call("aten::mul", g.unsqueeze(a, [1]), b)


@symbolic("aten::linalg_vecdot")
def vecdot(g: GraphContext, a: Value, b: Value, *, dim: int = -1) -> Value:
    return g.cast(g.call("aten::sum", a * b, [dim]), a.dtype)


@symbolic("aten::linalg_multi_dot", "aten::chain_matmul")
def multi_dot(g: GraphContext, factors: list[Value]) -> Value:
    # In PyTorch's order, the cheapest, so that partial products overflow alike. Dynamic sizes count as the example's.
    rows, columns = dims.product(factors[0].shape[:-1]), dims.product(factors[-1].shape[1:])
    sizes = [dims.example(size) or 1 for size in (rows, *(x.shape[0] for x in factors[1:]), columns)]

    @functools.cache
    def best(first: int, end: int) -> tuple[int, int]:
        """The least cost of `factors[first:end]`, and where to cut them for it."""
        cuts = range(first + 1, end)[:: -1 if len(factors) == 3 else 1]  # The first of equal costs wins.
        costs = ((best(first, k)[0] + best(k, end)[0] + sizes[first] * sizes[k] * sizes[end], k) for k in cuts)
        return min(costs, key=lambda pair: pair[0], default=(0, end))

    def product(first: int, end: int) -> Value:
        cut = best(first, end)[1]
        return factors[first] if cut == end else matmul(g, product(first, cut), product(cut, end))

    return product(0, len(factors))


@symbolic("aten::kron", promote=common(0, 1))
def kron(g: GraphContext, a: Value, b: Value) -> Value:
    rank = max(a.rank, b.rank)
    a, b = (g.unsqueeze(x, range(rank - x.rank)) for x in (a, b))
    blocks = g.call("aten::mul", g.unsqueeze(a, range(1, 2 * rank, 2)), g.unsqueeze(b, range(0, 2 * rank, 2)))
    return g.reshape(blocks, [first * second for first, second in zip(a.shape, b.shape)])


@symbolic("aten::linalg_cross", "aten::cross")
def cross(g: GraphContext, a: Value, b: Value, dim: int | None = None) -> Value:
    if dim is None:
        what = "takes the first axis of size 3 for a cross product"
        dim = next(axis for axis, size in enumerate(a.shape) if g.decide(size, 3, what))
    (a1, a2), (b1, b2) = ([g.gather(x, dim, g.constant(order)) for order in ([1, 2, 0], [2, 0, 1])] for x in (a, b))
    return a1 * b2 - a2 * b1


def identity_like(g: GraphContext, x: Value) -> Value:
    """Identity matrices in the shape of `x`."""
    is_diagonal = g.op("Equal", g.unsqueeze(g.arange(x.shape[-2]), [1]), g.arange(x.shape[-1]))
    return g.expand(g.cast(is_diagonal, x.dtype), x.shape)


@symbolic("aten::linalg_matrix_power", "aten::matrix_power")
@parse_args("v", "i")
def matrix_power(g: GraphContext, x: Value, n: int) -> Value:
    """A negative power is a Loop above 64 rows, or at a dynamic size."""
    if n < 0:
        return matrix_power(g, g.call("aten::linalg_inv", x), -n)
    if n < 2:
        return x if n else identity_like(g, x)
    even = matrix_power(g, matmul(g, x, x), n // 2)
    return matmul(g, even, x) if n % 2 else even


@symbolic("aten::_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_mm(
    g: GraphContext, a: Value, b: Value, ends: Value | None = None, bias: Value | None = None, dtype: Any = None
) -> Value:
    """One MatMul for each group of rows, as in a mixture of experts. The number of groups must be static."""
    if b.rank != 3 or bias is not None or dtype not in (None, a.dtype):
        refuse("Only a stack of matrices on the right, with no bias or out_dtype, has an ONNX form.")
    if ends is None:
        return matmul(g, a, b)
    bounds = [0, *(g.as_size(g.gather(ends, 0, group)) for group in range(b.shape[0]))]
    for bound in bounds:
        dims.assume_at_least(bound, 0)
    products = [matmul(g, g.slice(a, 0, *bounds[i : i + 2]), g.gather(b, 0, i)) for i in range(b.shape[0])]
    rest = g.full([a.shape[0] - bounds[-1], b.shape[2]], 0, a.dtype)  # PyTorch leaves these rows uninitialized.
    return g.assume_shape(g.concat([*products, rest], 0), [a.shape[0], b.shape[2]])
