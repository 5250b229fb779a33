"""Hides what a model prints, logs and warns of in a run that the user has not asked for, such as a second capture."""

import builtins
import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch_onnx_legacy.capture.isolation.patching import set_attribute

_IS_QUIET = ContextVar("is_quiet", default=False)  # Other threads are heard as before.


def quietly(undo: contextlib.ExitStack) -> None:
    """Within `unheard`, patch the functions that make noise until `undo` closes."""
    if _IS_QUIET.get():
        for owner, name in (
            (builtins, "print"),
            (warnings, "warn"),
            (logging.Logger, "handle"),
            (sys, "breakpointhook"),
        ):
            set_attribute(undo, owner, name, _muted(getattr(owner, name)))


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


def _muted(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_shown = kwargs.get("file") in (None, sys.stdout, sys.stderr)
        return None if _IS_QUIET.get() and is_shown else original(*args, **kwargs)

    return call
