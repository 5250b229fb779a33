"""The files that a model becomes. Each is a function of named tensors, with an example and its dynamic axes."""

import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.capture.isolation.stand_ins import StandIns
from torch_onnx_legacy.errors import CaptureError, InvalidArgumentError
from torch_onnx_legacy.pretrained.examples import BATCH, LENGTH, Example, Inputs, Sizes, example_for
from torch_onnx_legacy.pretrained.loading import Loaded, library
from torch_onnx_legacy.pretrained.rotary import RotaryTables

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model.onnx"
PAST, PRESENT = "past_key_values", "present"
_NEW_TOKENS, _PAST_TOKENS = 3, 5


class Part(NamedTuple):
    file: str
    function: Any
    """It takes the example's tensors by keyword."""
    example: Example
    output_names: Sequence[str]


def generates(loaded: Loaded) -> bool:
    return not loaded.is_timm and loaded.model.can_generate()


def parts_of(loaded: Loaded, sizes: Sizes) -> list[Part]:
    model = loaded.model
    example = example_for(loaded, sizes)
    if loaded.is_timm:
        return [
            _part(
                MODEL,
                model,
                lambda inputs: [model(inputs["pixel_values"])],
                example,
                ["logits" if model.num_classes else "features"],
            )
        ]
    if not generates(loaded):
        return [_whole(model, example)]
    return _encoder_and_decoder(model, example, sizes) if model.config.is_encoder_decoder else [_decoder(model, sizes)]


def _part(file: str, model: Any, call: Callable[[Inputs], Sequence[Any]], example: Example, outputs: Any) -> Part:
    def forward(_: Any, **tensors: torch.Tensor) -> tuple[Any, ...]:
        return tuple(call(tensors))

    # As a method of the model, it leaves the weights and the nodes their own names.
    return Part(file, types.MethodType(forward, model), example, list(outputs))


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _rehearse(model: Any, inputs: Inputs, **options: Any) -> Any:
    """One call on one row, for the names and sizes of the results. Absent weights count as zeros."""
    try:
        with StandIns(model, []).in_place(), torch.no_grad():
            return model(**{name: x[:1] for name, x in inputs.items()}, return_dict=True, **options)
    except Exception as error:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
        raise CaptureError(
            f"The {type(model).__name__} fails on the example ({shapes}): {type(error).__name__}: {error}\n"
            "If it needs other inputs, load it yourself and call export() with them."
        ) from error


def _whole(model: Any, example: Example) -> Part:
    options = {"use_cache": False} if _takes(model, "use_cache") else {}
    names = [name for name, x in _rehearse(model, example.inputs, **options).items() if torch.is_tensor(x)]

    def call(inputs: Inputs) -> list[torch.Tensor]:
        results = model(**inputs, return_dict=True, **options)
        return [results[name] for name in names]

    return _part(MODEL, model, call, example, names)


