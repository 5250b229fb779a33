"""A progress bar, shown only on a terminal and only when the work is long."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_DELAY_SECONDS = 2


@contextlib.contextmanager
def progress_bar(description: str, total: int, unit: str) -> Iterator[Callable[[int], Any]]:
    """Yields the function that advances the bar."""
    if not getattr(sys.stderr, "isatty", bool)():
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(desc=description, total=total, unit=unit, unit_scale=True, delay=_DELAY_SECONDS, leave=False) as bar:
        yield bar.update
