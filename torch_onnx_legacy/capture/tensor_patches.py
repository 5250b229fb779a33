"""Changes to `torch.Tensor` during a trace, where a value leaves the graph for Python.

They make a traced size behave as the number that it is in eager code, and they record what Python code read.
Each takes the recorder, the calling frame and the original method before the method's own arguments.
"""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy.capture import branches
from torch_onnx_legacy.capture.patching import replace_body, set_attribute
from torch_onnx_legacy.capture.recorder import Recorder, active, journal, number_tensor
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import Frozen

_Method = Callable[..., Any]


def _untraced(recorder: Recorder, original: _Method, x: Any, *args: Any, **kwargs: Any) -> Any:
    with recorder.paused():
        return original(x, *args, **kwargs)


def _convert(convert: _Method, recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor) -> Any:
    if not branches.only_shows(frame):
        recorder.freeze(Frozen.NUMBER, recorder.arg(x), frame, by_parser=convert is operator.index)
    number = recorder.number(x)
    return _untraced(recorder, original, x) if number is None else convert(number)


def _bool(recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor) -> bool:
    number = recorder.number(x)
    outcome = _untraced(recorder, original, x) if number is None else bool(number)
    if not branches.is_harmless(frame, outcome):
        recorder.freeze(Frozen.BRANCH, recorder.arg(x), frame)
    return outcome


def _item(recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor) -> Any:
    """An input's element stays in the graph as a number, as a size does. A truth value is only good for a branch."""
    if x.dtype == torch.bool:
        _untraced(recorder, original, x)
        return _bool(recorder, frame, torch._C.TensorBase.__bool__, x)
    arg = recorder.arg(x)
    if recorder.number(x) is not None or arg not in recorder.reader.from_inputs or x.is_complex():
        return _convert(lambda number: number, recorder, frame, original, x)
    with recorder.paused():
        number = original(x)
        tensor = number_tensor(number)
    return recorder.represent(tensor, recorder.derive(numbers.ITEM, [arg], number, frame))


