"""Example inputs, from a model's own preprocessors, or else from its configuration."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.pretrained.loading import Loaded

Inputs = dict[str, torch.Tensor]
BATCH, LENGTH = "batch_size", "sequence_length"
_TEXTS = (
    "The capital of France is Paris, and the capital of Italy is ",
    "Once upon a time there was a small robot who wanted to ",
)
_TOKENS = 8
_PADDING = 3


class Example(NamedTuple):
    inputs: Inputs
    axes: dict[str, dict[int, str]]
    """The dynamic ones."""


class Sizes(NamedTuple):
    """What the user has fixed."""

    batch: int | None = None
    length: int | None = None
    cache: int | None = None


def example_for(loaded: Loaded, sizes: Sizes) -> Example:
    """An axis is dynamic if the preprocessor's result changes along it, for a longer text or sound or another image."""
    model, batch = loaded.model, sizes.batch or 2
    if loaded.is_timm:
        image = torch.randn(batch, *model.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
        return Example({"pixel_values": image}, {"pixel_values": {} if sizes.batch else {0: BATCH}})
    example, parameters = Example({}, {}), inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    makers = [maker for name, maker in _MAKERS.items() if name == main]
    if not model.can_generate():  # CLIP takes both a text and an image.
        makers += [maker for name, maker in _MAKERS.items() if name != main and name in parameters]
    for maker in makers:
        inputs, other = (maker(loaded, batch, sizes.length, is_other) for is_other in (False, True))
        prefix = f"{maker.__name__[1:]}_" if example.inputs else ""
        for name in (name for name in parameters if name in inputs and name not in example.inputs):
            example.inputs[name] = x = inputs[name]
            varying = [axis for axis in range(1, x.dim()) if x.shape[axis] != other[name].shape[axis]]
            labels = {axis: ("height", "width")[axis - x.dim()] if maker is _image else LENGTH for axis in varying}
            labels |= {} if sizes.batch else {0: BATCH}
            example.axes[name] = {axis: prefix + label for axis, label in labels.items()}
    if main not in example.inputs:
        raise InvalidArgumentError(
            f"A {type(model).__name__} takes {main!r}, and neither its preprocessors nor its configuration give an "
            "example of that. Load the model yourself, and call export() with one."
        )
    if "decoder_input_ids" in parameters and model.base_model is model and not model.can_generate():  # No head.
        example.inputs["decoder_input_ids"] = torch.arange(sizes.length or 3).remainder(3).repeat(batch, 1)
        example.axes["decoder_input_ids"] = {} if sizes.length else {1: "decoder_sequence_length"}
        example.axes["decoder_input_ids"] |= {} if sizes.batch else {0: BATCH}
    return example


def padded(inputs: Inputs, loaded: Loaded, on_left: bool) -> Inputs:
    """The same texts, with the last one shorter. A sound or an image stays as it is."""
    if "input_ids" not in inputs or inputs["input_ids"].shape[1] <= _PADDING:
        return inputs
    ids, mask = inputs["input_ids"].clone(), torch.ones_like(inputs["input_ids"])
    mask[-1, -_PADDING:], ids[-1, -_PADDING:] = 0, pad_token(loaded)
    if on_left:
        ids[-1], mask[-1] = ids[-1].roll(_PADDING), mask[-1].roll(_PADDING)
    return {**inputs, "input_ids": ids, "attention_mask": mask}


def pad_token(loaded: Loaded) -> int:
    token = getattr(loaded.model.config.get_text_config(), "pad_token_id", None)
    return token if isinstance(token, int) and token >= 0 else 0


def _text(loaded: Loaded, batch: int, fixed_length: int | None, is_other: bool) -> Inputs:
    length = fixed_length or _TOKENS + is_other
    if (tokenizer := loaded.preprocessor("PreTrainedTokenizerBase")) is not None:
        rows = [tokenizer(_TEXTS[row % 2] * length, truncation=True, max_length=length) for row in range(batch)]
        return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    words = loaded.model.config.get_text_config().vocab_size
    ids = torch.randint(words, (batch, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _image(loaded: Loaded, batch: int, fixed_length: int | None, is_other: bool) -> Inputs:
    random = np.random.default_rng(0)
    if (processor := loaded.preprocessor("ImageProcessingMixin")) is not None:
        images = random.integers(256, size=(batch, *((320, 256) if is_other else (224, 288)), 3), dtype=np.uint8)
        return _tensors(processor(list(images), return_tensors="pt"))
    config = getattr(loaded.model.config, "vision_config", None) or getattr(loaded.model.config, "encoder", None)
    config = config or loaded.model.config
    size = np.broadcast_to(getattr(config, "image_size", 224), 2)
    return {"pixel_values": _noise(batch, getattr(config, "num_channels", 3), *size.tolist())}


def _sound(loaded: Loaded, batch: int, fixed_length: int | None, is_other: bool) -> Inputs:
    samples, config = fixed_length or 16000 * (1 + is_other), loaded.model.config
    if (extractor := loaded.preprocessor("SequenceFeatureExtractor")) is not None:
        sounds = list(_noise(batch, samples).numpy() / 10)
        return _tensors(extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt"))
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {"input_features": _noise(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    return {"input_values": _noise(batch, samples)}


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _tensors(results: Any) -> Inputs:
    return {name: x for name, x in results.items() if torch.is_tensor(x)}


_MAKERS: dict[str, Callable[[Loaded, int, int | None, bool], Inputs]] = {
    "input_ids": _text,
    "pixel_values": _image,
    "input_features": _sound,
    "input_values": _sound,
}
