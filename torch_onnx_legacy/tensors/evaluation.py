"""ONNX operators evaluated on torch tensors, to fold constants and weights.

Each function takes a node's inputs by position and its attributes by name, in any opset's form.
Random operators and `QuantizeLinear` and its inverse are absent on purpose: they are never folded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.tensors.dtypes import FROM_ONNX
from torch_onnx_legacy.tensors.weights import Weight

SMALL_BYTES = 1 << 14
"""Up to this size a fixed result is stored as it is, even if that repeats elements which a node could expand."""

_Ints = torch.Tensor | Sequence[int] | None


def _ints(values: _Ints) -> list[int]:
    return values.tolist() if isinstance(values, torch.Tensor) else list(values or ())


def _reshape(x: torch.Tensor, shape: torch.Tensor, allowzero: int = 0) -> torch.Tensor:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(_ints(shape))])


def _unsqueeze(x: torch.Tensor, axes: _Ints) -> torch.Tensor:
    rank = x.dim() + len(_ints(axes))
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in _ints(axes)), x)


def _slice(x: torch.Tensor, starts: _Ints, ends: _Ints, axes: _Ints = None, steps: _Ints = None) -> torch.Tensor:
    first = _ints(starts)
    strides = _ints(steps) or [1] * len(first)
    for axis, start, end, step in zip(_ints(axes) or range(len(first)), first, _ints(ends), strides):
        kept = range(x.shape[axis])[start:end:step]
        if step > 0:
            x = torch.ops.aten.slice(x, axis, kept.start, kept.stop, step)
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def _split(x: torch.Tensor, split: _Ints = None, axis: int = 0, **_: Any) -> Sequence[torch.Tensor]:
    return x.split(_ints(split), axis)


def _gather(x: torch.Tensor, indices: torch.Tensor, axis: int = 0) -> torch.Tensor:
    return x[(slice(None),) * (axis % x.dim()) + (indices.long(),)]


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _reduce(reduce: Callable[..., torch.Tensor], x: torch.Tensor, axes: _Ints = None, keepdims: int = 1) -> Any:
    return reduce(x, dim=_ints(axes) or list(range(x.dim())), keepdim=bool(keepdims)).to(x.dtype)


def _flatten(x: torch.Tensor, axis: int = 1) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


_SAME_IN_TORCH = ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid")

EVALUATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_IN_TORCH},
    **{name: getattr(torch, name.lower()) for name in ("Sin", "Sqrt", "Tanh", "IsNaN", "Add", "Sub", "Mul", "Where")},
    "Div": _divide,
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Max": lambda *xs: functools.reduce(torch.maximum, xs),
    "Min": lambda *xs: functools.reduce(torch.minimum, xs),
    "Equal": torch.eq,
    "Less": torch.lt,
    "Greater": torch.gt,
    "LessOrEqual": torch.le,
    "GreaterOrEqual": torch.ge,
    "Not": torch.logical_not,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Cast": lambda x, to: x.to(FROM_ONNX[to]),
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Transpose": lambda x, perm=None: x.permute(list(perm or reversed(range(x.dim())))),
    "Unsqueeze": _unsqueeze,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item(), dtype=start.dtype),
    "MatMul": torch.matmul,
    "ReduceSum": functools.partial(_reduce, torch.sum),
    "ReduceMean": functools.partial(_reduce, torch.mean),
    "ReduceMax": functools.partial(_reduce, torch.amax),
    "ReduceMin": functools.partial(_reduce, torch.amin),
    "ReduceL2": functools.partial(_reduce, torch.linalg.vector_norm),
}


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The smallest tensor that expands to this one."""
    for axis in range(tensor.dim()):
        first = tensor.narrow(axis, 0, 1)
        if tensor.stride(axis) == 0 or (
            torch.equal(first.expand_as(tensor), tensor)
            and (not tensor.is_floating_point() or torch.equal(first.signbit().expand_as(tensor), tensor.signbit()))
        ):
            tensor = first
    return tensor


def recipe(
    op_type: str,
    attributes: dict[str, Any],
    operands: Sequence[Weight | None],
    index: int,
    dtype: torch.dtype,
    sizes: Sequence[int],
) -> Weight:
    """Output `index` of an operator on weights, to be evaluated when it is needed."""

    def compute(*tensors: torch.Tensor) -> torch.Tensor:
        given = iter(tensors)
        result = EVALUATORS[op_type](*(None if x is None else next(given) for x in operands), **attributes)
        return result if isinstance(result, torch.Tensor) else result[index]

    return Weight(compute, [x for x in operands if x is not None], dtype, sizes)
