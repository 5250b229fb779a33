"""Runs the files of a decoder, or of an encoder and a decoder, one token after another."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F

from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pretrained.examples import Inputs
from torch_onnx_legacy.pretrained.parts import DECODER, ENCODER, MODEL, PAST, PRESENT
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX
from torch_onnx_legacy.verification.runtimes import Runtime


class _File:
    def __init__(self, path: Path, program: ONNXProgram, runtime: Runtime) -> None:
        self._session, self._graph = runtime.load(path, optimize=True), program._model.graph
        self._inputs = [x for x in self._graph.inputs if x.name not in self._graph.initializers]

    def __call__(self, known: Inputs) -> Inputs:
        """Its outputs, with each `present.` under the name by which the next call takes it."""
        results = self._session.run({x.name or "": known[x.name or ""] for x in self._inputs})
        return {(x.name or "").replace(PRESENT, PAST): result for x, result in zip(self._graph.outputs, results)}

    def empty_cache(self, batch: int) -> Inputs:
        return {
            x.name: torch.zeros(batch, *(n if type(n) is int else 0 for n in x.shape[1:]), dtype=FROM_ONNX[x.dtype])
            for x in self._inputs
            if x.name and x.shape and x.dtype and x.name.startswith(PAST) and ".encoder." not in x.name
        }


class Generation:
    def __init__(self, folder: Path, programs: Mapping[str, ONNXProgram], runtime: Runtime, slots: int | None) -> None:
        """`slots` is the length of a fixed cache."""
        files = {name: _File(folder / name, program, runtime) for name, program in programs.items()}
        self._encoder, self._decoder, self._slots = files.get(ENCODER), files.get(DECODER) or files[MODEL], slots
        self._known: Inputs = {}
        self._mask = torch.empty(0, 0)

    def start(self, inputs: Inputs, prompt: torch.Tensor) -> torch.Tensor:
        """The first logits. `inputs` go to the encoder, if there is one, and `prompt` to the decoder."""
        self._known = self._decoder.empty_cache(len(prompt))
        self._mask = prompt[:, :0]
        if self._encoder is None:
            return self.feed(prompt, inputs.get("attention_mask"))
        self._known |= self._encoder(inputs) | {f"encoder_{name}": x for name, x in inputs.items()}
        self._known["encoder_hidden_states"] = self._known["last_hidden_state"]
        return self.feed(prompt)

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
        self._known |= self._decoder(self._known)
        return self._known["logits"][:, -1]
