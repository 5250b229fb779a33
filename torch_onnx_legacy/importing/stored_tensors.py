"""Turns a file's initializers and `Constant` nodes into values. Only small tensors are read before the writing."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import unchecked
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.errors import InvalidArgumentError, WeightsChangedError
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, STRING, is_plain
from torch_onnx_legacy.tensors.stored import StoredWeight
from torch_onnx_legacy.tensors.weights import Weight

_BLOCK_BYTES = 8 << 20
_SMALL_FLOATS = 64
_SMALL_INTEGERS = 1 << 16
"""Up to so many elements a tensor may hold sizes, bounds or scales, which rules must be able to read."""
_LARGEST_FOLDED = 128 << 20  # Bytes. Folding holds a weight and its result in memory.


class StoredTensors:
    def __init__(self, path: Path | None) -> None:
        """`path` is the model's, if it has one."""
        self._path = path
        self.data_files: set[Path] = set()
        self._met: dict[int, onnx.TensorProto] = {}  # Protobuf gives the same object only while that is alive.

    def value(self, g: Builder, tensor: onnx.TensorProto, name: str, is_initializer: bool = True) -> Value:
        """A tensor in a function or in an unrolled loop is met many times, and stored once."""
        self._met[id(tensor)] = tensor
        return g.store.once(("stored", id(tensor)), lambda: self._value(g, tensor, name, is_initializer))

    def _value(self, g: Builder, tensor: onnx.TensorProto, name: str, is_initializer: bool) -> Value:
        if tensor.data_type == onnx.TensorProto.STRING:
            [text] = unchecked.emit(g, "Constant", [], {"value": ir.ProtoTensor(tensor)}, 1)
            return g.declare(text, STRING, list(tensor.dims))
        weight = self.weight(tensor)
        dtype = weight.torch_dtype
        if not is_plain(dtype) or weight.numel > (_SMALL_FLOATS if dtype.is_floating_point else _SMALL_INTEGERS):
            origin = Origin.PARAMETER if weight.byte_count <= _LARGEST_FOLDED else Origin.SIZE
            return g.store.initializer(weight, name, origin)
        if dtype.itemsize == 1 and dtype != torch.bool and len(weight.sizes) > 1:  # Quantized, and never to be folded.
            return g.store.initializer(weight, name, Origin.PARAMETER)
        if not is_initializer:
            return g.constant(weight.evaluate())
        value = g.store.initializer(Weight.of(elements := weight.evaluate(), is_constant=True), name, Origin.CONSTANT)
        value.const, g.handle(value).meta["is_initializer"] = elements, True
        return value

    def weight(self, tensor: onnx.TensorProto) -> StoredWeight:
        if tensor.data_type not in FROM_ONNX:
            refuse(f"The tensor {tensor.name!r} is of the type {type_name(tensor.data_type)}, which is not converted.")
        if min(tensor.dims, default=0) < 0:
            raise InvalidArgumentError(f"The tensor {tensor.name!r} has a negative size.")
        like = StoredWeight(lambda: iter(()), FROM_ONNX[tensor.data_type], tensor.dims)
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        return StoredWeight(
            (self._external if is_external else _inline)(tensor, like.byte_count), like.torch_dtype, like.sizes
        )

    def _external(self, tensor: onnx.TensorProto, size: int) -> Callable[[], Iterator[bytes]]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._located(tensor.name, entries.get("location", ""))
        offset, length = entries.get("offset") or "0", entries.get("length") or str(size)
        if not (offset.isdecimal() and length.isdecimal()) or int(length) != size:
            raise InvalidArgumentError(f"The external data of {tensor.name!r} has a wrong offset or length.")
        if (seen := path.stat()).st_size < int(offset) + size:
            raise InvalidArgumentError(f"{str(path)!r} is truncated: it ends before the end of {tensor.name!r}.")
        self.data_files.add(path)

        def read() -> Iterator[bytes]:
            with open(path, "rb") as file:
                if _version(os.fstat(file.fileno())) != _version(seen):
                    raise WeightsChangedError(f"{str(path)!r} has changed since the conversion. Convert again.")
                file.seek(int(offset))
                for start in range(0, size, _BLOCK_BYTES):
                    if len(block := file.read(count := min(_BLOCK_BYTES, size - start))) != count:
                        raise WeightsChangedError(f"{str(path)!r} was cut short while it was being read.")
                    yield block

        return read

    def _located(self, name: str, location: Any) -> Path:
        if self._path is None:
            raise InvalidArgumentError(
                f"The tensor {name!r} is in external data, and a ModelProto has no folder. Pass the model's path."
            )
        if not isinstance(location, str) or not location or "\0" in location:
            raise InvalidArgumentError(f"The external data of {name!r} has no valid location.")
        path = Path(os.path.realpath(self._path.parent / location))
        # A download cache links the model and its data into one other folder.
        folders = os.path.realpath(self._path.parent), os.path.dirname(os.path.realpath(self._path))
        if os.path.isabs(location) or ".." in Path(location).parts or not any(map(path.is_relative_to, folders)):
            raise InvalidArgumentError(f"The external data of {name!r} is at {location!r}, outside the model's folder.")
        if not path.is_file() or not os.access(path, os.R_OK):
            raise InvalidArgumentError(f"The model's data file {str(self._path.parent / location)!r} cannot be read.")
        return path

    def dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        elements, indices = self.weight(sparse.values).numpy(), self.weight(sparse.indices).numpy()
        array = np.zeros(tuple(sparse.dims), elements.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = elements
        return onnx.numpy_helper.from_array(array, sparse.values.name)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inline(tensor: onnx.TensorProto, size: int) -> Callable[[], Iterator[bytes]]:
    def data() -> bytes:
        return tensor.raw_data or onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data

    try:
        is_whole = len(data()) == size
    except ValueError:
        is_whole = False
    if not is_whole:
        raise InvalidArgumentError(f"The tensor {tensor.name!r} does not hold the elements that its shape says.")
    return lambda: iter([data()])


def type_name(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower() if code in onnx.TensorProto.DataType.values() else str(code)
