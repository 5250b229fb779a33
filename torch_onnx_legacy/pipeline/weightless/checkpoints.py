"""Reads checkpoints one tensor at a time, and never runs their code."""

import argparse
import contextlib
import contextvars
import functools
import json
import os
import re
import tarfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.tensors.absence import is_absent

Source: TypeAlias = str | os.PathLike[str] | IO[bytes] | Mapping[str, Any]

_MOST_MAPPED = 64 << 20  # Bytes. What has been read from a mapped file stays in memory until the file is closed.
_FOLDER_CONTENTS = ("*.safetensors.index.json", "*.index.json", "*.safetensors", "pytorch_model.bin")
_DEEPEST = 3
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    """One of "real", "complex", "integer" and "quantized"."""
    load: Callable[[], torch.Tensor]


class Checkpoint(NamedTuple):
    label: str
    entries: dict[str, Entry]


def kind_of(tensor: torch.Tensor) -> str:
    if tensor.is_quantized:
        return "quantized"
    return "real" if tensor.is_floating_point() else "complex" if tensor.is_complex() else "integer"


class Reader:
    """Opens checkpoints, and keeps only a little of them in memory."""

    def __init__(self) -> None:
        self._open: dict[str, Callable[[str], torch.Tensor]] = {}
        self._bytes_read = 0

    def open(self, source: Any) -> Checkpoint:
        if isinstance(source, Mapping):
            found = Checkpoint("the state dict", _held(source))
        elif hasattr(source, "read"):
            found = Checkpoint("the checkpoint", _held(load(source)))
        elif isinstance(source, (str, os.PathLike)):
            found = Checkpoint(repr(os.fspath(source)), self._entries(_file_in(os.fspath(source))))
        else:
            raise InvalidArgumentError(
                f"A checkpoint is a state dict, a path or a binary file, not a {type(source).__name__}."
            )
        if not found.entries:
            raise InvalidArgumentError(f"{found.label[0].upper()}{found.label[1:]} holds no tensor with values.")
        return found

    def _entries(self, path: str) -> dict[str, Entry]:
        if format_of(path) != "index":
            return self._file_entries(path)
        places = _read_index(path)
        shards = {shard: self._file_entries(shard) for shard in dict.fromkeys(places.values())}
        return {key: shards[shard][key] for key, shard in places.items() if key in shards[shard]}

    def _file_entries(self, path: str) -> dict[str, Entry]:
        load_later = functools.partial(functools.partial, self._load, os.path.abspath(path))
        if (form := format_of(path)) == "safetensors":
            return {
                key: Entry(tuple(x.shape), kind_of(x), load_later(key)) for key, x in safetensors_layout(path).items()
            }
        held = _held(load(path, mmap=form == "zip"))
        return {key: entry._replace(load=load_later(key)) for key, entry in held.items()} if form == "zip" else held

    def _load(self, path: str, key: str) -> torch.Tensor:
        try:
            if (find := self._open.get(path)) is None:
                is_safetensors = format_of(path) == "safetensors"
                find = _open_safetensors(path).get_tensor if is_safetensors else _finder(load(path, mmap=True))
                self._open[path] = find
            tensor = find(key)
        except InvalidArgumentError:
            raise
        except Exception:
            raise InvalidArgumentError(f"{path!r} no longer holds {key!r}.") from None
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _MOST_MAPPED:
            self._open, self._bytes_read = {}, 0
        return tensor


def entries_of(path: str) -> dict[str, Entry]:
    return _for_real(Reader().open, path).entries


def _finder(saved: Any) -> Callable[[str], torch.Tensor]:
    return dict(_tensors(saved)).__getitem__


def _tensors(saved: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((key, tensor) for key, tensor in tensors_in(saved) if not is_absent(tensor))


def tensors_in(saved: Any, prefix: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, torch.Tensor]]:
    """The key of a nested dict, such as `state_dict`, becomes a prefix."""
    for key, value in saved.items() if isinstance(saved, Mapping) else ():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = torch.from_numpy(value if value.flags.writeable else value.copy())
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        elif depth:
            yield from tensors_in(value, f"{prefix}{key}.", depth - 1)


def _held(saved: Any) -> dict[str, Entry]:
    return {key: Entry(tuple(tensor.shape), kind_of(tensor), tensor.detach) for key, tensor in _tensors(saved)}


def _file_in(path: str) -> str:
    if not os.path.isdir(path):
        return path
    for pattern in _FOLDER_CONTENTS:
        if len(found := list(Path(path).glob(pattern))) == 1:
            return str(found[0])
    raise InvalidArgumentError(f"The folder {path!r} has neither one index nor one checkpoint. Name the file.")


