"""Records the commonest calls without PyTorch's tracer, as the very nodes that it would give.

The tracer makes a node of each number among the arguments, and writes out the whole Python stack for each node. A
call with any argument that is not plainly of its schema's type is left to the tracer.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import Substitute, set_attribute
from torch_onnx_legacy.capture.recording.recorder import Recorder, active
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.source.graph import Operator, Var

aten = torch.ops.aten
_CALLS = (
    (torch.Tensor, "view", aten.view.default),
    (torch.Tensor, "permute", aten.permute.default),
    (torch.Tensor, "transpose", aten.transpose.int),
    (torch.Tensor, "unbind", aten.unbind.int),
    (torch.Tensor, "__add__", aten.add.Tensor),
    (torch.Tensor, "__mul__", aten.mul.Tensor),
    (torch.Tensor, "sigmoid", aten.sigmoid.default),
    (torch, "relu", aten.relu.default),
    (torch.nn.functional, "linear", aten.linear.default),
    (torch, "layer_norm", aten.layer_norm.default),
    (torch.Tensor, "reshape", aten.reshape.default),
    (torch, "batch_norm", aten.batch_norm.default),
)
# The journal must see the steps of these, which may copy or write although their schemas do not say so.
_IN_STEPS = ("aten::reshape", "aten::batch_norm")
_KEYWORDS = {"aten::add": [1]}  # The defaults of those that can only be given by name.
_SHAPE = releases.TensorBase.shape


class _Unusual(Exception):
    pass


def record_directly(undo: ExitStack) -> None:
    for owner, name, overload in _CALLS:
        set_attribute(undo, owner, name, Substitute.of(_call, getattr(owner, name), operator_of(overload)))
    set_attribute(undo, torch.Tensor, "size", Substitute.of(_size, torch.Tensor.size))
    set_attribute(undo, torch.Tensor, "shape", property(_shape))


def _call(original: Callable[..., Any], operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active()) is None or kwargs or torch.is_grad_enabled() or releases.has_autocast():
        return original(*args, **kwargs)
    parameters, keywords, given = operator.parameters, _KEYWORDS.get(operator.name, ()), args
    if parameters[-1].type == "List[int]" and args[1:] and not isinstance(args[1], (list, tuple)):
        given = args[0], args[1:]
    try:
        if len(given) + len(keywords) != len(parameters) or given[0] is None:
            raise _Unusual
        traced, plain = zip(*[_TYPES[p.type](recorder, arg) for p, arg in zip(parameters, given)])
    except _Unusual:
        pass
    else:
        compute = original if operator.name in _IN_STEPS else functools.partial(_whole, recorder, operator.function)
        return recorder.record(operator, [*traced, *keywords], functools.partial(compute, *plain), sys._getframe(1))
    return original(*args)


def _whole(recorder: Recorder, overload: Any, *args: Any) -> Any:
    """One call of the journal, which is far cheaper than PyTorch's call of it for each step."""
    with releases.without_modes():
        result = recorder.journal.__torch_dispatch__(overload, (), args, {})
    return tuple(result) if type(result) is list else result


def _size(original: Callable[..., Any], x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active()) is not None and not kwargs:
        if not args and (sizes := _sizes(recorder, x, None, sys._getframe(1))) is not None:
            return torch.Size(sizes)
        if len(args) == 1 and type(args[0]) is int and (sizes := _sizes(recorder, x, args[0], sys._getframe(1))):
            return sizes[0]
    return original(x, *args, **kwargs)


def _shape(x: torch.Tensor) -> torch.Size:
    if (recorder := active()) is not None and (sizes := _sizes(recorder, x, None, sys._getframe(1))) is not None:
        return torch.Size(sizes)
    return _SHAPE.__get__(x)


def _sizes(recorder: Recorder, x: torch.Tensor, axis: int | None, frame: FrameType) -> list[Any] | None:
    """That of one axis, or those of all."""
    if not _is_plain(x) or not isinstance(var := recorder.arg(x), Var) or var.hint is None:
        return None
    sizes = var.hint.sizes
    if axis is not None and not -len(sizes) <= axis < len(sizes):
        return None
    axes = range(len(sizes)) if axis is None else (axis,)
    with recorder.paused(), releases.without_modes():
        if _SHAPE.__get__(x) != sizes:
            return None
        tensors = [torch.scalar_tensor(sizes[each], dtype=torch.int64, device="cpu") for each in axes]
    return list(map(recorder.represent, tensors, recorder.sizes(var, axes, frame)))


def _is_plain(x: Any) -> bool:
    is_plain_class = type(x) in (torch.Tensor, torch.nn.Parameter) and not torch.overrides.has_torch_function_unary(x)
    return is_plain_class and x.layout is torch.strided and not x.is_quantized and not x.is_nested and x.dim() > 0


# Each gives an argument as the graph has it, and as PyTorch takes it.


def _tensor(recorder: Recorder, x: Any) -> tuple[Any, Any]:
    if x is not None and not _is_plain(x):
        raise _Unusual
    return x if x is None else recorder.arg(x), x


def _int(recorder: Recorder, x: Any) -> tuple[Any, int]:
    if type(x) is int:
        return x, x
    if type(x) is not torch.Tensor or type(number := recorder.number(x)) is not int:
        raise _Unusual
    return recorder.arg(x), number


def _ints(recorder: Recorder, items: Any) -> tuple[list[Any], list[int]]:
    if not isinstance(items, (list, tuple)):
        raise _Unusual
    pairs = [_int(recorder, item) for item in items]
    return [traced for traced, _ in pairs], [plain for _, plain in pairs]


def _exactly(kind: type, recorder: Recorder, x: Any) -> tuple[Any, Any]:
    if type(x) is not kind:
        raise _Unusual
    return x, x


_TYPES: dict[str, Callable[[Recorder, Any], tuple[Any, Any]]] = {
    "Tensor": _tensor,
    "int": functools.partial(_exactly, int),
    "List[int]": _ints,
    "float": functools.partial(_exactly, float),
    "bool": functools.partial(_exactly, bool),
}
