"""Keeps `int(n)`, `float(n)`, `len(x)` and `math.sqrt(n)` in the graph, where their argument can vary.

Python insists that `__int__` and `__len__` return a plain number, so a capture can only see that such a call fixed a
value. The model is then captured again, and the files that made those calls get versions of the built-ins that return
the front end's own kind of number. Only the functions that need them are served; all others get the real ones.
"""

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import numpy as np

from torch_onnx_legacy.capture.isolation.patching import set_attribute, shadow_in

_FUNCTIONS = (int, float, len, math.sqrt, math.pow, math.fabs, math.floor, math.ceil, math.trunc)
_NAMES = frozenset(("item", *(function.__name__ for function in _FUNCTIONS)))

Compute = Callable[..., Any]
"""Takes a function's name, the calling frame and the arguments. Gives the result, or None to leave it to Python."""


class Callers:
    """The functions of the model that have read traced values, and those among them that get our built-ins."""

    def __init__(self, served: dict[CodeType, dict[str, Any]] | None = None) -> None:
        self.served = served or {}
        """Each with its globals."""
        self._seen: dict[str, tuple[CodeType, dict[str, Any]]] = {}

    def note(self, frame: FrameType) -> None:
        if (code := frame.f_code) not in self.served and not _NAMES.isdisjoint(code.co_names):
            self._seen[f"{code.co_filename}({frame.f_lineno}): {code.co_name}"] = code, frame.f_globals

    def more(self, stacks: Callable[[], Iterable[str]] | None = None) -> "Callers | None":
        """Callers that also serve the functions that were noted, or those of them at the top of these stacks."""
        lines = (stack.partition("\n")[0] for stack in stacks()) if stacks and self._seen else self._seen
        new = dict(self._seen[line] for line in lines if line in self._seen)
        return Callers(self.served | new) if new else None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = CALLERS.set(self)
        try:
            yield
        finally:
            CALLERS.reset(token)


CALLERS: ContextVar[Callers] = ContextVar("callers")


def keep_numbers(undo: contextlib.ExitStack, compute: Compute, others: dict[str, Any]) -> None:
    """`others` are the built-ins that the front end gives every `forward`, and which must take its numbers too."""
    for namespace in (served := CALLERS.get().served).values():
        shadow_in(undo, namespace, others)
    for real in _FUNCTIONS if served else ():
        name, own = real.__name__, _served(real, compute)
        own = _like_a_type(real, own) if isinstance(real, type) else own
        if getattr(math, name, None) is real:
            set_attribute(undo, math, name, own)
        for namespace in served.values():
            if namespace.get(name) is real:  # `from math import sqrt`
                undo.callback(namespace.__setitem__, name, real)
                namespace[name] = own
            elif getattr(builtins, name, None) is real:
                shadow_in(undo, namespace, {name: own})


def _served(real: Any, compute: Compute) -> Callable[..., Any]:
    served = CALLERS.get().served

    @functools.wraps(real, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        frame, is_plain = sys._getframe(1), len(args) == 1 + (real.__name__ == "pow") and not kwargs
        result = compute(real.__name__, frame, *args) if is_plain and frame.f_code in served else None
        return real(*args, **kwargs) if result is None else result

    return call


def _like_a_type(real: type, call: Callable[..., Any]) -> Any:
    """`int` must go on working in `isinstance`, as a key and as NumPy's dtype."""

    class Like(type):
        __call__ = staticmethod(call)
        __instancecheck__ = staticmethod(lambda value: isinstance(value, real))
        __subclasscheck__ = staticmethod(lambda kind: issubclass(kind, real))
        __eq__ = staticmethod(lambda other: other is real or type(other) is Like)
        __hash__ = staticmethod(lambda: hash(real))

    return Like(real.__name__, (real,), {"dtype": np.dtype(real)})