def format_of(path: str) -> str:
    """By its first bytes: "safetensors", "index", "zip" or "pickle"."""
    try:
        with open(path, "rb") as file:
            head = file.read(64)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"Could not read {path!r}: {getattr(error, 'strerror', None) or error}.") from None
    if not head:
        raise InvalidArgumentError(f"{path!r} is empty.")
    if _is_safetensors(head):
        return "safetensors"
    if head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{") or path.lower().endswith(".json"):
        return "index"
    return "zip" if head.startswith(b"PK") else "pickle"


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"  # The length of a header in JSON, and its start.


def _read_index(path: str) -> dict[str, str]:
    """Each tensor's shard."""
    try:
        places = json.loads(Path(path).read_bytes())["weight_map"]
        shards = {key: PurePath(shard) for key, shard in places.items()}
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"{path!r} is not valid JSON: {error}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InvalidArgumentError(f"{path!r} is no checkpoint's index, which has a 'weight_map' of files.") from None
    if outside := [shard for shard in shards.values() if shard.anchor or ".." in shard.parts]:
        raise InvalidArgumentError(f"{path!r} names the shard {str(outside[0])!r}, which lies outside its folder.")
    return {key: os.path.join(os.path.dirname(path), shard) for key, shard in shards.items()}


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise InvalidArgumentError("Reading this checkpoint needs safetensors: pip install safetensors.") from None
    return safetensors


def _open_safetensors(path: str) -> Any:
    library = _safetensors()
    try:
        return _for_real(library.safe_open, path, framework="pt")
    except Exception:
        raise _damaged(repr(path)) from None


def safetensors_layout(path: str) -> dict[str, torch.Tensor]:
    """The file's tensors, on the meta device."""
    file = _open_safetensors(path)
    parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return {key: torch.empty(x.get_shape(), dtype=_dtype(x.get_dtype()), device="meta") for key, x in parts.items()}


def _dtype(code: str) -> torch.dtype:
    """From safetensors' name, such as "BF16". Its formats of 8 bits or fewer count as float32."""
    family, bits = re.findall(r"([A-Z]+)(\d*)", code)[0]
    spelled = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}.get(family, family.lower())
    return getattr(torch, spelled + bits, torch.float32)


def load(source: Any, **options: Any) -> Any:
    """What `torch.save` or safetensors wrote to a path or a binary file, on the CPU unless `options` say otherwise."""
    label = "The checkpoint" if hasattr(source, "read") else repr(source)
    try:
        if hasattr(source, "read"):
            source.seek(0)
            head = source.read(9)
            source.seek(0)
            if _is_safetensors(head):
                return _safetensors().torch.load(source.read())
        elif format_of(source) in ("safetensors", "index"):
            return {key: entry.load() for key, entry in Reader().open(source).entries.items()}
        if _would_run(source):
            raise InvalidArgumentError(f"{label} is a TorchScript or tar archive, and loading that could run code.")
        with warnings.catch_warnings(), releases.allowing(_plain_data()):
            warnings.simplefilter("ignore")
            return _for_real(torch.load, source, weights_only=True, **{"map_location": "cpu", **options})
    except InvalidArgumentError:
        raise
    except Exception as error:
        if found := re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error)):
            raise InvalidArgumentError(
                f"{label} holds {found[1]}, and loading that would run code. Save model.state_dict() alone."
            ) from None
        if "not in the zipfile format" in str(error) and _is_old_format(source):
            raise InvalidArgumentError(
                f"{label} has torch.save's format from before PyTorch 1.6, which this release of PyTorch cannot load "
                "without running its code. If you trust it, load it yourself and save it again."
            ) from None
        raise _damaged(label) from None


def _would_run(source: Any) -> bool:
    """Before PyTorch 2.6, `weights_only=True` does not hold for these."""
    with contextlib.nullcontext(source) if hasattr(source, "read") else open(source, "rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        found = _is_script(file) if is_zip else tarfile.is_tarfile(file)
        file.seek(0)
        return found


def _is_script(file: IO[bytes]) -> bool:
    with zipfile.ZipFile(file) as archive:
        return any(name.lower().endswith("/constants.pkl") for name in archive.namelist())


def _is_old_format(source: Any) -> bool:
    with contextlib.nullcontext(source) if hasattr(source, "read") else open(source, "rb") as file:
        file.seek(0)
        return _OLD_MAGIC in file.read(64)


def _for_real(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call it in a context of its own, where `enable_fake_mode` does not hold."""
    return contextvars.Context().run(function, *args, **kwargs)


def _damaged(label: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{label} is no state_dict from torch.save or safetensors, or is truncated.")


def _plain_data() -> list[Any]:
    """What training scripts save beside the weights: their flags, and scores as NumPy numbers."""
    scalar = np.float64().__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")]
    return [
        argparse.Namespace,
        np.dtype,
        *dtypes,
        *((scalar, f"numpy.{x}.multiarray.scalar") for x in ("core", "_core")),
    ]
