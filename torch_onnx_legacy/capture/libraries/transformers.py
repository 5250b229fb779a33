"""What an export must know about Hugging Face's transformers, which this module does not import."""

import os
from contextlib import ExitStack
from typing import Any

# Branches on a size that only pick a faster path: see `capture/turning.py`.
SHORTCUTS = {
    ("transformers.integrations.sdpa_attention", "sdpa_attention_forward"): {"== 1": False, "> 1": True},
    ("transformers.masking_utils", "_ignore_causal_mask_sdpa"): {"== 1": False},
    ("transformers.cache_utils", "get_seq_length"): {"== 0": False},
}
NEEDLESS = {
    # An `expand` to the same size.
    ("transformers.masking_utils", "_preprocess_mask_arguments"): {"!=": True, "!= 1": True},
    # In each model of transformers 4, a `triu` that clears only what the next line clears anyway.
    ("transformers", "_prepare_4d_causal_attention_mask_with_cache_position"): {"!= 1": True},
}
"""Conditions that skip a step which would do no harm. A capture takes the step."""


def takes_fixed_cache(model: Any) -> bool:
    """GPT-Neo, for one, takes the last slot for the newest token."""
    return model._can_compile_fullgraph


def avoid_hub_kernels(undo: ExitStack) -> None:
    """With kernels from the Hub, `from_pretrained` fails for a model on the meta device."""
    _set_unless_set(undo, "USE_HUB_KERNELS", "NO")


def load_in_this_thread(undo: ExitStack) -> None:
    """In threads of its own, `from_pretrained` would read every weight."""
    _set_unless_set(undo, "HF_DEACTIVATE_ASYNC_LOAD", "1")


def _set_unless_set(undo: ExitStack, name: str, value: str) -> None:
    if name not in os.environ:
        os.environ[name] = value
        undo.callback(os.environ.pop, name, None)
