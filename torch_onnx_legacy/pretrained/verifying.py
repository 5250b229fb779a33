"""Compares the tokens that the files generate with those of `model.generate`."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.errors import InvalidArgumentError, RunError
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pretrained.examples import Inputs, Sizes, example_for, pad_token, padded
from torch_onnx_legacy.pretrained.generating import Generation, start_token
from torch_onnx_legacy.pretrained.loading import Loaded, library
from torch_onnx_legacy.pretrained.parts import Part
from torch_onnx_legacy.support.verification_report import Check, VerificationReport
from torch_onnx_legacy.tensors.comparison import Tolerance, compare
from torch_onnx_legacy.verification.verifying import Settings

TOKENS = 32
_OF_LARGEST = 1e-4  # Logits cancel, so rounding is a share of the largest and not of each.


class _Trial(NamedTuple):
    name: str
    inputs: Inputs
    prompt: torch.Tensor
    tokens: torch.Tensor
    logits: torch.Tensor
    """Those that `model.generate` picked the tokens from."""


def verify_generation(
    loaded: Loaded,
    parts: Sequence[Part],
    programs: Mapping[str, ONNXProgram],
    folder: Path,
    sizes: Sizes,
    settings: Settings,
) -> VerificationReport:
    """Under `precision=` the float model must match. The file must run, and is judged only by a tolerance given."""
    runtime, tolerance = settings.runtime, settings.tolerance
    is_given = tolerance.rtol is not None or tolerance.atol is not None
    if not is_given and tolerance.of_largest is None:
        tolerance = tolerance._replace(of_largest=_OF_LARGEST)
    trials = [_reference(loaded, name, inputs, sizes) for name, inputs in _prompts(loaded, sizes, settings)]

    def logits_of(models: Mapping[str, Any]) -> list[torch.Tensor]:
        """Each step is fed the model's token. So where all agree, the files have generated them by themselves."""
        with runtime.for_many_runs():
            sessions = {file: runtime.load(model, optimize=True) for file, model in models.items()}

            def run(part: Part, inputs: Inputs) -> list[torch.Tensor]:
                used = {x.name for x in programs[part.file]._model.graph.inputs}
                return sessions[part.file].run({name: x for name, x in inputs.items() if name in used})

            each = Generation(parts, run, sizes.cache)
            return [
                torch.stack([each.start(x.inputs, x.prompt), *map(each.feed, x.tokens.split(1, 1)[:-1])], 1)
                for x in trials
            ]

    try:
        results = logits_of({file: folder / file for file in programs})
        if all(program._shrinking is None for program in programs.values()):
            return _report([_check(*pair, tolerance) for pair in zip(trials, results)], settings)
        floats = logits_of({file: program._float_model for file, program in programs.items()})
    except RunError as error:
        return _report([Check("generation", None, "failed", str(error))], settings)
    checks = [_check(*pair, tolerance) for pair in zip(trials, floats)]
    checks += [
        _check(trial._replace(name=f"{trial.name}, in the smaller file"), logits, tolerance)
        for trial, logits in zip(trials, results)
        if is_given or not logits.isfinite().all()
    ]
    notes = tuple(
        f"In the smaller file, after {x.name}, {_agreement(x, logits)}." for x, logits in zip(trials, results)
    )
    return dataclasses.replace(_report(checks, settings), subject="The float model", notes=notes)


def _report(checks: Sequence[Check], settings: Settings) -> VerificationReport:
    return settings.report(checks, [str(check) for check in checks if check.status == "not verified"])


def _prompts(loaded: Loaded, sizes: Sizes, settings: Settings) -> Iterator[tuple[str, Inputs]]:
    is_decoder = not loaded.model.config.is_encoder_decoder
    if is_decoder and sizes.cache:
        sizes = sizes._replace(length=max(1, min(8, sizes.cache // 2)))
    yield "a prompt" if is_decoder else "an input", example_for(loaded, sizes._replace(batch=sizes.batch or 1)).inputs
    batch = example_for(loaded, sizes._replace(batch=sizes.batch or 3)).inputs
    if "input_ids" in batch:
        yield f"a {'left-' * is_decoder}padded batch", padded(batch, loaded, on_left=is_decoder)
    elif not sizes.batch:
        yield "a batch", batch
    for index, inputs in enumerate(settings.inputs):
        if not isinstance(inputs, Mapping) or not torch.is_tensor(inputs.get(main := loaded.model.main_input_name)):
            raise InvalidArgumentError(f"verify's inputs[{index}] must be a dict of tensors, as model.generate takes.")
        mask = {"attention_mask": torch.ones_like(inputs[main])} if main == "input_ids" else {}
        yield f"inputs[{index}]", {**mask, **inputs}


def _check(trial: _Trial, logits: torch.Tensor, tolerance: Tolerance) -> Check:
    problem, error = compare(trial.logits, logits, tolerance, lambda: None)
    if problem is not None:
        return Check(trial.name, "logits", "failed", f"{_agreement(trial, logits)}, and {problem}", error)
    if not torch.equal(logits.argmax(-1), trial.tokens):
        return Check(trial.name, "logits", "not verified", f"{_agreement(trial, logits)}; the rest are near ties")
    return Check(f"{trial.tokens.shape[1]} greedy tokens after {trial.name}", None, "passed", max_error=error)


def _agreement(trial: _Trial, logits: torch.Tensor) -> str:
    count = int((logits.argmax(-1) == trial.tokens).sum())
    return f"{count} of {trial.tokens.numel()} greedy tokens are those of model.generate"


def longest(loaded: Loaded) -> int | None:
    """How many tokens the decoder has positions for."""
    config = loaded.model.config.get_text_config(decoder=True)
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)


def _reference(loaded: Loaded, name: str, inputs: Inputs, sizes: Sizes) -> _Trial:
    """No penalty applies, and no token ends the text."""
    model, transformers = loaded.model, library("transformers")
    taken = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] - 1
    count = min(TOKENS, (sizes.cache or longest(loaded) or sys.maxsize) - taken)
    plain = transformers.GenerationConfig(
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=pad_token(loaded),
        decoder_start_token_id=start_token(loaded),
        return_dict_in_generate=True,
        output_logits=True,
    )
    with contextlib.ExitStack() as undo:
        set_attribute(undo, model, "generation_config", plain)  # Its own would fill in what `plain` leaves open.
        results = transformers.GenerationMixin.generate(model, **inputs)  # Whisper's own would cut up and retry.
    return _Trial(
        name, inputs, results.sequences[:, :-count], results.sequences[:, -count:], torch.stack(results.logits, 1)
    )
