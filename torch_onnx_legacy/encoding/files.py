"""Saves a model so that a failure or an interruption leaves existing files as they were."""

import contextlib
import io
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx

from torch_onnx_legacy import ir
from torch_onnx_legacy.encoding import writer
from torch_onnx_legacy.encoding.reserving import Reserve, temporary_name
from torch_onnx_legacy.errors import InvalidArgumentError, WriteError
from torch_onnx_legacy.support.garbage_collection import without_full_collections
from torch_onnx_legacy.support.progress import progress_bar


def checked_destination(f: Any, external_data: bool | None) -> Any:
    """`f` as a `Path` or as the binary file that it is, after every check that needs no model."""
    if isinstance(f, (str, bytes, os.PathLike)):
        return _checked_path(os.fsdecode(f))
    if not hasattr(f, "write"):
        raise InvalidArgumentError(f"f must be a path or a binary file, not {type(f).__name__}.")
    if isinstance(f, io.TextIOBase):
        raise InvalidArgumentError("f is a text file, and an ONNX model is binary: open it with mode 'wb'.")
    if getattr(f, "closed", False) is True or (isinstance(f, io.BufferedReader | io.FileIO) and not f.writable()):
        raise InvalidArgumentError("f is not open for writing: open it with mode 'wb'.")
    if external_data:
        raise InvalidArgumentError("external_data=True writes a second file beside the first, so f must be a path.")
    return f


def _checked_path(text: str) -> Path:
    path = Path(text)
    if not text or "\0" in text:
        raise InvalidArgumentError(f"f must be the path of a file, not {text!r}.")
    if os.path.isdir(path) or text.endswith(("/", os.sep)):
        raise InvalidArgumentError(f"f must be the path of a file, but {text!r} is a folder.")
    if not os.path.isdir(path.parent):
        raise InvalidArgumentError(f"The folder {str(path.parent)!r} does not exist, so {text!r} cannot be written.")
    return path


def too_large_for_a_buffer(size: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The model takes {size / 2**30:.1f} GB and one ONNX message holds at most 2 GB. "
        "Save it to a path, so that its weights can go into a data file beside it."
    )


def as_proto(model: ir.Model) -> onnx.ModelProto:
    if (encoding := writer.Encoding(model)).size > writer.LARGEST_MESSAGE:
        raise too_large_for_a_buffer(encoding.size)
    return onnx.ModelProto.FromString(b"".join(writer.blocks(encoding.parts)))


@without_full_collections()
def save(
    model: ir.Model,
    f: Any,
    external_data: bool | None,
    meanwhile: Callable[[int], Any] = int,
    reserve: Reserve | None = None,
) -> None:
    """`meanwhile` is told of every few megabytes, and can do work of its own while they are written."""
    destination = checked_destination(f, external_data)
    encoding = None if external_data else writer.Encoding(model)
    if encoding is None or encoding.size > writer.LARGEST_MESSAGE:
        if encoding is not None and not isinstance(destination, Path):
            raise too_large_for_a_buffer(encoding.size)
        encoding = writer.Encoding(model, data_name=f"{destination.name}.data")
    if (size := encoding.size) > writer.LARGEST_MESSAGE:
        raise WriteError(
            "The graph alone takes over 2 GB, which no ONNX file can hold. Let its weights be initializers."
        )
    name = repr(str(destination)) if isinstance(destination, Path) else "the file"
    with as_write_error(name), progress_bar("Writing", size + writer.byte_count(encoding.data_parts), "B") as bar:

        def advance(count: int) -> None:
            bar(count)
            meanwhile(count)

        if not isinstance(destination, Path):
            writer.write(encoding.parts, destination, advance)
            return
        data = {destination.with_name(f"{destination.name}.data"): encoding.data_parts} if encoding.data_parts else {}
        replace_together({**data, Path(os.path.realpath(destination)): encoding.parts}, advance, reserve)


@contextlib.contextmanager
def as_write_error(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise WriteError(f"Could not write {name}: {getattr(error, 'strerror', None) or error}.") from error


def replace_together(
    contents: dict[Path, list[writer.Part]], advance: Callable[[int], Any], reserve: Reserve | None = None
) -> None:
    """Write every file under a temporary name, then rename all, or none."""
    with contextlib.ExitStack() as clean_up:
        ready: dict[Path, Path] = {}
        for path, parts in contents.items():
            if path.exists() and not path.is_file():  # A device or a pipe, which a rename would destroy.
                with open(path, "wb") as file:
                    writer.write(parts, file, advance)
                continue
            if reserve is not None and not ready and reserve.path.parent.samefile(path.parent):
                temporary, mode = reserve.stop(), "rb+"
            else:
                temporary, mode = _temporary(path, clean_up), "xb"
            ready[path] = temporary
            with open(temporary, mode) as file:
                writer.write(parts, file, advance)
                file.truncate()
            if path.exists():
                shutil.copymode(path, temporary)
        with contextlib.ExitStack() as roll_back:
            for path in list(ready)[:-1]:
                if os.path.lexists(path):
                    os.replace(path, backup := _temporary(path, clean_up))
                    roll_back.callback(os.replace, backup, path)
                else:
                    roll_back.callback(path.unlink, missing_ok=True)
            for path, temporary in ready.items():
                os.replace(temporary, path)
            roll_back.pop_all()


def _temporary(path: Path, clean_up: contextlib.ExitStack) -> Path:
    clean_up.callback((temporary := temporary_name(path)).unlink, missing_ok=True)
    return temporary