def _read(recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    others = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    recorder.freeze(Frozen.NUMBER, [recorder.arg(tensor) for tensor in (x, *others)], frame)
    return _untraced(recorder, original, x, *args, **kwargs)


def _compare(recorder: Recorder, frame: FrameType, original: _Method, *args: Any, **kwargs: Any) -> Any:
    """`equal` and its like return a Python bool, with no node in the trace."""
    with recorder.paused():
        outcome = original(*args, **kwargs)
    if not branches.is_harmless(frame, outcome):
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
        recorder.freeze(Frozen.BRANCH, [recorder.arg(tensor) for tensor in tensors], frame)
    return outcome


def _show(recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    number = recorder.number(x)
    return _untraced(recorder, original, x, *args, **kwargs) if number is None else format(number, *args)


def _length(recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor) -> int:
    length = _untraced(recorder, original, x)
    if not branches.feeds_only_a_check(frame):
        recorder.freeze_sizes(x, [0], frame)
    return length


def _iterate(recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor) -> Any:
    return iter(x.unbind(0)) if x.dim() else original(x)


def _stride(recorder: Recorder, frame: FrameType, original: _Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _untraced(recorder, original, x, *args, **kwargs)
    largest = max(result, default=0) if isinstance(result, tuple) else result
    recorder.freeze_sizes(x, [axis for axis, stride in enumerate(original(x)) if stride < largest], frame)
    return result


def _split(recorder: Recorder, frame: FrameType, original: _Method, x: Any, split_size: Any, dim: int = 0) -> Any:
    if isinstance(split_size, torch.Tensor) and not split_size.dim():
        return torch._VF.split(x, split_size, dim)  # type: ignore[attr-defined]
    return original(x, split_size, dim)


def _rebind(pure: _Method, recorder: Recorder, frame: FrameType, original: _Method, x: Any, other: Any) -> Any:
    """`n += 1` makes a new number, and leaves alone other names for the old one."""
    return original(x, other) if recorder.number(x) is None else pure(x, other)


def _rounding(name: str, recorder: Recorder, frame: FrameType, original: Any, x: torch.Tensor, *digits: int) -> Any:
    number = recorder.number(x)
    if number is not None and not digits:
        return recorder.compute(name, x, frame=frame)
    if number is None and name in ("round", "trunc"):
        raise TypeError(f"type Tensor doesn't define __{name}__ method")
    recorder.freeze(Frozen.NUMBER, recorder.arg(x), frame)
    function = numbers.NUMBER_OPERATORS[name].function
    assert function is not None
    return function(_untraced(recorder, float, x) if number is None else number, *digits)


def _missing_rounding(name: str, x: torch.Tensor, *digits: int) -> Any:
    """What Python does for a class without the method."""
    function = numbers.NUMBER_OPERATORS[name].function
    if name in ("round", "trunc") or function is None:
        raise TypeError(f"type Tensor doesn't define __{name}__ method")
    return function(float(x))


def _from_list(recorder: Recorder, frame: FrameType, original: _Method, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([height, width])` would be a constant."""
    data = args[0] if args else None
    if not isinstance(data, (list, tuple)) or not _holds_tensor(data):
        return original(*args, **kwargs)

    def plain(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [plain(inner) for inner in item]
        number = recorder.number(item)
        return item if number is None else number

    example = _untraced(recorder, original, plain(data), *args[1:], **kwargs)

    def stacked(item: Any) -> torch.Tensor:
        if isinstance(item, (list, tuple)):
            return torch.stack([stacked(inner) for inner in item])
        return original(item, dtype=example.dtype, device=example.device).reshape(())

    return stacked(data)


def _sum_to_size(recorder: Recorder, frame: FrameType, original: _Method, x: Any, *args: Any, **kwargs: Any) -> Any:
    return original(torch.ops.aten.alias(x), *args, **kwargs)


def _broadcast_tensors(original: _Method, *tensors: Any) -> Any:
    """Like `sum_to_size` it returns an argument that fits already, which the tracer then takes for the result."""
    return original(*(map(torch.ops.aten.alias, tensors) if active() else tensors))


def _holds_tensor(data: Any) -> bool:
    return any(map(_holds_tensor, data)) if isinstance(data, (list, tuple)) else isinstance(data, torch.Tensor)


_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_METHODS: dict[str, _Method] = {
    "__int__": functools.partial(_convert, int),
    "__index__": functools.partial(_convert, operator.index),
    "__float__": functools.partial(_convert, float),
    "__complex__": functools.partial(_convert, complex),
    "__bool__": _bool,
    "item": _item,
    **dict.fromkeys(("tolist", "numpy", "__dlpack__", "data_ptr"), _read),
    **dict.fromkeys(("equal", "allclose", "is_nonzero", "__contains__"), _compare),
    **dict.fromkeys(("__format__", "__repr__"), _show),
    "__len__": _length,
    "__iter__": _iterate,
    "stride": _stride,
    "split": _split,
    "sum_to_size": _sum_to_size,
    **{
        f"__i{name}__": functools.partial(_rebind, getattr(operator, f"__{name}__"))
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "lshift", "rshift")
        if hasattr(torch.Tensor, f"__i{name}__")
    },
    **{f"__{name}__": functools.partial(_rounding, name) for name in _ROUNDINGS},
}


def _intercept(original: _Method, replacement: _Method) -> _Method:
    def method(*args: Any, **kwargs: Any) -> Any:
        if (recorder := active()) is None:
            return original(*args, **kwargs)
        return replacement(recorder, sys._getframe(1), original, *args, **kwargs)

    return method


def _data_property() -> property:
    """The tracer takes `x.data` for a constant, and loses what is written or assigned to it."""
    original: Any = torch._C.TensorBase.data  # type: ignore[attr-defined]

    def get(x: torch.Tensor) -> torch.Tensor:
        return x.detach() if active() else original.__get__(x)

    def assign(x: torch.Tensor, value: torch.Tensor) -> None:
        if (recorder := active()) is not None:
            arg = recorder.arg(value)
            with recorder.paused():
                assign(x, value)
            recorder.represent(x, arg)
            return
        if (writes := journal()) is not None:
            writes.save_data(x)
        original.__set__(x, value)

    return property(get, assign)


def patch_tensors(undo: ExitStack) -> None:
    for name, replacement in _METHODS.items():
        original = getattr(torch.Tensor, name, None) or functools.partial(_missing_rounding, name.strip("_"))
        set_attribute(undo, torch.Tensor, name, _intercept(original, replacement))
    for name in ("equal", "allclose", "is_nonzero"):
        set_attribute(undo, torch, name, _intercept(getattr(torch, name), _compare))
    for name in ("tensor", "as_tensor"):
        set_attribute(undo, torch, name, _intercept(getattr(torch, name), _from_list))
    replace_body(undo, torch.broadcast_tensors, _broadcast_tensors)
    set_attribute(undo, torch.Tensor, "data", _data_property())
