"""Runs a decoder, or an encoder and a decoder, one token after another."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from torch_onnx_legacy.pretrained.examples import Inputs
from torch_onnx_legacy.pretrained.loading import Loaded
from torch_onnx_legacy.pretrained.parts import PAST, PRESENT, Part


def start_token(loaded: Loaded) -> int:
    settings = loaded.model.generation_config
    return (settings.bos_token_id or 0) if settings.decoder_start_token_id is None else settings.decoder_start_token_id


class Generation:
    def __init__(
        self, parts: Sequence[Part], run: Callable[[Part, Inputs], Sequence[torch.Tensor]], slots: int | None
    ) -> None:
        """`run` gives a part's outputs, from its file or from PyTorch. `slots` is the length of a fixed cache."""
        *self._encoders, self._decoder = parts
        self._run, self._slots = run, slots
        self._known: Inputs = {}
        self._mask = torch.empty(0, 0)

    def start(self, inputs: Inputs, prompt: torch.Tensor) -> torch.Tensor:
        """The first logits. `inputs` go to the encoder, if there is one, and `prompt` to the decoder."""
        self._mask = prompt[:, :0]
        self._known = {
            name: x.new_zeros(len(prompt), *x.shape[1:-2], self._slots or 0, x.shape[-1])
            for name, x in self._decoder.example.inputs.items()
            if name.startswith(PAST)
        }
        for encoder in self._encoders:
            if "input_ids" in inputs:
                inputs = {"attention_mask": torch.ones_like(inputs["input_ids"]), **inputs}
            self._known |= self._call(encoder, inputs) | {f"encoder_{name}": x for name, x in inputs.items()}
            self._known["encoder_hidden_states"] = self._known["last_hidden_state"]
        return self.feed(prompt, None if self._encoders else inputs.get("attention_mask"))

    def feed(self, tokens: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The logits after the last of these tokens."""
        mask = torch.ones_like(tokens) if mask is None else mask
        if self._slots and tokens.shape[1] > 1:
            return [self.feed(*column) for column in zip(tokens.split(1, 1), mask.split(1, 1))][-1]
        seen, self._mask = self._mask.shape[1], torch.cat([self._mask, mask], 1)
        self._known |= {
            "input_ids": tokens,
            "attention_mask": F.pad(self._mask, (0, self._slots - seen - 1)) if self._slots else self._mask,
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, seen:],
            "cache_position": torch.tensor([seen]),
        }
        self._known |= self._call(self._decoder, self._known)
        return self._known["logits"][:, -1]

    def _call(self, part: Part, known: Inputs) -> Inputs:
        """Its outputs, with each `present.` under the name by which the next call takes it."""
        results = self._run(part, {name: known[name] for name in part.example.inputs})
        return {name.replace(PRESENT, PAST): x for name, x in zip(part.output_names, results)}
