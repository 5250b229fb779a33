"""Makes a traced size, which is a 0-d tensor, behave as a Python int: `round(n)`, `n += 1`, `max(n, 1)`."""

import builtins
import functools
import math
import operator
from contextlib import ExitStack
from types import FrameType
from typing import Any, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_onnx_legacy.capture.builtin_numbers import CALLERS
from torch_onnx_legacy.capture.recording.intercepts import Method, intercept, intercepted, untraced
from torch_onnx_legacy.capture.recording.recorder import Recorder, active
from torch_onnx_legacy.capture.variation import varies
from torch_onnx_legacy.source.graph import Frozen

_STEPS = {"len": (), "item": (), "int": ("trunc",), "pow": ("float", "pow"), "fabs": ("float", "abs")}
_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "lshift", "rshift")


def _lacking(x: torch.Tensor, *args: Any) -> Any:
    raise TypeError("this is defined for Python's numbers, but not for tensors")


_ABSENT: dict[str, Method] = {
    "__floor__": lambda x: math.floor(float(x)),
    "__ceil__": lambda x: math.ceil(float(x)),
    **dict.fromkeys(("__trunc__", "__round__", "__divmod__", "__rdivmod__", "bit_length", "is_integer"), _lacking),
}


def add_number_methods(undo: ExitStack) -> None:
    methods: dict[str, Method] = {
        **{
            f"__i{name}__": functools.partial(_rebind, getattr(operator, f"__{name}__"))
            for name in _IN_PLACE
            if hasattr(torch.Tensor, f"__i{name}__")
        },
        **{f"__{name}__": functools.partial(_rounding, name) for name in ("floor", "ceil", "trunc", "round")},
        **{name: functools.partial(_ask_the_number, name) for name in ("bit_length", "is_integer")},
        "__divmod__": functools.partial(_rebind, lambda a, b: (a // b, a % b)),
        "__rdivmod__": functools.partial(_rebind, lambda b, a: (a // b, a % b)),
        "__pow__": _power,
    }
    intercept(undo, torch.Tensor, methods, **_ABSENT)
    intercept(undo, torch, {f"sym_{name}": functools.partial(_extreme, name) for name in ("min", "max")})


def _rebind(pure: Method, recorder: Recorder, frame: FrameType, original: Method, x: Any, other: Any) -> Any:
    """`n += 1` makes a new number, and leaves alone other names for the old one."""
    return original(x, other) if recorder.number(x) is None else pure(x, other)


def _rounding(name: str, recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *digits: int) -> Any:
    number = recorder.number(x)
    if number is not None and not digits:
        return recorder.compute(name, x, frame=frame)
    CALLERS.get().note(frame)
    recorder.freeze(Frozen.NUMBER, recorder.arg(x), frame)
    return untraced(recorder, original, x, *digits) if number is None else round(number, *digits)


def _ask_the_number(name: str, recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    if (number := recorder.number(x)) is None:
        return original(x)
    recorder.freeze(Frozen.NUMBER, recorder.arg(x), frame)
    return getattr(number, name)()


def _power(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, exponent: Any) -> Any:
    is_negative = type(exponent) is int and exponent < 0  # Which integer tensors reject.
    return original(x, float(exponent) if is_negative and recorder.number(x) is not None else exponent)


def _extreme(name: str, recorder: Recorder, frame: FrameType, original: Method, *args: Any, **kwargs: Any) -> Any:
    """`min` or `max` as a node. Python's own would compare the example's numbers, and so fix the choice."""
    items = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
    kinds = {type(recorder.number(item) if isinstance(item, torch.Tensor) else item) for item in items}
    if (
        kwargs
        or (len(args) == 1 and items is args)
        or kinds not in ({int}, {float})
        or not any(map(torch.is_tensor, items))
    ):
        return original(*args, **kwargs)
    return functools.reduce(lambda a, b: recorder.compute(name, a, b, frame=frame), items)


def traced_result(name: str, frame: FrameType, x: Any, *others: Any) -> torch.Tensor | None:
    """The result of a built-in or of a function of `math` as a traced number, if its argument can vary."""
    if (recorder := active()) is None or not isinstance(x, torch.Tensor) or (name == "len" and not x.dim()):
        return None
    x = cast(torch.Tensor, x.size(0)) if name == "len" else x
    arg = recorder.arg(x)
    with recorder.paused(), _disable_current_modes():
        if x.numel() != 1 or x.is_complex() or not varies(arg, recorder.reader.graph, recorder.foresight):
            return None
    x = recorder.item(x, frame) if recorder.number(x) is None else x
    for step in _STEPS.get(name, (name,)):
        x = recorder.compute(step, x, *(others if step == "pow" else ()), frame=frame)
    return x


def _is_instance(value: Any, kind: Any, /) -> bool:
    """A traced number is of its number's type. It stays a tensor too, for code that is written for the tracer."""
    if type(value) is not torch.Tensor or (recorder := active()) is None or (number := recorder.number(value)) is None:
        return isinstance(value, kind)
    return isinstance(number, kind) or (isinstance(value, kind) and not isinstance([], kind))


BUILTINS = {
    "isinstance": _is_instance,
    **{name: intercepted(getattr(builtins, name), functools.partial(_extreme, name)) for name in ("min", "max")},
}
