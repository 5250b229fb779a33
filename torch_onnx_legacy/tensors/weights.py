"""Weights as recipes: a model's own tensor, or a computation over some, evaluated when it is needed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from torch_onnx_legacy import ir, releases
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.tensors.dtypes import PACKED_BITS, STORAGE_SINCE, TO_ONNX
from torch_onnx_legacy.tensors.memory import bytes_of

_BLOCK_BYTES = 1 << 18


class Weight:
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
        self.dtype = TO_ONNX[dtype]
        self._compute = compute
        self.operands = tuple(operands)
        self.torch_dtype = dtype
        self.sizes = tuple(sizes)
        self.numel = math.prod(sizes)
        self.byte_count = -(-self.numel * PACKED_BITS.get(dtype, 8 * dtype.itemsize) // 8)
        self.is_constant = is_constant
        """True for a value that the model's code produced, false for a parameter, a buffer or a recipe over them."""

    @classmethod
    def of(cls, tensor: torch.Tensor, *, is_constant: bool = False) -> "Weight":
        tensor = tensor.detach()
        return cls(lambda: tensor, (), tensor.dtype, tensor.shape, is_constant=is_constant)

    def evaluate(self) -> torch.Tensor:
        """The tensor on the host. It may share memory with the model, so it must not be written."""
        with releases.without_autocast():
            result = self._computed().cpu()
        if result.dtype != self.torch_dtype or result.shape != self.sizes:
            raise ValueError(f"a weight is no longer {self.torch_dtype}{list(self.sizes)}")
        return result

    def _computed(self) -> torch.Tensor:
        return self._compute(*map(Weight.evaluate, self.operands))

    def blocks(self) -> Iterator[memoryview]:
        """The bytes in row-major order. A strided tensor is copied piece by piece, others not at all."""
        tensor = self.evaluate().resolve_neg()
        if not self.numel:
            return
        if self.torch_dtype in PACKED_BITS:
            yield packed(tensor.view(torch.uint8), PACKED_BITS[self.torch_dtype]).numpy().data
            return
        if self.byte_count <= _BLOCK_BYTES or tensor.is_contiguous():
            yield bytes_of(tensor.contiguous())
        elif tensor.dim() == 2 and tensor.t().is_contiguous():
            yield from _columns(tensor.t())
        else:
            for block in tensor.split(max(1, _BLOCK_BYTES * self.sizes[0] // self.byte_count)):
                yield bytes_of(block.contiguous())

    def tobytes(self) -> bytes:
        return b"".join(self.blocks())

    def numpy(self) -> np.ndarray:
        if self.torch_dtype in STORAGE_SINCE:
            codes = self.evaluate().view(torch.uint8) & (2 ** PACKED_BITS.get(self.torch_dtype, 8) - 1)
            return codes.numpy().view(ir.numpy_dtype(self.dtype))
        return np.frombuffer(bytearray().join(self.blocks()), ir.numpy_dtype(self.dtype)).reshape(self.sizes)


class ModelWeight(Weight):
    """One of the model's own tensors, for which a checkpoint may give other values, or the only ones."""

    def __init__(self, tensor: torch.Tensor, state_name: str) -> None:
        super().__init__(self._computed, (), tensor.dtype, tensor.shape)
        self.tensor, self.state_name = tensor.detach(), state_name
        self.supplied: Callable[[], torch.Tensor] | None = None

    def let_go(self) -> None:
        del self.tensor, self.supplied

    @property
    def is_absent(self) -> bool:
        return self.supplied is None and self.tensor.is_meta

    def _computed(self) -> torch.Tensor:
        if self.supplied is None:
            if self.is_absent:
                require_values([self])
            return self.tensor
        tensor = self.supplied()
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _columns(matrix: torch.Tensor) -> Iterator[memoryview]:
    """In strips that fit the cache. NumPy keeps to one thread, where PyTorch's would wait for the one that writes."""
    elements = np.frombuffer(bytes_of(matrix), f"u{matrix.itemsize}").reshape(matrix.shape)
    # At least a cache line, and odd, since rows of a power of two would compete for the same lines.
    width = max(_BLOCK_BYTES // len(elements), 64) // matrix.itemsize | 1
    for start in range(0, elements.shape[1], width):
        yield elements[:, start : start + width].copy().T.flatten().view(np.uint8).data


def packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The low bits of uint8 elements, several to a byte."""
    groups = torch.nn.functional.pad(codes.reshape(-1), (0, -codes.numel() % (8 // bits))).reshape(-1, 8 // bits)
    return ((groups & (2**bits - 1)) << torch.arange(0, 8, bits, dtype=torch.uint8)).sum(1, dtype=torch.uint8)


def model_weights(weights: Iterable[Weight]) -> list[ModelWeight]:
    """The model's own tensors that these weights are made from."""
    seen: dict[int, Weight] = {}
    pending = list(weights)[::-1]
    while pending:
        if id(weight := pending.pop()) not in seen:
            seen[id(weight)] = weight
            pending += weight.operands[::-1]
    return [weight for weight in seen.values() if isinstance(weight, ModelWeight)]


def absent_names(weights: Iterable[Weight]) -> list[str]:
    return [weight.state_name for weight in model_weights(weights) if weight.is_absent]


def require_values(weights: Iterable[Weight]) -> None:
    if names := absent_names(weights):
        raise InvalidArgumentError(
            f"The model was exported without the values of its weights. Missing ({len(names)}): "
            f"{', '.join(map(repr, names))}.\nGive them with program.apply_weights(checkpoint), after an export "
            "without f, or write the graph alone with program.save(f, include_initializers=False)."
        )


def weight_of(value: ir.Value | None) -> Weight | None:
    """The contents of `value`, if the file fixes them."""
    contents = value.const_value if value is not None else None
    return contents if isinstance(contents, Weight) else None
