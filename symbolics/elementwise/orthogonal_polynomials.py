"""The orthogonal polynomials of `torch.special`. A negative degree gives 0."""

from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.lowering.iteration import repeat_while
from torch_onnx_legacy.rewrites.algorithms.primitives import absolute, floor, negated_where, sin, where
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, floating, symbolic

# The polynomial of the degree k + 1, from those of the degrees k and k - 1.
_RECURRENCES: dict[str, Callable[[Value, int, Any, Any], Value]] = {
    "hermite_polynomial_h": lambda x, k, last, before: x * 2 * last - before * (2 * k),
    "hermite_polynomial_he": lambda x, k, last, before: x * last - before * k,
    "laguerre_polynomial_l": lambda x, k, last, before: ((2 * k + 1 - x) * last - before * k) / (k + 1),
    "legendre_polynomial_p": lambda x, k, last, before: (x * (2 * k + 1) * last - before * k) / (k + 1),
}


def _in_a_loop(g: GraphContext, step: Callable[..., Value], x: Value, degrees: Value) -> Value:
    def advance(k: Size, last: Value, before: Value) -> list[Value]:
        return [where(degrees > k, step(x, g.tensor(k, x.dtype), last, before), last), last]

    highest = g.call("aten::amax", g.concat([g.constant([0]), g.reshape(degrees, [degrees.numel])], 0))
    start = [g.cast(degrees > -1, x.dtype), g.full(x.shape, 0, x.dtype)]
    return repeat_while(g, g.as_size(highest), start, advance, lambda *_: True)[0]


def _register_recurrence(name: str, step: Callable[[Value, int, Any, Any], Value]) -> None:
    @symbolic(f"aten::special_{name}", promote=floating(0, 1))
    def unrolled(g: GraphContext, x: Value, degrees: Value) -> Value:
        """A few nodes for each degree up to a constant `n`, or else a Loop."""
        if degrees.const is None:
            return _in_a_loop(g, step, *g.broadcast(x, g.cast(degrees, torch.int64)))
        wanted = degrees.const.long()
        result = g.full(g.broadcast(x, degrees)[0].shape, 0, x.dtype)
        last, before = g.constant(1, x.dtype), g.constant(0, x.dtype)
        for k in range(max(wanted.flatten().tolist(), default=0) + 1):
            if (wanted == k).any():
                result = where(g.constant(wanted == k), last, result)
            last, before = step(x, k, last, before), last
        return result


for _name, _step in _RECURRENCES.items():
    _register_recurrence(_name, _step)


def _second_kind(g: GraphContext, x: Value, degree: Value) -> Value:
    size, count = absolute(x), degree + 1
    angle, rapidity = g.call("aten::acos", size), g.call("aten::acosh", size)
    outside = g.call("aten::sinh", count * rapidity) / g.call("aten::sinh", rapidity)
    value = where(size > 1, outside, where(size >= 1, count, sin(count * angle) / sin(angle)))
    return negated_where((x < 0) & (floor(degree / 2) * 2 < degree), value)


def _register_chebyshev(kind: str, weight: Callable[[Value], Any], is_shifted: bool) -> None:
    """Each kind is U(n) + weight * U(n - 1), where U is the second kind."""

    @symbolic(f"aten::special_{'shifted_' * is_shifted}chebyshev_polynomial_{kind}", promote=floating(0, 1))
    def closed_form(g: GraphContext, x: Value, degree: Value) -> Value:
        """Computed in float64."""
        point = g.cast(x * 2 - 1 if is_shifted else x, torch.float64)
        n = g.cast(g.cast(degree, torch.int64), torch.float64)
        value = _second_kind(g, point, n)
        if kind != "u":
            value = value + _second_kind(g, point, n - 1) * weight(point)
        if g.may_be_infinite(x):  # There, PyTorch's recurrence reaches inf - inf from the degree 3 on.
            value = where(g.op("IsInf", point) & (n < 3), g.op("Pow", point, n), value)
        return g.cast(where(n > 0, value, g.cast(n > -1, n.dtype)), x.dtype)


_WEIGHTS: dict[str, Callable[[Value], Any]] = {"t": lambda x: -x, "u": lambda x: 0, "v": lambda x: -1, "w": lambda x: 1}
for _kind, _weight in _WEIGHTS.items():
    _register_chebyshev(_kind, _weight, is_shifted=False)
    _register_chebyshev(_kind, _weight, is_shifted=True)
