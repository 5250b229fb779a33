"""Turns the user's prompts into calibration for each file, since only generating fills a cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy.api.precision import calibration_items
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.pretrained.examples import Inputs
from torch_onnx_legacy.pretrained.generating import Generation, start_token
from torch_onnx_legacy.pretrained.loading import Loaded
from torch_onnx_legacy.pretrained.parts import Part

_TOKENS = 4


def examples_by_file(
    loaded: Loaded, parts: Sequence[Part], slots: int | None, calibration: Any
) -> dict[str, list[Inputs]]:
    """Each part's inputs, in its last few calls while PyTorch generates a few tokens after each prompt."""
    found: dict[str, list[Inputs]] = {part.file: [] for part in parts}
    calls: list[tuple[Part, Inputs]] = []

    def run(part: Part, inputs: Inputs) -> Sequence[torch.Tensor]:
        calls.append((part, inputs))
        return part.function(**inputs)

    generation, main = Generation(parts, run, slots), loaded.model.main_input_name
    for where, item in calibration_items(calibration):
        try:
            inputs = dict(item) if isinstance(item, Mapping) else {main: item}
            prompt = inputs[main] if len(parts) == 1 else torch.full((len(inputs[main]), 1), start_token(loaded))
            with torch.no_grad():
                logits = generation.start(inputs, prompt)
                for _ in range(min(_TOKENS, slots - prompt.shape[1]) if slots else _TOKENS):
                    logits = generation.feed(logits.argmax(-1, keepdim=True))
        except Exception as error:
            raise InvalidArgumentError(
                f"{where} is no prompt for this model, which takes {main!r} with a batch axis: "
                f"{type(error).__name__}: {error}"
            ) from error
        for part in parts:
            found[part.file] += [inputs for called, inputs in calls if called is part][-_TOKENS - 1 :]
        calls.clear()
    return found
