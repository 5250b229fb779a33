"""Random operators. A file draws from PyTorch's distribution, with the runtime's own generator."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Size
from torch_onnx_legacy.rewrites.algorithms.primitives import exp, floor, log, maximum
from torch_onnx_legacy.symbolic_helper import GraphContext, Value, refuse, symbolic
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION, TO_ONNX, compute_dtype, limits


def _check_generator(generator: Any) -> None:
    if generator is not None:
        refuse("ONNX cannot follow a torch.Generator. Drop that argument, or pass the random tensor in as an input.")


def _draw(g: GraphContext, op_type: str, shape: Sequence[Size], dtype: torch.dtype, generator: Any) -> Value:
    """Standard samples, in at least float32."""
    _check_generator(generator)
    for size in shape:
        dims.assume_at_least(size, 0)
    code = TO_ONNX[compute_dtype(dtype)]
    if shape and dims.is_static(shape):
        return g.op(op_type, shape_i=list(shape), dtype_i=code)
    return g.op(f"{op_type}Like", g.full(shape, 0, torch.float32), dtype_i=code)


def _moved(g: GraphContext, samples: Value, shift: Any, scale: Any) -> Value:
    samples = g.scale(samples, scale)
    return samples if shift == 0 else samples + g.tensor(shift, samples.dtype)


def uniform(
    g: GraphContext, shape: Sequence[Size], dtype: torch.dtype, low: Any = 0, high: Any = 1, generator: Any = None
) -> Value:
    samples = _draw(g, "RandomUniform", shape, dtype, generator)
    if dtype in HALF_PRECISION:  # Rounding to the nearest could reach 1.
        spacing = torch.finfo(dtype).eps / 2
        samples = floor(samples / spacing) * spacing
    return g.cast(_moved(g, samples, low, g.call("number::sub", high, low)), dtype)


def _normal(
    g: GraphContext, shape: Sequence[Size], dtype: torch.dtype, mean: Any = 0, std: Any = 1, generator: Any = None
) -> Value:
    return g.cast(_moved(g, _draw(g, "RandomNormal", shape, dtype, generator), mean, std), dtype)


def _integers(g: GraphContext, shape: Sequence[Size], dtype: torch.dtype, *bounds: Any, generator: Any = None) -> Value:
    low, high = (0, *(g.as_size(x) if isinstance(x, Value) else x for x in bounds))[-2:]
    span = high - low
    if not isinstance(span, int) or span <= 2**53:
        steps = g.cast(uniform(g, shape, torch.float64, 0, span, generator), torch.int64)
    elif span <= 2**63:  # More bits than a float64 has.
        halves = _integers(g, [2, *shape], torch.int64, 2**32, generator=generator)
        steps = g.gather(halves, 0, 0) / 2 * 2**32 + g.gather(halves, 0, 1)
        steps = steps if span == 2**63 else g.op("Mod", steps, span)
    else:
        refuse("It draws from more than 2**63 integers. Narrow the range.")
    return g.cast(_moved(g, steps, low, 1), dtype)


def _register_factories(name: str, sample: Callable[..., Value]) -> None:
    @symbolic(f"aten::{name}")
    def by_shape(g: GraphContext, *args: Any, generator: Any = None, dtype: torch.dtype | None = None) -> Value:
        default = torch.int64 if sample is _integers else torch.get_default_dtype()
        return sample(g, args[-1], dtype or default, *args[:-1], generator=generator)

    @symbolic(f"aten::{name}_like")
    def like(g: GraphContext, x: Value, *args: Any, generator: Any = None, dtype: torch.dtype | None = None) -> Value:
        return sample(g, x.shape, dtype or x.dtype, *args, generator=generator)


for _name, _sample in {"rand": uniform, "randn": _normal, "randint": _integers}.items():
    _register_factories(_name, _sample)


def _waiting_times(g: GraphContext, shape: Sequence[Size], dtype: torch.dtype, generator: Any = None) -> Value:
    """Exponentially distributed, and neither 0 nor infinite, since callers take logarithms and quotients."""
    samples = _draw(g, "RandomUniform", shape, dtype, generator)
    return -log(maximum(samples, torch.finfo(samples.dtype).eps / 1024))


def _exponential(g: GraphContext, x: Value, rate: Any, generator: Any) -> Value:
    return _waiting_times(g, x.shape, x.dtype, generator) / rate


def _cauchy(g: GraphContext, x: Value, median: Any, sigma: Any, generator: Any) -> Value:
    angles = uniform(g, x.shape, compute_dtype(x.dtype), -math.pi / 2, math.pi / 2, generator)
    return _moved(g, g.call("aten::tan", angles), median, sigma)


def _geometric(g: GraphContext, x: Value, p: Any, generator: Any) -> Value:
    return g.op("Ceil", _waiting_times(g, x.shape, torch.float32, generator) / -math.log1p(-g.require_constant(p)))


def _register_fill(name: str, sample: Callable[..., Value]) -> None:
    """The functional form of an in-place operator such as `uniform_`."""

    @symbolic(f"aten::{name}")
    def fill(g: GraphContext, x: Value, *args: Any, generator: Any = None) -> Value:
        return g.cast(sample(g, x, *args, generator), x.dtype)


_FILLS: dict[str, Callable[..., Value]] = {
    "uniform": lambda g, x, *args: uniform(g, x.shape, x.dtype, *args),
    "normal_functional": lambda g, x, *args: _normal(g, x.shape, x.dtype, *args),
    "log_normal": lambda g, x, *args: exp(_normal(g, x.shape, compute_dtype(x.dtype), *args)),
    "exponential": _exponential,
    "cauchy": _cauchy,
    "geometric": _geometric,
}
for _name, _sample in _FILLS.items():
    _register_fill(_name, _sample)


@symbolic("aten::random")
def random(g: GraphContext, x: Value, *bounds: Any, generator: Any = None) -> Value:
    if not bounds or bounds[-1] is None:
        largest = int(2 / torch.finfo(x.dtype).eps) if x.is_floating else int(limits(x.dtype)[1])
        bounds = (*bounds[:-1], largest + 1)
    return _integers(g, x.shape, x.dtype, *bounds, generator=generator)


@symbolic("aten::normal")
def normal(
    g: GraphContext, mean: Any, std: Any, shape: Any = None, *, generator: Any = None, dtype: torch.dtype | None = None
) -> Value:
    if tensors := [x for x in (mean, std) if isinstance(x, Value)]:
        shape, dtype = dims.broadcast_shapes(*(x.shape for x in tensors)), tensors[0].dtype
    return _normal(g, shape, dtype or torch.get_default_dtype(), mean, std, generator)


@symbolic("aten::bernoulli")
def bernoulli(g: GraphContext, x: Value, p: Any = None, *, generator: Any = None) -> Value:
    # ONNX's Bernoulli is defined by this comparison, and has no kernel of its own.
    samples = uniform(g, x.shape, torch.float32, generator=generator)
    return g.cast(samples < g.cast(x if p is None else p, torch.float32), x.dtype)


@symbolic("aten::multinomial")
def multinomial(
    g: GraphContext, weights: Value, count: Size, replacement: bool = False, *, generator: Any = None
) -> Value:
    """With `replacement=True`, `num_samples` must be constant."""
    _check_generator(generator)
    scores = g.cast(log(g.cast(weights, compute_dtype(weights.dtype))), torch.float32)
    if not replacement and count != 1:  # The first to finish in a race of exponential clocks.
        return g.top_k(scores - log(_waiting_times(g, weights.shape, torch.float32)), count, -1)[1]
    added = range(2 - weights.rank)
    rows = g.unsqueeze(scores, added)
    picks = g.op("Multinomial", rows, sample_size_i=int(count), dtype_i=TO_ONNX[torch.int64])
    return g.squeeze(g.assume_shape(picks, [rows.shape[0], count]), added)


@symbolic("aten::randperm")
def randperm(g: GraphContext, count: Size, *, generator: Any = None, dtype: torch.dtype | None = None) -> Value:
    """A dynamic count needs opset 10."""
    # Ties would favour the original order, so the keys are as wide as TopK takes them.
    keys = uniform(g, [count], torch.float64 if g.opset >= 11 else torch.float32, generator=generator)
    return g.cast(g.top_k(keys, count, 0)[1], dtype)
