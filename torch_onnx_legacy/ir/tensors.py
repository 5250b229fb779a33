"""The contents of initializers and of tensor attributes."""

import enum
import importlib
import re
from typing import Protocol

import numpy as np
import onnx

from torch_onnx_legacy.errors import UnsatisfiedDependencyError


class DataType(enum.IntEnum):
    """Element types, by ONNX's numbers."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26


def numpy_dtype(dtype: int) -> np.dtype:
    """ml-dtypes comes with onnx 1.19. It is no requirement of ours, since installing it can upgrade NumPy."""
    if dtype < DataType.BFLOAT16:
        return onnx.helper.tensor_dtype_to_np_dtype(dtype)
    name = re.sub(r"(?<=\d)(?=e\dm)", "_", DataType(dtype).name.lower(), count=1)
    name += "fn" * (dtype == DataType.FLOAT4E2M1) + "fnu" * (dtype == DataType.FLOAT8E8M0)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise UnsatisfiedDependencyError("ml-dtypes", f"A NumPy array of {name} needs a recent ml-dtypes.") from None


class Tensor(Protocol):
    @property
    def dtype(self) -> int: ...

    @property
    def sizes(self) -> tuple[int, ...]: ...

    def numpy(self) -> np.ndarray: ...

    def tobytes(self) -> bytes: ...


class ProtoTensor:
    """A tensor that is written as it came: one of strings, or one from another exporter's file."""

    def __init__(self, proto: onnx.TensorProto) -> None:
        self.proto = proto
        self.dtype, self.sizes = proto.data_type, tuple(proto.dims)
        self.is_external = proto.data_location == onnx.TensorProto.EXTERNAL

    def numpy(self) -> np.ndarray:
        return onnx.numpy_helper.to_array(self.proto)

    def tobytes(self) -> bytes:
        return self.proto.raw_data or self.proto.SerializeToString()
