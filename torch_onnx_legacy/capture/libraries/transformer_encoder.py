"""`nn.TransformerEncoder` gives zeros at padded positions, where it packs its input into a nested tensor.

ONNX has no nested tensors. So the layers get the whole input and a mask, and the zeros are filled in after the last.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute

_WITH_FAST_PATHS = ("torch.nn.modules.activation", "torch.nn.modules.transformer")


def _packed(kept: Tensor) -> Tensor:
    """A nested tensor holds the first positions of each row, as many as the mask keeps."""
    return kept.sum(1, keepdim=True) > torch.arange(kept.size(1), device=kept.device)


def hidden_keys(kept: Tensor, checks_mask: bool) -> Tensor:
    return ~(kept if checks_mask else _packed(kept))


def with_zeros(output: Tensor, kept: Tensor, checks_mask: bool) -> Tensor:
    """With `mask_check`, nothing is packed unless the padding is at the end of every row."""
    padded = ~kept & (_packed(kept) == kept).all() if checks_mask else ~_packed(kept)
    return output.masked_fill(padded.unsqueeze(2), 0)


def avoid_fast_paths(undo: ExitStack, is_capturing: Callable[[], bool]) -> None:
    """Attention's fast paths are fused operators. Each asks whether a tensor overrides functions, and is told yes."""
    has_fast_path, overrides = releases.allows_fast_attention(), torch.overrides.has_torch_function

    def is_overridden(tensors: Any) -> bool:
        return overrides(tensors) or (is_capturing() and sys._getframe(1).f_globals.get("__name__") in _WITH_FAST_PATHS)

    def unpacked(original: Any, self: Any, *args: Any) -> Any:
        with ExitStack() as for_now:
            if is_capturing():  # It would read the mask's values before it asks.
                set_attribute(for_now, self, "use_nested_tensor", False)
            return original(self, *args)

    def forward(
        original: Any, self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        may_pack = has_fast_path and is_capturing() and getattr(self, "use_nested_tensor", False)
        fits = src.dim() == 3 and mask is None and src_key_padding_mask is not None
        if not (may_pack and fits) or self.layers[0].training or torch.is_autocast_enabled():
            return unpacked(original, self, src, mask, src_key_padding_mask, is_causal)
        kept, checks = src_key_padding_mask.logical_not(), getattr(self, "mask_check", True)
        with self.layers[-1].register_forward_hook(lambda layer, _, output: with_zeros(output, kept, checks)):
            return unpacked(original, self, src, None, hidden_keys(kept, checks), is_causal)

    set_attribute(undo, torch.overrides, "has_torch_function", is_overridden)
    replace_body(undo, nn.TransformerEncoder.forward, forward)
