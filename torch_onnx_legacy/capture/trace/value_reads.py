"""Notes where Python code reads a traced value, as in `int(n)`, `if x.any():` or `x.tolist()`.

Each read adds a `frozen::` node, by which lowering warns or refuses if the value depends on the inputs.
"""

import functools
import math
import operator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy.capture import branches
from torch_onnx_legacy.capture.isolation.write_journal import ELEMENTWISE_CALLBACKS
from torch_onnx_legacy.capture.recording.intercepts import Method, intercept, untraced
from torch_onnx_legacy.capture.recording.recorder import Recorder, number_tensor
from torch_onnx_legacy.source import numbers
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
    intercept(undo, torch.Tensor, methods)
    intercept(undo, torch, comparisons)


def _convert(convert: Method, recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    if not branches.only_shows(frame):
        recorder.freeze(Frozen.NUMBER, recorder.arg(x), frame, by_parser=convert is operator.index)
    number = recorder.number(x)
    return untraced(recorder, original, x) if number is None else convert(number)


def _bool(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> bool:
    number = recorder.number(x)
    outcome = untraced(recorder, original, x) if number is None else bool(number)
    if not branches.is_harmless(frame, outcome):
        recorder.freeze(Frozen.BRANCH, recorder.arg(x), frame)
    return outcome


def _hash(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> int:
    """A size is found in a dict or a set by its value."""
    return original(x) if recorder.number(x) is None else _convert(hash, recorder, frame, original, x)


def _item(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> Any:
    """An input's element stays in the graph as a number, as a size does. A truth value is only good for a branch."""
    if x.dtype == torch.bool:
        untraced(recorder, original, x)
        return _bool(recorder, frame, torch._C.TensorBase.__bool__, x)
    arg = recorder.arg(x)
    if recorder.number(x) is not None or arg not in recorder.reader.from_inputs or x.is_complex():
        return _convert(lambda number: number, recorder, frame, original, x)
    with recorder.paused():
        number = original(x)
        tensor = number_tensor(number)
    return recorder.represent(tensor, recorder.derive(numbers.ITEM, [arg], number, frame))


def _read(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    others = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    recorder.freeze(Frozen.NUMBER, [recorder.arg(tensor) for tensor in (x, *others)], frame)
    return untraced(recorder, original, x, *args, **kwargs)


def _compare(recorder: Recorder, frame: FrameType, original: Method, *args: Any, **kwargs: Any) -> Any:
    """`equal` and its like return a Python bool, with no node in the trace."""
    with recorder.paused():
        outcome = original(*args, **kwargs)
    if not branches.is_harmless(frame, outcome):
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
        recorder.freeze(Frozen.BRANCH, [recorder.arg(tensor) for tensor in tensors], frame)
    return outcome


def _show(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    number = recorder.number(x)
    return untraced(recorder, original, x, *args, **kwargs) if number is None else format(number, *args)


def _length(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor) -> int:
    length = untraced(recorder, original, x)
    if not branches.feeds_only_a_check(frame):
        recorder.freeze_sizes(x, [0], frame)
    return length


def _stride(recorder: Recorder, frame: FrameType, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = untraced(recorder, original, x, *args, **kwargs)
    if not x.is_contiguous():
        recorder.freeze_sizes(x, range(x.dim()), frame)
        return result
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.dim()))
    return strides if isinstance(result, tuple) else strides[(*args, *kwargs.values())[0]]
