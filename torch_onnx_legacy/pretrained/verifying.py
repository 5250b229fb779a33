"""Compares the tokens that the files generate with those of `model.generate`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.errors import RunError
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pretrained.examples import Inputs, Sizes, example_for, pad_token, padded
from torch_onnx_legacy.pretrained.generating import Generation
from torch_onnx_legacy.pretrained.loading import Loaded, library
from torch_onnx_legacy.support.verification_report import Check, VerificationReport
from torch_onnx_legacy.tensors.comparison import compare
from torch_onnx_legacy.verification.verifying import Settings

TOKENS = 32
_OF_LARGEST = 1e-4  # Logits cancel, so rounding is a share of the largest and not of each.


def verify_generation(
    loaded: Loaded, folder: Path, programs: Mapping[str, ONNXProgram], sizes: Sizes, settings: Settings, is_exact: bool
) -> VerificationReport:
    """Unless `is_exact`, differences are reported and fail nothing."""
    tolerance = settings.tolerance
    if (tolerance.rtol, tolerance.atol, tolerance.of_largest) == (None, None, None):
        tolerance = dataclasses.replace(tolerance, of_largest=_OF_LARGEST)
    checks = []
    with settings.runtime.for_many_runs():
        try:
            generation = Generation(folder, programs, settings.runtime, sizes.cache)
            for name, inputs in _trials(loaded, sizes, settings):
                checks.append(_check(name, inputs, loaded, generation, sizes, tolerance, is_exact))
        except RunError as error:
            checks.append(Check("generation", None, "failed", str(error)))
    return settings.report(checks, [str(check) for check in checks if check.status == "not verified"])


def _trials(loaded: Loaded, sizes: Sizes, settings: Settings) -> Iterator[tuple[str, Inputs]]:
    is_decoder = not loaded.model.config.is_encoder_decoder
    if is_decoder and sizes.cache:
        sizes = sizes._replace(length=max(1, min(8, sizes.cache // 2)))
    yield "a prompt" if is_decoder else "an input", example_for(loaded, sizes._replace(batch=sizes.batch or 1)).inputs
    batch = example_for(loaded, sizes._replace(batch=sizes.batch or 3)).inputs
    if "input_ids" in batch:
        yield f"a {'left-' * is_decoder}padded batch", padded(batch, loaded, on_left=is_decoder)
    elif not sizes.batch:
        yield "a batch", batch
    yield from ((f"inputs[{index}]", dict(inputs)) for index, inputs in enumerate(settings.inputs))


def _check(
    name: str, inputs: Inputs, loaded: Loaded, generation: Generation, sizes: Sizes, tolerance: Any, is_exact: bool
) -> Check:
    """Each step is fed the model's token. So where all agree, the files have generated them by themselves."""
    config = loaded.model.config
    limit = sizes.cache or longest(loaded) or 2**31
    count = min(TOKENS, limit - (0 if config.is_encoder_decoder else inputs["input_ids"].shape[1] - 1))
    prompt, tokens, expected = _reference(loaded, inputs, count)
    steps = [generation.start(inputs, prompt), *map(generation.feed, tokens[:, :-1].split(1, 1) if count > 1 else ())]
    logits = torch.stack(steps, 1)
    outcome, differs = compare(expected, logits, tolerance, lambda: None), logits.argmax(-1) != tokens
    agreement = f"{int((~differs).sum())} of {tokens.numel()} greedy tokens are those of model.generate"
    if not differs.any() and (outcome.problem is None or not is_exact):
        return Check(f"{count} greedy tokens after {name}", None, "passed", max_error=outcome.max_error)
    if not is_exact:
        return Check(f"{name}, where {agreement}", None, "passed", max_error=outcome.max_error)
    if outcome.problem is None:
        return Check(name, "logits", "not verified", f"{agreement}; the rest are ties within the tolerance")
    return Check(name, "logits", "failed", f"{agreement}, and {outcome.problem}", outcome.max_error)


def longest(loaded: Loaded) -> int | None:
    """How many tokens the decoder has positions for."""
    config = loaded.model.config.get_text_config(decoder=True)
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)


def _reference(loaded: Loaded, inputs: Inputs, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The decoder's prompt, the new tokens and their logits. No penalty applies, and no token ends the text."""
    model, transformers = loaded.model, library("transformers")
    start = model.generation_config.decoder_start_token_id
    plain = transformers.GenerationConfig(
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=pad_token(loaded),
        decoder_start_token_id=(model.generation_config.bos_token_id or 0) if start is None else start,
        return_dict_in_generate=True,
        output_logits=True,
    )
    with contextlib.ExitStack() as undo:
        set_attribute(undo, model, "generation_config", plain)  # Its own would fill in what `plain` leaves open.
        results = transformers.GenerationMixin.generate(model, **inputs)  # Whisper's own would cut up and retry.
    return results.sequences[:, :-count], results.sequences[:, -count:], torch.stack(results.logits, 1)