def _decoder(model: Any, sizes: Sizes) -> Part:
    from torch_onnx_legacy.pretrained import caches

    example = _new_tokens(sizes, LENGTH)
    ids = example.inputs["input_ids"]
    with (rotary := RotaryTables(model, sizes.cache)).making():
        cache = _cache_in(model, _rehearse(model, {"input_ids": ids}, use_cache=True))
    length = sizes.cache or _PAST_TOKENS + _NEW_TOKENS
    mask = torch.ones(len(ids), length, dtype=torch.int64)
    mask[-1, 0] = 0
    _add(example, sizes, "attention_mask", mask, {1: "total_sequence_length"})
    if _takes(model, "position_ids"):
        _add(
            example, sizes, "position_ids", torch.arange(ids.shape[1]) + torch.full_like(ids, length // 2), {1: LENGTH}
        )
    slots = _add_past(example, sizes, cache, "")

    def call(inputs: Inputs) -> list[torch.Tensor]:
        cache = caches.cache_of(_take_pairs(inputs, slots), inputs.pop("cache_position", None))
        with rotary.in_use():
            return [_logits(model, cache, **inputs), *_flat(caches.pairs_of(cache))]

    return _part(MODEL, model, call, example, ["logits", *_names(PRESENT, slots)])


def _encoder_and_decoder(model: Any, source: Example, sizes: Sizes) -> list[Part]:
    """The encoder's file also computes the keys and values of cross-attention, so that no token repeats that."""
    from torch_onnx_legacy.pretrained import caches

    transformers = library("transformers")
    example = _new_tokens(sizes, "decoder_sequence_length")
    ids = example.inputs["input_ids"]
    results = _rehearse(model, {**source.inputs, "decoder_input_ids": ids}, use_cache=True)
    own, cross = (_cache_in(model, results, f"{kind}_attention_cache") for kind in ("self", "cross"))
    varies = any(axis for axes in source.axes.values() for axis in axes)
    label = "encoder_sequence_length"
    states = _like(results.encoder_last_hidden_state, len(ids))
    _add(example, sizes, "encoder_hidden_states", states, {1: label} if varies else {})
    if (mask := source.inputs.get("attention_mask")) is not None:
        is_same = mask.shape[1] == states.shape[1]  # A sound has more frames than states.
        axes = {1: label if is_same else LENGTH} if 1 in source.axes["attention_mask"] else {}
        _add(example, sizes, "encoder_attention_mask", mask, axes)
    own_slots, cross_slots = _add_past(example, sizes, own, ".decoder"), _slots(cross, ".encoder")
    for name, x in zip(_names(PAST, cross_slots), _flat(caches.pairs_of(cross))):
        _add(example, sizes, name, _like(x, len(ids)), {x.dim() - 2: label} if varies else {})

    def encode(inputs: Inputs) -> list[torch.Tensor]:
        first = torch.zeros(next(iter(inputs.values())).shape[0], 1, dtype=torch.int64)
        results = model(**inputs, decoder_input_ids=first, use_cache=True, return_dict=True)
        cross = _cache_in(model, results, "cross_attention_cache")
        return [results.encoder_last_hidden_state, *_flat(caches.pairs_of(cross))]

    def decode(inputs: Inputs) -> list[torch.Tensor]:
        own = caches.cache_of(_take_pairs(inputs, own_slots), inputs.get("cache_position"))
        cache = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        cache.cross_attention_cache = caches.cache_of(_take_pairs(inputs, cross_slots))
        cache.is_updated = dict.fromkeys(range(len(cross_slots)), True)
        masks = {} if mask is None else {"attention_mask": inputs["encoder_attention_mask"]}
        if sizes.cache:  # BART would make one whose size follows the position.
            masks["decoder_attention_mask"] = torch.ones(len(ids), sizes.cache, dtype=torch.int64)
        logits = _logits(
            model,
            cache,
            decoder_input_ids=inputs["input_ids"],
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(inputs["encoder_hidden_states"]),
            **masks,
        )
        return [logits, *_flat(caches.pairs_of(own))]

    return [
        _part(ENCODER, model, encode, source, ["last_hidden_state", *_names(PRESENT, cross_slots)]),
        _part(DECODER, model, decode, example, ["logits", *_names(PRESENT, own_slots)]),
    ]


def _logits(model: Any, cache: Any, **inputs: Any) -> torch.Tensor:
    keyword = "cache" if _takes(model, "cache") else "past_key_values"
    return model(**inputs, **{keyword: cache}, use_cache=True, return_dict=True).logits


def _cache_in(model: Any, results: Mapping[str, Any], side: str | None = None) -> Any:
    from torch_onnx_legacy.pretrained import caches

    cache = next((x for x in results.values() if isinstance(x, caches.Cache)), None)
    if not caches.holds_keys_and_values(cache := getattr(cache, side, None) if side else cache):
        raise InvalidArgumentError(
            f"A {type(model).__name__} keeps something else between tokens than each layer's keys and values. Load it "
            "yourself, and call export() on one step."
        )
    return cache


def _new_tokens(sizes: Sizes, label: str) -> Example:
    example, shape = Example({}, {}), (sizes.batch or 2, 1 if sizes.cache else _NEW_TOKENS)
    _add(example, sizes, "input_ids", torch.arange(shape[0] * shape[1]).reshape(shape) % 7 + 1, {1: label})
    return example


def _add(example: Example, sizes: Sizes, name: str, x: torch.Tensor, axes: dict[int, str]) -> None:
    example.inputs[name] = x
    example.axes[name] = ({} if sizes.batch else {0: BATCH}) | ({} if sizes.cache else axes)


def _add_past(example: Example, sizes: Sizes, cache: Any, suffix: str) -> list[str]:
    batch, slots = len(example.inputs["input_ids"]), _slots(cache, suffix)
    if sizes.cache:
        example.inputs["cache_position"], example.axes["cache_position"] = torch.tensor([sizes.cache // 2]), {}
    label = "past_decoder_sequence_length" if suffix else "past_sequence_length"
    for name, x in zip(_names(PAST, slots), (x for layer in cache.layers for x in (layer.keys, layer.values))):
        _add(example, sizes, name, _like(x, batch, sizes.cache or _PAST_TOKENS), {x.dim() - 2: label})
    return slots


def _like(x: torch.Tensor, batch: int, length: int | None = None) -> torch.Tensor:
    shape = (batch, *x.shape[1:-2], length or x.shape[-2], x.shape[-1])
    return torch.randn(shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0))


def _slots(cache: Any, suffix: str) -> list[str]:
    """Such as "0.decoder", for `past_key_values.0.decoder.key`."""
    return [f"{index}{suffix}" for index in range(len(cache.layers))]


def _names(prefix: str, slots: Sequence[str]) -> list[str]:
    return [f"{prefix}.{slot}.{kind}" for slot in slots for kind in ("key", "value")]


def _take_pairs(inputs: Inputs, slots: Sequence[str]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(inputs.pop(f"{PAST}.{slot}.key"), inputs.pop(f"{PAST}.{slot}.value")) for slot in slots]


def _flat(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[torch.Tensor]:
    return (x for pair in pairs for x in pair)
