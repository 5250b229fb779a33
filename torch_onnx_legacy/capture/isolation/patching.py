"""Temporary changes to torch, each undone when its `ExitStack` closes."""

import functools
import importlib
import inspect
import sys
import threading
import types
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import PathFinder
from typing import Any

ONE_AT_A_TIME = threading.Lock()
"""Held while a model runs under patches, since those are process-wide."""
_ABSENT = object()


def set_attribute(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name.startswith("_") and not name.endswith("__"):
        getattr(owner, name)  # Were a private name gone, the patch would silently do nothing.
    previous = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if previous is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, previous)


def allow_more_frames(undo: ExitStack) -> None:
    """Patches and hooks add frames to each module's call, and a model that is nested deep must still run."""
    undo.callback(sys.setrecursionlimit, limit := sys.getrecursionlimit())
    sys.setrecursionlimit(min(2 * limit, 2**31 - 1))


class Substitute(functools.partial):  # type: ignore[type-arg]
    """Equal to the function or method that it wraps, since tensor subclasses look those up in tables."""

    @classmethod
    def of(cls, replacement: Callable[..., Any], original: Any, *settings: Any) -> Any:
        """Calls `replacement(original, *settings, ...)`."""
        return functools.update_wrapper(cls(replacement, original, *settings), original)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and type(self.args[0]) is types.MethodDescriptorType
        return types.MethodType(self, instance) if is_method else self

    def __eq__(self, other: object) -> bool:
        return self.args[0] == inspect.unwrap(other) if callable(other) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.args[0])


@functools.cache
def _redirecting_code(cells: int) -> types.CodeType:
    """A function keeps its closure when its code is swapped, so the new code must have as many free variables."""
    names = "".join(f"cell{index}, " for index in range(cells))
    source = f"lambda {names}: lambda *args, _replacement, **kwargs: (_replacement(*args, **kwargs), {names})[0]"
    return eval(compile(source, __file__, "eval"))(*range(cells)).__code__


def replace_body(undo: ExitStack, function: Any, replacement: Callable[..., Any]) -> None:
    """Make `function` call `replacement(original, ...)`, also for those who imported it by name."""
    original = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    keywords = {"_replacement": lambda *args, **kwargs: replacement(original, *args, **kwargs)}
    code = _redirecting_code(len(function.__code__.co_freevars))
    for name, value in (("__code__", code), ("__defaults__", None), ("__kwdefaults__", keywords)):
        undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)
    set_attribute(undo, function, "__wrapped__", original)  # Keeps `inspect` on the real source and signature.


def when_imported(undo: ExitStack, name: str, patch: Callable[[Any], Any]) -> None:
    """Call `patch` with a module that is slow to import: at once if it has been imported, or else if it ever is."""

    def find_spec(wanted: str, path: Any = None, target: Any = None) -> Any:
        if wanted != name or (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return None
        load = spec.loader.exec_module
        set_attribute(undo, spec.loader, "exec_module", lambda module: (load(module), patch(module)))
        return spec

    if name in sys.modules:
        patch(importlib.import_module(name))  # It waits if another thread is importing it.
    else:
        sys.meta_path.insert(0, finder := types.SimpleNamespace(find_spec=find_spec))
        undo.callback(sys.meta_path.remove, finder)


def shadow_builtins(undo: ExitStack, function: Any, replacements: dict[str, Any]) -> None:
    """Give the file that defines `function` its own versions of built-ins such as `isinstance`.

    The real built-ins stay as they are: a module that is imported meanwhile would keep the replacements for good.
    """
    namespace = getattr(inspect.unwrap(function), "__globals__", {"__name__": "torch"})
    if namespace.get("__name__", "").partition(".")[0] != "torch":  # Its own code is written for the tracer.
        shadow_in(undo, namespace, replacements)


def shadow_in(undo: ExitStack, namespace: dict[str, Any], replacements: dict[str, Any]) -> None:
    for name, replacement in replacements.items():
        if name not in namespace:
            namespace[name] = replacement
            undo.callback(namespace.pop, name, None)
