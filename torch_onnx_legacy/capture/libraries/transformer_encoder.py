"""`nn.TransformerEncoder` gives zeros at padded positions, where it packs its input into a nested tensor.

ONNX has no nested tensors. So the layers get the whole input and a mask, and the zeros are filled in after the last.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torch_onnx_legacy.capture.isolation.patching import replace_body


def _packed(kept: Tensor) -> Tensor:
    """A nested tensor holds the first positions of each row, as many as the mask keeps."""
    return kept.sum(1, keepdim=True) > torch.arange(kept.size(1), device=kept.device)


def hidden_keys(kept: Tensor, checks_mask: bool) -> Tensor:
    return ~(kept if checks_mask else _packed(kept))


def with_zeros(output: Tensor, kept: Tensor, checks_mask: bool) -> Tensor:
    """With `mask_check`, nothing is packed unless the padding is at the end of every row."""
    padded = ~kept & (_packed(kept) == kept).all() if checks_mask else ~_packed(kept)
    return output.masked_fill(padded.unsqueeze(2), 0)


def patch_encoder(undo: ExitStack, is_capturing: Callable[[], bool]) -> None:
    has_fast_path = torch.backends.mha.get_fastpath_enabled()

    def forward(
        original: Any, self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        may_pack = has_fast_path and is_capturing() and getattr(self, "use_nested_tensor", False)
        fits = src.dim() == 3 and mask is None and src_key_padding_mask is not None
        if not (may_pack and fits) or self.layers[0].training or torch.is_autocast_enabled():
            return original(self, src, mask, src_key_padding_mask, is_causal)
        kept, checks = src_key_padding_mask.logical_not(), getattr(self, "mask_check", True)
        with self.layers[-1].register_forward_hook(lambda layer, _, output: with_zeros(output, kept, checks)):
            return original(self, src, None, hidden_keys(kept, checks), is_causal)

    replace_body(undo, nn.TransformerEncoder.forward, forward)
