"""Puts off Python's full garbage collections.

An export makes many objects that stay alive, which sets off one full collection after another, and each walks all of
torch for a tenth of a second. Young objects are still collected.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_NEVER = 2**30
_lock = threading.Lock()
_saved: list[tuple[int, int, int]] = []  # An entry for each caller that is inside; the first is the user's own.


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    with _lock:
        _saved.append(thresholds := gc.get_threshold())
        gc.set_threshold(thresholds[0], thresholds[1], _NEVER)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_saved.pop())
