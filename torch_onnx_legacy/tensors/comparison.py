"""Whether a result from the runtime, or from the source graph, is PyTorch's, within what rounding explains."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.tensors.dtypes import dtype_name
from torch_onnx_legacy.tensors.edges import to_edge
from torch_onnx_legacy.tensors.quantization import Grid

RELATIVE = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
STEPS = 3
"""Each quantized layer may round a tie the other way, and later layers add those up."""
_NOISE_FACTOR = 8
_MOST_NOISE = 10  # Times the relative tolerance.


class Tolerance(NamedTuple):
    """An element passes within `atol + rtol * |expected|`. None stands for the default."""

    rtol: float | None = None
    atol: float | None = None
    precision: torch.dtype = torch.float64
    """The coarsest float type that the result is computed in, if that is coarser than its own."""
    is_quantized: bool = False
    step: float | None = None
    """For a float that is computed from quantized values, the scale of their grid, if it is known."""
    of_largest: float | None = None
    """In place of `rtol` and `atol`, the error to allow as a share of the largest expected magnitude."""


class Outcome(NamedTuple):
    problem: str | None = None
    max_error: float | None = None


def compare(expected: Any, actual: torch.Tensor, tolerance: Tolerance, again: Callable[[], Any]) -> Outcome:
    """`again` gives PyTorch's result on nudged arguments, or None. It is called only to judge a near miss."""
    expected = as_tensor(expected, actual)
    if problem := form_problem(expected, actual, exact_sizes=True):
        return Outcome(problem)
    if expected.is_quantized:
        grid = Grid.of(expected)
        tolerance = tolerance._replace(is_quantized=True, step=float(grid.scale.max()))
        expected, actual = expected.dequantize(), grid.apply(actual).dequantize()
    expected = to_edge(expected)
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    if same.all():
        return Outcome(None, 0.0)
    # Equal elements say nothing about rounding, and a fill such as -1e9 among them would inflate the scale.
    want, got = expected[~same].double(), actual[~same].double()
    errors = (want - got).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    if not expected.is_floating_point():
        errors, excess = errors.clamp(min=1), errors.clamp(min=1)  # Large integers may be equal as floats.
    else:
        rtol, atol = _limits(expected, want, tolerance)
        excess = (errors - atol - rtol * want.abs()).nan_to_num(nan=torch.inf)
        by_default = tolerance.rtol is None and tolerance.atol is None
        if by_default and 0 < excess.max() <= _MOST_NOISE * rtol * max(1, _scale(want)):
            excess -= _NOISE_FACTOR * _noise(expected, again())
        if excess.max() <= 0:
            bias = float((got - want).sum()) / expected.numel()
            if by_default and tolerance.step and expected.numel() >= 64 and abs(bias) > 0.75 * tolerance.step:
                return Outcome(
                    f"the elements are off by {bias / tolerance.step:.2g} steps on average", float(errors.max())
                )
            return Outcome(None, float(errors.max()))
    worst = int(errors.masked_fill(excess <= 0, 0).argmax())
    index = tuple((~same).nonzero()[worst].tolist())
    shown = [f"{x[index].item():.8g}" if x.is_floating_point() else x[index].item() for x in (actual, expected)]
    return Outcome(
        f"{int((excess > 0).sum())} of {expected.numel()} elements differ, by up to {float(errors[worst]):.3g}: "
        f"at {list(index)} the file gives {shown[0]} and PyTorch {shown[1]}",
        float(errors.max()),
    )


def as_tensor(expected: Any, actual: torch.Tensor) -> torch.Tensor:
    """A Python number has no width, so it takes the file's."""
    if isinstance(expected, torch.Tensor):
        return expected if expected.layout == torch.strided else expected.to_dense()
    is_float = isinstance(expected, float)
    return torch.tensor(expected, dtype=actual.dtype if is_float and actual.is_floating_point() else None, device="cpu")


def form_problem(expected: torch.Tensor, actual: torch.Tensor, exact_sizes: bool) -> str | None:
    expected = to_edge(expected)
    if expected.dtype != actual.dtype:
        return f"the file gives the dtype {dtype_name(actual.dtype)} and PyTorch {dtype_name(expected.dtype)}"
    if expected.dim() != actual.dim() or (exact_sizes and expected.shape != actual.shape):
        return f"the file gives the shape {list(actual.shape)} and PyTorch {list(expected.shape)}"
    return None


def _limits(expected: torch.Tensor, differing: torch.Tensor, tolerance: Tolerance) -> tuple[float, float]:
    if tolerance.of_largest is not None:
        usual = _limits(expected, differing, tolerance._replace(of_largest=None))
        allowed = tolerance.of_largest * float(expected.double().nan_to_num(0, 0, 0).abs().max())
        return (0, allowed) if allowed > usual[1] else usual  # A quantized or bfloat16 model may need more.
    rtol = tolerance.rtol
    if rtol is None:
        rtol = max(RELATIVE.get(expected.dtype, 0), RELATIVE[tolerance.precision])
    if tolerance.atol is not None:
        return rtol, tolerance.atol
    if tolerance.is_quantized and tolerance.rtol is None:
        finite = expected.double().nan_to_num(0, 0, 0)
        return rtol, STEPS * (tolerance.step or 2 * float(finite.abs().max()) / 255)
    # Below the least normal number, one side may flush to zero.
    return rtol, rtol * _scale(differing) + (torch.finfo(expected.dtype).tiny if rtol else 0)


def _scale(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().mean())


def _noise(expected: torch.Tensor, other: Any) -> float:
    """How far rounding alone moves PyTorch's own result, which is far more than its size suggests if terms cancel."""
    if other is None or (other := to_edge(torch.as_tensor(other))).shape != expected.shape:
        return 0
    return float((other.double() - expected.double()).nan_to_num(0, 0, 0).abs().max())


def is_continuous(x: torch.Tensor) -> bool:
    """False for floats that hold indices or a mask: whole numbers, infinities, or a fill such as -1e9."""
    if not x.is_floating_point() or not (x != x.round()).any():
        return False
    largest = float(x.abs().max())
    return largest < 1e4 or largest < 1e4 * float(x.abs().double().median())


def nudged(leaves: Sequence[Any]) -> list[Any]:
    """The same arguments but for rounding: each float is one or two units in the last place away."""
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Any) -> Any:
        if isinstance(x, list):
            return [nudge(item) for item in x]
        if not isinstance(x, torch.Tensor) or not is_continuous(x):
            return x
        signs = 2 * torch.randint(2, x.shape, generator=generator, device="cpu") - 1
        return x.detach() + x.detach() * signs.to(x) * torch.finfo(x.dtype).eps

    return nudge(list(leaves))
