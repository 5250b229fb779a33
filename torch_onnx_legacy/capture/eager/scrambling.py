"""Replaces large matrix products and convolutions with noise that a checksum of their arguments picks.

Two runs that give their products the same bits then end with the same results, and any other two almost surely do
not. So the model and its graph are compared without computing a product in either.
"""

import functools
import math
import zlib
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks
from torch_onnx_legacy.source.graph import Graph

_LARGE = 1 << 22  # Multiplications.
_PERIOD = 65521  # A prime, so that the rows of a result differ.


class Scrambled(Blanks):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        weights = (stored.tensor for stored in graph.stored.values() if stored.is_weight)
        self._weights = {_memory(weight) for weight in weights if torch._C._has_storage(weight)}

    def _is_worth_skipping(self, multiplications: int) -> bool:
        return multiplications > _LARGE  # Each by itself, since the graph lacks those whose results are unused.

    def _blank(self, sizes: list[int], args: Any) -> torch.Tensor:
        key = zlib.crc32(repr([self._key(arg) for arg in args[:9]]).encode())
        noise = _noise().roll(key % _PERIOD) * (1 + key / 2**32)
        result = args[0].new_empty(sizes)
        whole, rest = divmod(count := math.prod(sizes), _PERIOD)
        result.view(count)[: count - rest].view(whole, _PERIOD).copy_(noise)
        result.view(count)[count - rest :] = noise[:rest]
        return result

    def _key(self, arg: Any) -> Any:
        """A weight is known by its place in memory, which saves reading it."""
        if not isinstance(arg, torch.Tensor):
            return arg
        if _memory(arg) in self._weights:
            return arg.data_ptr(), arg.shape, arg.stride()
        return checksum(arg)


def checksum(x: torch.Tensor) -> tuple[Any, ...]:
    """Equal for dense tensors with the same dtype, shape and elements."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous().cpu().as_strided([x.numel()], [1])
    return x.dtype, x.shape, zlib.crc32(flat.view(torch.uint8).numpy().data)


def _memory(x: torch.Tensor) -> int:
    return releases.storage_address(x)


@functools.cache
def _noise() -> torch.Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") / 2
