"""Notes where Python code reads a traced value, as in `int(n)`, `if x.any():` or `x.tolist()`.

Each read adds a `frozen::` node, by which lowering guards or refuses if the value depends on the inputs.
"""

import functools
import math
import operator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture import bytecode
from torch_onnx_legacy.capture.builtin_numbers import CALLERS
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import ELEMENTWISE_CALLBACKS
from torch_onnx_legacy.capture.recording import arithmetic
from torch_onnx_legacy.capture.recording.intercepts import Method, intercept, untraced
from torch_onnx_legacy.capture.recording.recorder import Recorder
from torch_onnx_legacy.capture.routing.plans import ROUTES
from torch_onnx_legacy.capture.trace.number_methods import traced_result
from torch_onnx_legacy.capture.turning import decide
from torch_onnx_legacy.source.graph import Frozen


def record_reads(undo: ExitStack) -> None:
    conversions: dict[str, Method] = {
        "__int__": int,
        "__index__": operator.index,
        "__float__": float,
        "__complex__": complex,
    }
    comparisons = dict.fromkeys(("equal", "allclose", "is_nonzero"), _compare)
    methods: dict[str, Method] = {
        **{name: functools.partial(_convert, convert) for name, convert in conversions.items()},
        **dict.fromkeys(("tolist", "numpy", "__dlpack__", "data_ptr", "untyped_storage"), _read),
        **dict.fromkeys(ELEMENTWISE_CALLBACKS, _read),
        **dict.fromkeys(("__format__", "__repr__"), _show),
        **comparisons,
        "__contains__": _compare,
        "__bool__": _bool,
        "__hash__": _hash,
        "__len__": _length,
        "item": _item,
        "stride": _stride,
    }
    set_attribute(undo, torch.Tensor, "nbytes", property(lambda x: x.numel() * x.itemsize))
    intercept(undo, torch.Tensor, methods)
    intercept(undo, torch, {**comparisons, "numel": lambda recorder, frame, original, input: input.numel()})


def _convert(convert: Method, recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    if not bytecode.only_shows(frame):
        CALLERS.get().note(frame)
        recorder.freeze(Frozen.NUMBER, recorder.arg(x), frame, is_index=convert is operator.index)
    number = recorder.number(x)
    return untraced(recorder, original, x) if number is None else convert(number)


def _bool(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> bool:
    number = recorder.number(x)
    outcome = untraced(recorder, original, x) if number is None else bool(number)
    return _branch(recorder, frame, recorder.arg(x), outcome)


def _branch(recorder: Recorder, frame: FrameType, condition: Any, outcome: bool) -> bool:
    outcome, site = decide(frame, condition, outcome, arithmetic.comparison(condition))
    if site is not None:
        outcome = routes.decide(site, outcome) if (routes := ROUTES.get()) else outcome
        recorder.freeze(Frozen.BRANCH, condition, frame, outcome, site)
    return outcome


def _hash(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> int:
    """A size is found in a dict or a set by its value."""
    return original(x) if recorder.number(x) is None else _convert(hash, recorder, frame, original, x)


def _item(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    """An input's element stays in the graph as a number, as a size does. A truth value is only good for a branch."""
    if x.dtype == torch.bool:
        untraced(recorder, original, x)
        return _bool(recorder, frame, releases.TensorBase.__bool__, x)
    if recorder.number(x) is None and recorder.arg(x) in recorder.reader.from_inputs and not x.is_complex():
        return recorder.item(x, frame)
    number = traced_result("item", frame, x) if frame.f_code in CALLERS.get().served else None
    return _convert(lambda number: number, recorder, frame, original, x) if number is None else number


def _read(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    others = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    recorder.freeze(Frozen.NUMBER, [recorder.arg(tensor) for tensor in (x, *others)], frame)
    return untraced(recorder, original, x, *args, **kwargs)


def _compare(recorder: Recorder, frame: FrameType, original: Method, *args: Any, **kwargs: Any) -> Any:
    """`equal` and its like return a Python bool, with no node in the trace."""
    with recorder.paused():
        outcome = original(*args, **kwargs)
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    return _branch(recorder, frame, [recorder.arg(tensor) for tensor in tensors], outcome)


def _show(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    number = recorder.number(x)
    return untraced(recorder, original, x, *args, **kwargs) if number is None else format(number, *args)


def _length(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> int:
    length = untraced(recorder, original, x)
    if not bytecode.feeds_only_a_check(frame):
        CALLERS.get().note(frame)
        recorder.freeze_sizes(x, [0], frame)
    return length


def _stride(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = untraced(recorder, original, x, *args, **kwargs)
    if not x.is_contiguous():
        recorder.freeze_sizes(x, range(x.dim()), frame)
        return result
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.dim()))
    return strides if isinstance(result, tuple) else strides[(*args, *kwargs.values())[0]]
