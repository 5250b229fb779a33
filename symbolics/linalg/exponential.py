"""The matrix exponential, by scaling and squaring."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.iteration import repeat
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, symbolic
from torch_onnx_legacy.tensors.dtypes import compute_dtype

from .matmul import identity_like

# Taylor's polynomial of degree 18 in five products: Bader, Blanes and Casas, "Computing the matrix exponential with an
# optimized Taylor polynomial approximation" (2019). Squaring magnifies rounding, so this follows PyTorch's choice.
_COEFFICIENTS = (  # Of I, A, A^2, A^3 and A^6.
    (0, -0.10036558103014462, -0.00802924648241157, -0.00089213849804573, 0),
    (0, 0.3978497494996451, 1.3678377846041172, 0.49828962252538267, -0.0006378981945947233),
    (-10.967639605296206, 1.680158138789062, 0.05717798464788655, -0.0069821012248805206, 3.349750170860705e-05),
    (-0.09043168323908106, -0.06764045190713819, 0.06759613017704597, 0.029555257042931552, -1.391802575160607e-05),
    (0, 0, -0.09233646193671186, -0.016936493900208172, -1.400867981820361e-05),
)
_EXACT_UP_TO = {torch.float32: 3.010066362817634, torch.float64: 1.090863719290036}
_MOST_WITHOUT_LOOP = 32


@symbolic("aten::linalg_matrix_exp", "aten::matrix_exp")
def matrix_exp(g: GraphContext, a: Value) -> Value:
    """A Loop. Without one, a matrix whose norm is above 4e9 or so gives NaN."""
    if 0 in a.shape:
        return a
    x = g.cast(a, compute_dtype(a.dtype))
    norm = g.reduce("ReduceMax", g.reduce("ReduceSum", absolute(x), [-2], True), [-1], True) / _EXACT_UP_TO[x.dtype]
    norm = where((norm > 1) & (norm < torch.inf), norm, 1)
    halvings = g.op("Ceil", g.call("aten::log2", norm))
    x = x * g.op("Pow", g.constant(0.5, x.dtype), halvings)
    cube = g.op("MatMul", x, squared := g.op("MatMul", x, x))
    powers = identity_like(g, x), x, squared, cube, g.op("MatMul", cube, cube)
    b = [reduce(add, (power * c for power, c in zip(powers, row) if c)) for row in _COEFFICIENTS]
    ninth = g.op("MatMul", b[0], b[4]) + b[3]
    result = b[1] + g.op("MatMul", b[2] + ninth, ninth)

    def square(k: Size, power: Value) -> Sequence[Value]:
        return [where(halvings > g.tensor(k, x.dtype), g.op("MatMul", power, power), power)]

    count: Size = _MOST_WITHOUT_LOOP
    if g.has("Loop"):
        count = g.as_size(g.cast(g.reduce("ReduceMax", g.pad(g.flatten(halvings), [1], [0])), torch.int64))
    else:
        result = where(halvings > count, torch.nan, result)
    return g.cast(repeat(g, count, [result], square)[0], a.dtype)
