"""Loads and saves TorchScript's `.pt` archives, without depending on `torch.jit.load` and `torch.jit.save`."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from torch_onnx_legacy.encoding import files, writer
from torch_onnx_legacy.errors import InvalidArgumentError

_CHECKPOINTS = "A checkpoint holds no program: load it into its model, or give it to the command as --weights."


def load_archive(source: str | os.PathLike[str] | io.IOBase) -> torch.nn.Module:
    """Nothing is unpickled from a file that is not an archive, such as a checkpoint."""
    name = (
        repr(getattr(source, "name", type(source).__name__))
        if isinstance(source, io.IOBase)
        else repr(os.fspath(source))
    )
    try:
        if isinstance(source, io.TextIOBase):
            raise ValueError("it is open for text, and an archive needs the mode 'rb'")
        contents = source.read() if isinstance(source, io.IOBase) else None
        given: Any = os.fspath(source) if contents is None else contents  # type: ignore[arg-type]
        with zipfile.ZipFile(given if contents is None else io.BytesIO(contents)) as archive:
            members = {member.partition("/")[2] for member in archive.namelist()}
    except zipfile.BadZipFile:
        raise InvalidArgumentError(f"{name} is not a TorchScript archive, or is truncated. {_CHECKPOINTS}") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"Could not read {name}: {getattr(error, 'strerror', None) or error}.") from None
    if "constants.pkl" not in members:
        raise InvalidArgumentError(f"{name} is not a TorchScript archive. {_CHECKPOINTS}")
    from torch.jit._recursive import wrap_cpp_module

    try:
        read: Any = torch.import_ir_module if contents is None else torch.import_ir_module_from_buffer
        loaded = read(torch.CompilationUnit(), given, torch.device("cpu"), {}, False)
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise InvalidArgumentError(
            f"PyTorch could not load the archive {name}: {''.join(lines[:1])} "
            "If it uses a library's operators, import that library first."
        ) from error
    return wrap_cpp_module(loaded)


def save_archive(
    module: Any, f: str | os.PathLike[str] | IO[bytes], extra_files: Mapping[str, str | bytes] | None = None
) -> None:
    """Write a scripted module or function as a TorchScript archive, as `torch.jit.save` does where it exists.

    Args:
        module: What `torch.jit.script` or `torch.jit.trace` made.
        f: A path or a binary file. A failure leaves an existing file as it was.
        extra_files: Further files to store in the archive, by name.
    """
    if not isinstance(module, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        raise InvalidArgumentError(f"module must be scripted or traced TorchScript, not a {type(module).__name__}.")
    extra_files = {} if extra_files is None else extra_files
    if not isinstance(extra_files, Mapping) or not all(
        isinstance(name, str) and name and isinstance(content, (str, bytes)) for name, content in extra_files.items()
    ):
        raise InvalidArgumentError("extra_files must be a dict from file names to their contents, as text or bytes.")
    destination = files.checked_destination(f, None)
    try:
        owner: Any = getattr(module, "_c", module)
        contents = owner.save_to_buffer(_extra_files=dict(extra_files))
    except RuntimeError as error:
        raise InvalidArgumentError(f"PyTorch could not serialize the module: {str(error).strip()}") from error
    with files.as_write_error(repr(str(destination)) if isinstance(destination, Path) else "the file"):
        if isinstance(destination, Path):
            files.replace_together({Path(os.path.realpath(destination)): [contents]}, lambda _: None)
        else:
            writer.write([contents], destination, lambda _: None)
