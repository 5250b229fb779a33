"""Holds off Python's full garbage collections during an export, and returns freed memory to the system."""

import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Iterator

_NEVER, _YOUNG = 2**30, 20_000
_lock = threading.Lock()
_saved: list[tuple[int, int, int]] = []  # An entry for each caller that is inside; the first is the user's own.


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """An export makes many objects that stay alive, which sets off one full collection after another.

    Each would walk all of torch for a tenth of a second. Young objects are still collected, in larger batches.
    """
    with _lock:
        _saved.append(thresholds := gc.get_threshold())
        gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG), thresholds[1], _NEVER)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_saved.pop())


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread alone, so the tracer's graph would stay resident."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
