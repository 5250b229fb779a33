"""Weights as recipes: a model's own tensor, or a computation over some, evaluated when it is needed."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch

from torch_onnx_legacy.tensors.dtypes import TO_ONNX

_BLOCK_BYTES = 8 << 20


class Weight(ir.LazyTensor):
    """The contents of an initializer or a constant. It keeps no copy: each use evaluates it anew."""

    def __init__(
        self,
        compute: Callable[..., torch.Tensor],
        operands: Sequence["Weight"],
        dtype: torch.dtype,
        sizes: Sequence[int],
        *,
        is_constant: bool = False,
    ) -> None:
        super().__init__(lambda: ir.Tensor(self.numpy()), TO_ONNX[dtype], ir.Shape(sizes))
        self._compute = compute
        self.operands = tuple(operands)
        self.torch_dtype = dtype
        self.sizes = tuple(sizes)
        self.is_constant = is_constant
        """True for a value that the model's code produced, false for a parameter, a buffer or a recipe over them."""

    @classmethod
    def of(cls, tensor: torch.Tensor, *, is_constant: bool = False) -> "Weight":
        tensor = tensor.detach()
        return cls(lambda: tensor, (), tensor.dtype, tensor.shape, is_constant=is_constant)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def byte_count(self) -> int:
        return self.numel * self.torch_dtype.itemsize

    def evaluate(self) -> torch.Tensor:
        """The tensor on the host. It may share memory with the model, so it must not be written."""
        with torch.autocast("cpu", enabled=False):
            result = self._compute(*(operand.evaluate() for operand in self.operands)).cpu()
        if result.dtype != self.torch_dtype or result.shape != self.sizes:
            raise ValueError(f"the weight {self.name!r} is no longer {self.torch_dtype}{list(self.sizes)}")
        return result

    def blocks(self) -> Iterator[memoryview]:
        """The bytes in row-major order. A strided tensor is copied a few megabytes at a time, others not at all."""
        tensor = self.evaluate().resolve_neg()
        if not self.numel:
            return
        rows = max(1, _BLOCK_BYTES * self.sizes[0] // self.byte_count) if self.sizes else 0
        for block in (tensor,) if tensor.is_contiguous() else tensor.split(rows):
            flat = block.contiguous().as_strided((block.numel(),), (1,))
            # Tensor.numpy() would forbid the model ever to resize this storage; DLPack leaves it as it is.
            yield np.from_dlpack(flat.view(torch.uint8)).data

    def tobytes(self) -> bytes:
        return b"".join(self.blocks())

    def numpy(self) -> np.ndarray:
        return np.frombuffer(bytearray().join(self.blocks()), self.dtype.numpy()).reshape(self.sizes)


def weight_of(value: ir.Value | None) -> Weight | None:
    """The contents of `value`, if the file fixes them."""
    contents = value.const_value if value is not None else None
    return contents if isinstance(contents, Weight) else None
