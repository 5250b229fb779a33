"""A tensor's bytes, without a copy."""

import types

import numpy as np
import torch

from torch_onnx_legacy import releases


def bytes_of(x: torch.Tensor) -> np.ndarray:
    """The elements of a contiguous tensor on the host, as a read-only vector of bytes that keeps the tensor alive.

    `Tensor.numpy()` would forbid the model ever to resize the storage, and DLPack goes through slower Python code.
    """
    assert x.is_cpu and x.is_contiguous()
    if not (size := x.numel() * x.itemsize):
        return np.empty(0, np.uint8)
    if not releases.TensorBase.untyped_storage(x).nbytes():
        raise ValueError("a tensor's memory has been freed")
    layout = {"data": (releases.TensorBase.data_ptr(x), True), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=x))
