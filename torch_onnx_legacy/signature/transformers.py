"""What rebuilding a key-value cache of Hugging Face's transformers takes, beyond putting its tensors back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def length_updater(original: Any, names: Sequence[str]) -> Callable[[Any], Any]:
    """A sliding-window cache layer repeats its length as a Python number, which must follow a copy's new `keys`."""
    if "keys" not in names or type(getattr(original, "cumulative_length", None)) not in (int, torch.SymInt):
        return lambda copy: copy
    difference = original.cumulative_length - original.keys.shape[-2]
    dropped = difference.node.hint if isinstance(difference, torch.SymInt) else difference

    def update(copy: Any) -> Any:
        copy.cumulative_length = copy.keys.shape[-2] + dropped
        return copy

    return update
