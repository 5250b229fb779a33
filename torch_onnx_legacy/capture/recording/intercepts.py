"""Replaces torch's methods and functions while the model is traced. Other threads get the originals.

A replacement is called as `replacement(recorder, calling_frame, original, *args, **kwargs)`.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.capture.recording.recorder import Recorder, active
from torch_onnx_legacy.source.graph import Frozen

Method = Callable[..., Any]


def intercept(undo: ExitStack, owner: Any, replacements: Mapping[str, Method], **originals: Method) -> None:
    """`originals` stand in for methods that `owner` lacks, with what Python does in their absence."""
    for name, replacement in replacements.items():
        original = originals.get(name) or getattr(owner, name)
        set_attribute(undo, owner, name, intercepted(original, replacement))


def intercepted(original: Method, replacement: Method) -> Method:
    @functools.wraps(original, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        if (recorder := active()) is None:
            return original(*args, **kwargs)
        return replacement(recorder, sys._getframe(1), original, *args, **kwargs)

    return method


def untraced(recorder: Recorder, original: Method, x: Any, *args: Any, **kwargs: Any) -> Any:
    with recorder.paused():
        return original(x, *args, **kwargs)


def forgiving(kind: Frozen, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a library's function, and drop its `frozen::` nodes of this kind: its reads are known to be harmless."""
    nodes = recorder.reader.graph.nodes if (recorder := active()) else []
    start = len(nodes)
    result = function(*args, **kwargs)
    nodes[start:] = [node for node in nodes[start:] if node.operator is not kind.operator]
    return result
