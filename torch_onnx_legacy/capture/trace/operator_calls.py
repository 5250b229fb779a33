"""Keeps sizes dynamic in a direct call such as `torch.ops.mylib.crop(x, x.size(0))`.

The tracer records only the example's number there, so the traced size is put back into the recorded node.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.capture.recording.recorder import Recorder, active
from torch_onnx_legacy.source.graph import Frozen

_SIZE_QUERIES = {"aten::sym_size": "size", "aten::size": "size", "aten::sym_numel": "numel"}


def patch_operator_calls(undo: ExitStack) -> None:
    for owner in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
        set_attribute(undo, owner, "__call__", _following_numbers(owner.__call__))


def _following_numbers(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (recorder := active()) is None:
            return original(operator, *args, **kwargs)
        name = operator._schema.name if isinstance(operator, torch._ops.OpOverload) else operator._qualified_op_name
        if name in _SIZE_QUERIES:
            return getattr(args[0], _SIZE_QUERIES[name])(*args[1:])
        given = {key: arg for key, arg in (*enumerate(args), *kwargs.items()) if _holds_number(recorder, arg)}
        if not given:
            return original(operator, *args, **kwargs)
        with recorder.paused():
            start = len(nodes := recorder.reader.graph.nodes)
        plain = functools.partial(_each, lambda x: x if (number := recorder.number(x)) is None else number)
        result = original(operator, *plain(args), **{key: plain(arg) for key, arg in kwargs.items()})
        traced = {key: _each(recorder.arg, arg) for key, arg in given.items()}
        with recorder.paused():
            node = nodes[-1] if len(nodes) > start and nodes[-1].operator.name == name else None
        for position, parameter in enumerate(node.operator.parameters if node else ()):
            key = position if position in traced else parameter.name
            if node and key in traced and isinstance(traced[key], list) == isinstance(node.args[position], list):
                node.args[position] = traced.pop(key)
        if traced:
            recorder.freeze(Frozen.NUMBER, list(traced.values()), sys._getframe(1))
        return result

    return call


def _holds_number(recorder: Recorder, arg: Any) -> bool:
    if isinstance(arg, (list, tuple)):
        return any(_holds_number(recorder, item) for item in arg)
    return recorder.number(arg) is not None


def _each(convert: Callable[[torch.Tensor], Any], arg: Any) -> Any:
    if isinstance(arg, (list, tuple)):
        return [_each(convert, item) for item in arg]
    return convert(arg) if isinstance(arg, torch.Tensor) else arg
