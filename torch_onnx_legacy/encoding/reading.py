"""Reads any exporter's file, without its external data and without torch."""

import os

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from torch_onnx_legacy.errors import InvalidArgumentError

_LARGEST_FILE = 2**31


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    name = repr(os.fspath(path))
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size >= _LARGEST_FILE:
                raise InvalidArgumentError(f"{name} is not an ONNX model: it has over 2 GB, which no model has.")
            contents = file.read()
    except InvalidArgumentError:
        raise
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"Could not read {name}: {getattr(error, 'strerror', None) or error}.") from None
    return parse_model(contents, name)


def parse_model(contents: bytes, name: str) -> onnx.ModelProto:
    if not contents:
        raise InvalidArgumentError(f"{name} is empty.")
    if contents.startswith(b"version https://git-lfs"):
        raise InvalidArgumentError(f"{name} is a Git LFS pointer. Fetch the model with `git lfs pull`.")
    try:
        model = onnx.ModelProto.FromString(contents)
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    # A file that was cut between two fields still parses.
    if model.ir_version <= 0 or not model.graph.output or (model.ir_version >= 3 and not model.opset_import):
        raise InvalidArgumentError(f"{name} is not an ONNX model, or is truncated.")
    return model
