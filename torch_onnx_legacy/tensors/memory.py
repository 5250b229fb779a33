"""A tensor's bytes, without a copy unless they are few."""

import ctypes
import types

import numpy as np
import torch

from torch_onnx_legacy import releases

_FEW = 1 << 14  # Copying these is faster than making an array.


def bytes_of(x: torch.Tensor) -> memoryview:
    """The elements of a contiguous tensor on the host, as read-only bytes that stay valid by themselves.

    `Tensor.numpy()` would forbid the model ever to resize the storage, and DLPack goes through slower Python code.
    """
    assert x.is_cpu and x.is_contiguous()
    if not (size := x.numel() * x.itemsize):
        return memoryview(b"")
    if not releases.TensorBase.untyped_storage(x).nbytes():
        raise ValueError("a tensor's memory has been freed")
    if size <= _FEW:
        return memoryview(ctypes.string_at(releases.TensorBase.data_ptr(x), size))
    layout = {"data": (releases.TensorBase.data_ptr(x), True), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=x)).data
