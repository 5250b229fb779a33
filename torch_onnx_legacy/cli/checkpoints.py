"""Loads a checkpoint into a model, without running any code of the checkpoint's."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.pipeline.weightless import checkpoints
from torch_onnx_legacy.pipeline.weightless.matching import pairs_by_prefix

_CONTAINERS = ("state_dict", "model", "model_state_dict", "module", "net")
_MOST_NAMES = 20


def load_weights(model: Any, path: str) -> str | None:
    """Returns a warning if the checkpoint has entries that the model has not."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError("--weights needs a model that is a module, and this one is a function.")
    state = model.state_dict(keep_vars=True)
    candidates = list(_state_dicts(checkpoints.load(path)))
    if not candidates:
        raise InvalidArgumentError(f"{path!r} holds no state_dict, neither bare nor under 'state_dict' or 'model'.")
    saved, keys = max(((saved, _keys_for(state, saved)) for saved in candidates), key=lambda pair: len(pair[1]))
    # safetensors keeps one name for weights that are tied.
    key_of = {id(state[name]): key for name, key in keys.items() if isinstance(state[name], torch.Tensor)}
    keys = {name: key_of[id(value)] for name, value in state.items() if id(value) in key_of} | keys
    missing = [repr(name) for name in state if name not in keys and not name.endswith("num_batches_tracked")]
    misshapen = [text for name, key in keys.items() if (text := _misfit(name, state[name], saved[key]))]
    used = set(keys.values())
    unused = _listing(
        "unused", [repr(key) for key, value in saved.items() if key not in used and torch.is_tensor(value)]
    )
    if missing or misshapen:
        parts = filter(None, (_listing("missing", missing), _listing("misshapen", misshapen), unused))
        raise InvalidArgumentError(f"{path!r} does not fit the model. {' '.join(parts)}")
    is_meta = any(getattr(value, "is_meta", False) for value in state.values())
    state.update({name: saved[key] for name, key in keys.items()})
    model.load_state_dict(state, assign=is_meta)
    return unused and f"{path!r} has weights that the model has not. {unused}"


def _state_dicts(saved: Any, depth: int = 3) -> Iterator[Mapping[Any, Any]]:
    if isinstance(saved, Mapping) and depth:
        if any(isinstance(value, torch.Tensor) for value in saved.values()):
            yield saved
        for key in _CONTAINERS:
            yield from _state_dicts(saved.get(key), depth - 1)


def _keys_for(state: Mapping[str, Any], saved: Mapping[Any, Any]) -> dict[str, str]:
    """The checkpoint's key for each of the model's names that it has. Either may come from a `DataParallel`."""
    ways = pairs_by_prefix(state, (key for key in saved if isinstance(key, str)))
    allowed = [pairs for prefixes, pairs in ways.items() if not "".join(prefixes).replace("module.", "")]
    return {name: key for pairs in reversed(allowed) for name, key in pairs}


def _misfit(name: str, wanted: Any, saved: Any) -> str | None:
    if not isinstance(wanted, torch.Tensor) or torch.nn.parameter.is_lazy(wanted):
        return None
    if not isinstance(saved, torch.Tensor):
        return f"{name!r} is a {type(saved).__name__}"
    if saved.shape != wanted.shape and wanted.numel():  # An observer's empty buffers take any size.
        return f"{name!r} is {list(saved.shape)} and not {list(wanted.shape)}"
    return None


def _listing(what: str, items: list[str]) -> str | None:
    more = f" and {len(items) - _MOST_NAMES} more" if len(items) > _MOST_NAMES else ""
    return f"{len(items)} {what}: {', '.join(items[:_MOST_NAMES])}{more}." if items else None
