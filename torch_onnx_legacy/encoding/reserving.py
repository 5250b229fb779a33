"""Has the system find the memory for a file's pages in another thread, while the export is busy with the graph.

In a virtual machine that can be most of the time that writing takes. Reading a file's holes costs no disk space.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_LEAST, _MOST = 32 << 20, 1 << 30  # Bytes.
_BUFFER, _BUFFERS = 1 << 18, 64


class Reserve:
    """A temporary file of holes, to be overwritten, cut to its size and renamed."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.path, self._file, self._is_stopped = path, file, False
        self._thread = threading.Thread(target=self._read, args=(size,), name="torch_onnx_legacy reserve", daemon=True)
        self._thread.start()

    def _read(self, size: int) -> None:
        buffers = [bytearray(_BUFFER)] * _BUFFERS  # Few calls, since after each this thread waits for the interpreter.
        with contextlib.suppress(OSError):
            self._file.truncate(size)
            for offset in range(0, size, _BUFFER * _BUFFERS):
                if not self._is_stopped:
                    os.preadv(self._file.fileno(), buffers, offset)

    def stop(self) -> Path:
        self._is_stopped = True
        self._thread.join()
        return self.path


@contextlib.contextmanager
def reserved(f: object, size: int) -> Iterator[Reserve | None]:
    """For a file of about `size` bytes, beside `f`. None where that is not worth it, or not possible."""
    with contextlib.ExitStack() as undo:
        reserve = None
        if sys.platform == "linux" and size >= _LEAST and isinstance(f, (str, bytes, os.PathLike)):
            with contextlib.suppress(OSError):  # Writing will meet the same error.
                if (destination := Path(os.path.realpath(os.fsdecode(f)))).is_file() or not destination.exists():
                    file = undo.enter_context(open(path := temporary_name(destination), "xb+"))
                    undo.callback(path.unlink, missing_ok=True)
                    undo.callback((reserve := Reserve(path, file, min(size, _MOST))).stop)
        yield reserve


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{os.urandom(8).hex()}.tmp")
