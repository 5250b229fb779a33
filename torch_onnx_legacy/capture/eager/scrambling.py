"""Replaces the results of heavy arithmetic with noise that a checksum of the operator and its arguments picks.

Two runs that give the same operators the same bits then end with the same results, and any other two almost surely do
not. So the model and its graph are compared without that arithmetic in either. Noise is known by the checksum that
picked it, and so is seldom written out.
"""

import functools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.layouts import Layouts
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import Blanks, Compute
from torch_onnx_legacy.source.graph import Graph
from torch_onnx_legacy.tensors.memory import bytes_of

_LARGE = 1 << 22  # Multiplications.
_SMALL_WEIGHT = 1 << 14  # Elements.
_PERIOD = 65521  # A prime, so that the rows of a result differ.


class Scrambled(Blanks):
    def __init__(self, graph: Graph, known: Layouts) -> None:
        super().__init__(known=known)
        weights = (x.tensor for x in graph.stored.values() if x.is_weight and x.tensor.numel() > _SMALL_WEIGHT)
        self._weights = {releases.storage_address(weight) for weight in weights if releases.has_storage(weight)}
        self._has_masks = any(x.argument("attn_mask") for x in graph.nodes if "attention" in x.operator.name)
        self._seeds: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def is_writable(self, tensor: torch.Tensor) -> bool:
        self._weights.discard(releases.storage_address(tensor))
        return super().is_writable(tensor)

    def _is_worth_skipping(self, multiplications: int) -> bool:
        return multiplications > _LARGE  # Each by itself, since the graph lacks those whose results are unused.

    def _skipped(self, call: Any, func: Any, args: Any, kwargs: Any, compute: Compute) -> Any:
        """The model and its graph need not make the same copies, and an untraced model often leaves out a mask."""
        if (name := func._schema.name) == "aten::clone" or (self._has_masks and "attention" in name):
            return self._computed(func, args, kwargs, compute)
        return super()._skipped(call, func, args, kwargs, compute)

    def _computed(self, func: Any, args: Any, kwargs: Any, compute: Compute) -> Any:
        result = super()._computed(func, args, kwargs, compute)
        for x in releases.tree_leaves((args, kwargs)) if func._schema.is_mutable else ():
            if x in self:
                self._seeds.pop(releases.storage_of(x), None)
        return result

    def _label(self, func: Any, args: Any, kwargs: Any) -> int:
        name = func._schema.name.partition("::")[2].strip("_")  # A graph has `relu` for `relu_`.
        keywords = kwargs and sorted(zip(kwargs, self._key([*kwargs.values()])))
        return zlib.crc32(repr((name, self._key(args[:9]), keywords or None)).encode())

    def _as_blanks(self, results: Sequence[torch.Tensor], label: int) -> Any:
        for index, result in enumerate(results):
            self._seeds[releases.storage_of(result)] = label + index
        return super()._as_blanks(results, label)

    def _key(self, arg: Any) -> Any:
        """A large weight is known by its place in memory, which saves reading it."""
        if not isinstance(arg, torch.Tensor):
            return [*map(self._key, arg)] if isinstance(arg, (list, tuple)) else arg
        if (seed := self._seeds.get(releases.storage_of(arg))) is not None:
            return seed, arg.storage_offset(), arg.dtype, *arg.shape, *arg.stride()
        if releases.storage_address(arg) in self._weights:
            return releases.TensorBase.data_ptr(arg), arg.dtype, *arg.shape, *arg.stride()
        return checksum(arg) if arg.dim() else arg.item()  # A graph has a Python number as a tensor.

    def _fill(self, storage: Any, elements: torch.Tensor) -> None:
        if not elements.is_floating_point():  # A pool's indices, which have a range.
            self._read()
        noise = _noise().roll(self._seeds[storage] % _PERIOD) * (1 + self._seeds[storage] / 2**32)
        whole, rest = divmod(count := elements.numel(), _PERIOD)
        elements[: count - rest].view(whole, _PERIOD).copy_(noise)
        elements[count - rest :] = noise[:rest]


def checksum(x: torch.Tensor) -> tuple[Any, ...]:
    """Equal for dense tensors with the same dtype, shape and elements."""
    return x.dtype, *x.shape, zlib.crc32(bytes_of(x.resolve_conj().resolve_neg().contiguous().cpu()))


@functools.cache
def _noise() -> torch.Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") / 2
