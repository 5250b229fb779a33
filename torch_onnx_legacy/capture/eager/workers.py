"""Finds tensors that the model has another thread compute or write, which no capture records.

A comparison of results misses those that change nothing on the example, such as a clamp that no element reaches. Here
the threads that a call starts, and the tasks that it gives to a pool, are watched. What they make of weights alone is a
constant, and what the calling thread never uses, as for a log, does not matter.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.source.graph import Graph
from torch_onnx_legacy.source.location import format_stack


class Workers:
    def __init__(self, graph: Graph) -> None:
        self.stack: str | None = None
        """Where another thread made a tensor that the calling thread has gone on to use."""
        self._graph = graph
        self._made: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def _constant(self) -> weakref.WeakSet[Any]:
        return weakref.WeakSet(_storages([stored.tensor for stored in self._graph.stored.values()]))

    def patch(self, undo: ExitStack) -> None:
        caller, start, submit = threading.get_ident(), threading.Thread.start, ThreadPoolExecutor.submit

        def watched(work: Callable[..., Any]) -> Callable[..., Any]:
            note = functools.partial(self._note, format_stack(sys._getframe()))

            def run(*args: Any, **kwargs: Any) -> Any:
                with _Watch(note):
                    return work(*args, **kwargs)

            return run

        def start_watched(thread: Any) -> None:
            if threading.get_ident() == caller and "concurrent" not in sys._getframe(1).f_globals["__name__"]:
                thread.run = watched(thread.run)  # A pool's thread may outlive the export.
            start(thread)

        def submit_watched(pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            work = watched(work) if threading.get_ident() == caller else work
            return submit(pool, work, *args, **kwargs)

        set_attribute(undo, threading.Thread, "start", start_watched)
        set_attribute(undo, ThreadPoolExecutor, "submit", submit_watched)

    def around(self, func: Any, args: Any, compute: Callable[[], Any]) -> Any:
        """For each operator of the calling thread."""
        if self._made and self.stack is None:
            self.stack = next(filter(None, map(self._made.get, _storages(args))), None)
        return compute()

    def _note(self, started_at: str, args: Any, result: Any, is_write: bool) -> None:
        given = set(_storages(args))
        changed = set(_storages(result)) if is_write else set(_storages(result)) - given
        if all(storage in self._constant and storage not in self._made for storage in given):
            self._constant.update(changed)
        else:
            self._made.update(dict.fromkeys(changed, format_stack(sys._getframe()) + started_at))


class _Watch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports Dynamo.

    def __init__(self, note: Callable[[Any, Any, bool], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.lift_fresh.default:  # `torch.tensor` has made it, without an operator.
            self._note((), result, False)
        else:
            self._note((args, kwargs), result, func._schema.is_mutable)
        return result


def _storages(nest: Any) -> Iterator[Any]:
    tensors = (x for x in releases.tree_leaves(nest) if isinstance(x, torch.Tensor) and releases.has_storage(x))
    return map(releases.storage_of, tensors)
