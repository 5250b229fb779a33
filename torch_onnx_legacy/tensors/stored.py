"""Weights whose bytes are in another exporter's file. They are copied a block at a time."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.tensors.dtypes import E8M0, INT2, INT4, PACKED_BITS, STORAGE_SINCE, STRING, TO_ONNX, UINT2, UINT4
from torch_onnx_legacy.tensors.weights import Weight

WIDER = {
    **{dtype: torch.float16 for dtype in STORAGE_SINCE if dtype != STRING},
    E8M0: torch.float32,
    **dict.fromkeys((INT4, INT2), torch.int8),
    **dict.fromkeys((UINT4, UINT2), torch.uint8),
}
"""For each type that is only stored, a plain one that holds all its values."""


class StoredWeight(Weight):
    def __init__(self, read: Callable[[], Iterator[bytes]], dtype: torch.dtype, sizes: Sequence[int]) -> None:
        """`read` gives the bytes as a file has them."""
        super().__init__(self._computed, (), dtype, sizes)
        self._read = read

    def blocks(self) -> Iterator[memoryview]:
        return map(memoryview, self._read())

    def _computed(self) -> torch.Tensor:
        data, start = np.empty(self.byte_count, np.uint8), 0
        for block in self._read():
            data[start : start + len(block)] = np.frombuffer(block, np.uint8)
            start += len(block)
        if not self.numel:
            return torch.empty(self.sizes, dtype=self.torch_dtype)
        codes = unpacked(torch.from_numpy(data), PACKED_BITS.get(self.torch_dtype, 8))
        return codes.view(self.torch_dtype)[: self.numel].reshape(self.sizes)


class Widened(StoredWeight):
    """A weight of a type that is only stored, in its `WIDER` one."""

    def __init__(self, narrow: Weight) -> None:
        dtype, bits = WIDER[narrow.torch_dtype], PACKED_BITS.get(narrow.torch_dtype, 8)

        def read() -> Iterator[bytes]:
            left = narrow.numel
            for block in narrow.blocks():
                codes = unpacked(torch.frombuffer(bytearray(block), dtype=torch.uint8), bits)[:left]
                left -= len(codes)
                yield codes.numpy().view(ir.numpy_dtype(narrow.dtype)).astype(ir.numpy_dtype(TO_ONNX[dtype])).tobytes()

        super().__init__(read, dtype, narrow.sizes)


def unpacked(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Each byte along the last axis as the numbers of `bits` bits that it holds, the lowest first."""
    if bits == 8:
        return data
    return ((data.unsqueeze(-1) >> torch.arange(0, 8, bits, dtype=torch.uint8)) & (2**bits - 1)).flatten(-2)
