"""Recipes for a layer's weight as integers. They work on a few rows at a time."""

import functools
from collections.abc import Callable

import torch

from torch_onnx_legacy.precision.layers import Layer
from torch_onnx_legacy.support.garbage_collection import release_freed_memory
from torch_onnx_legacy.tensors.dtypes import UINT4
from torch_onnx_legacy.tensors.weights import Weight

BLOCK = 32
"""So many 4-bit elements share a scale and a zero point."""
ZERO = {torch.int8: 0, torch.uint8: 128}
LEAST_SCALE = 1e-18  # The product of two is still a normal float32.
_AT_ONCE = 1 << 18  # Elements.
_Blocks = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def scale_for(reach: torch.Tensor) -> torch.Tensor:
    """For symmetric steps of 8 bits."""
    return (reach / 127).clamp(min=LEAST_SCALE)


def in_8_bits(layer: Layer, scale: torch.Tensor, dtype: torch.dtype) -> Weight:
    """`scale` is one number, or one for each channel."""

    def compute(weight: torch.Tensor) -> torch.Tensor:
        codes = torch.empty(layer.sizes, dtype=dtype, device="cpu")
        scales = scale.expand(layer.reach.shape).unsqueeze(layer.depth).expand(layer.sizes)
        count = max(1, _AT_ONCE // layer.sizes[1])
        for into, rows, steps in zip(*(x.split(count) for x in (codes, weight.reshape(layer.sizes), scales))):
            into.copy_((rows.float() / steps).round_().clamp_(-127, 127).add_(ZERO[dtype]))
        return codes.reshape(weight.shape)

    return Weight(compute, [layer.weight], dtype, layer.weight.sizes)


class InBlocks:
    """Rounds weights to 4 bits. It keeps the last result, since a file holds its three parts one after the other."""

    def __init__(self) -> None:
        self._last: tuple[Layer, _Blocks] | None = None

    def recipes(self, layer: Layer) -> list[Weight]:
        """The codes, in the shape of the layer's matrix, and each block's scale and zero point."""
        blocks = [-(-size // BLOCK) if axis == layer.depth else size for axis, size in enumerate(layer.sizes)]
        parts = (UINT4, layer.sizes), (torch.float32, blocks), (UINT4, blocks)
        return [
            _Part(functools.partial(self._part, layer, index), [layer.weight], *kind)
            for index, kind in enumerate(parts)
        ]

    def _part(self, layer: Layer, index: int) -> torch.Tensor:
        if (last := self._last) is None or last[0] is not layer:
            channels = layer.weight.evaluate().reshape(layer.sizes).movedim(layer.depth, 1)
            pieces = map(_in_4_bits, channels.split(max(1, _AT_ONCE // channels.shape[1])))
            codes, scales, zeros = (torch.cat(part).movedim(1, layer.depth).contiguous() for part in zip(*pieces))
            del channels
            release_freed_memory()
            last = self._last = layer, (codes.view(UINT4), scales, zeros.view(UINT4))
        return last[1][index]


class _Part(Weight):
    """It evaluates its operand only if it has to."""

    _compute: Callable[[], torch.Tensor]

    def _computed(self) -> torch.Tensor:
        return self._compute()


def _in_4_bits(channels: torch.Tensor) -> _Blocks:
    length = channels.shape[1]
    blocks = torch.nn.functional.pad(channels.float(), (0, -length % BLOCK)).unflatten(1, (-1, BLOCK)).contiguous()
    least, most = blocks.amin(2, keepdim=True).clamp(max=0), blocks.amax(2, keepdim=True).clamp(min=0)
    scale = (most / 15 - least / 15).clamp(min=LEAST_SCALE)
    zero = (-least / scale).round()
    codes = (blocks / scale).round_().add_(zero).clamp_(0, 15)
    return codes.flatten(1)[:, :length].byte(), scale.squeeze(2), zero.squeeze(2).byte()
