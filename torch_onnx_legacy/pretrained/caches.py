"""Key-value caches of transformers, made from a file's inputs. Importing this needs transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

Pair = tuple[torch.Tensor, torch.Tensor]


class _Growing(DynamicLayer):
    """It keeps every token, also for a layer with a sliding window, whose mask hides the old ones."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.dtype, self.device = keys, values, keys.dtype, keys.device
        self.is_initialized = True

    def get_seq_length(self) -> Any:
        return self.keys.shape[-2]


class _Fixed(_Growing):
    """One token goes into the slot `position`. It does so by `Where`, since NPUs have no scatter."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor, here: torch.Tensor) -> None:
        super().__init__(keys, values)
        self._length, self._here = position, here

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Pair:
        self.keys = torch.where(self._here, key_states, self.keys)
        self.values = torch.where(self._here, value_states, self.values)
        self._length = self._length + 1
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._length

    def get_mask_sizes(self, *query: Any) -> tuple[int, int]:
        return self.keys.shape[-2], 0


def cache_of(pairs: Sequence[Pair], position: torch.Tensor | None = None) -> Cache:
    if position is None:
        return Cache(layers=[_Growing(*pair) for pair in pairs])
    slots = torch.arange(pairs[0][0].shape[-2])
    position = slots.index_select(0, position)  # A runtime stops here if the cache is full.
    here = (slots == position)[:, None]
    return Cache(layers=[_Fixed(*pair, position.reshape(()), here) for pair in pairs])


def pairs_of(cache: Any) -> list[Pair]:
    return [(layer.keys, layer.values) for layer in cache.layers]


def holds_keys_and_values(cache: Any) -> bool:
    layers = getattr(cache, "layers", None) or [None]
    return all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) and x.is_initialized for x in layers)
