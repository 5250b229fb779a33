"""Finds a model on the Hub or in a folder, and loads it with its own library. No code of the repository's runs."""

import contextlib
import dataclasses
import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.libraries.transformers import avoid_hub_kernels
from torch_onnx_legacy.errors import InvalidArgumentError, UnsatisfiedDependencyError
from torch_onnx_legacy.pipeline.weightless.fake_mode import enable_fake_mode
from torch_onnx_legacy.tensors.absence import is_absent
from torch_onnx_legacy.tensors.origins import origin_of

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "spiece.model")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclasses.dataclass
class Loaded:
    model: Any
    checkpoints: Sequence[Any] = ()
    """Where its weights are, if it has been built without them."""
    processor: Any = None
    """A tokenizer, an image processor or a feature extractor, or a processor that holds several."""
    is_timm: bool = False
    missing: frozenset[str] = frozenset()
    """The weights that the checkpoint lacks, and that the library has made up."""

    def preprocessor(self, kind: str) -> Any:
        """The one of that class of transformers', or None."""
        parts = () if self.processor is None else (self.processor, *vars(self.processor).values())
        return next((part for part in parts if isinstance(part, getattr(library("transformers"), kind))), None)

    def save_settings(self, folder: Path) -> None:
        if self.is_timm:
            importlib.import_module("timm.models._hub").save_config_for_hf(self.model, folder / "config.json")
            return
        extractors = (self.preprocessor(kind) for kind in ("ImageProcessingMixin", "SequenceFeatureExtractor"))
        for part in (self.model.config, self.processor, *extractors):  # Other tools want an extractor's own file.
            if part is not None:
                part.save_pretrained(folder)
        if self.model.can_generate():  # `save_pretrained` rejects some published ones.
            self.model.generation_config.to_json_file(folder / "generation_config.json")


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsatisfiedDependencyError(name, f"This model needs {name}: pip install {name}.") from error


def load(name: str, with_weights: bool, is_static: bool) -> Loaded:
    """In float32 and in evaluation mode."""
    config = _config(name)
    is_timm = "model_type" not in config and "architecture" in config
    version = library("timm" if is_timm else "transformers").__version__
    if not is_timm:
        releases.require_transformers(version)
    with contextlib.ExitStack() as undo:
        avoid_hub_kernels(undo)
        try:
            kind = None if is_timm else _class(name, config)
            # A quantizer computes from the weights as it loads them.
            is_real = with_weights or "quantization_config" in config
            with contextlib.nullcontext() if is_real else enable_fake_mode() as context:
                model, missing = (
                    (_timm_model(name), frozenset[str]()) if is_timm else _transformers_model(name, kind, is_static)
                )
            processor = None if is_timm else _processor(name)
        except (InvalidArgumentError, UnsatisfiedDependencyError):
            raise
        except Exception as error:
            raise InvalidArgumentError(f"Could not load {name!r}: {type(error).__name__}: {error}") from error
    absent = [x for key, x in model.state_dict(keep_vars=True).items() if key not in missing and is_absent(x)]
    if not is_real and not all(map(origin_of, absent)):  # The model computes a weight itself, as Marian its sinusoids.
        return load(name, True, is_static)
    return Loaded(model.eval(), context.state_dict_paths if context else (), processor, is_timm, missing)


def _file(name: str, file: str) -> str | None:
    if os.path.isdir(name):
        return path if os.path.isfile(path := os.path.join(name, file)) else None
    hub = library("huggingface_hub")
    try:
        return hub.hf_hub_download(name, file)
    except hub.errors.EntryNotFoundError:
        return None


def _config(name: str) -> dict[str, Any]:
    try:
        path = _file(name, "config.json")
    except (OSError, ValueError) as error:
        why = str(error).strip().partition("\n")[0]
        raise InvalidArgumentError(f"{name!r} is no folder, and no model that the Hub gives: {why}") from error
    if path is None:
        where = "The folder" if os.path.isdir(name) else "There is no such folder, and on the Hub"
        raise InvalidArgumentError(f"{where} {name!r} has no config.json, as a model of transformers or timm does.")
    with contextlib.suppress(ValueError):
        if isinstance(config := json.loads(Path(path).read_bytes()), dict):
            return config
    raise InvalidArgumentError(f"The config.json of {name!r} is no JSON object.")


def _class(name: str, config: dict[str, Any]) -> Any:
    transformers = library("transformers")
    wanted = (config.get("architectures") or ["AutoModel"])[0]
    kind = getattr(transformers, wanted, None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if config.get("model_type") in transformers.CONFIG_MAPPING and (is_model or wanted == "AutoModel"):
        return kind
    raise InvalidArgumentError(
        f"transformers {transformers.__version__} has no {wanted!r} of the type {config.get('model_type')!r}, and a "
        f"repository's own code is never run. If you trust {name!r}, load the model yourself and call export()."
    )


def _transformers_model(name: str, kind: Any, is_static: bool) -> tuple[Any, frozenset[str]]:
    # Naming both implementations overrides a config that names kernels on the Hub, which are code.
    model, loading = kind.from_pretrained(
        name,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="batched_mm"
        if is_static
        else "eager",  # How many tokens an expert gets is no static size.
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    return model, frozenset(loading["missing_keys"])


def _timm_model(name: str) -> Any:
    return library("timm").create_model(f"{'local-dir' if os.path.isdir(name) else 'hf-hub'}:{name}", pretrained=True)


def _processor(name: str) -> Any:
    """Only what has files, since transformers makes up an empty tokenizer for a model without one."""
    transformers = library("transformers")
    has_text, has_other = (any(_file(name, file) for file in files) for files in (_TOKENIZER_FILES, _PROCESSOR_FILES))
    loader = transformers.AutoProcessor if has_other else transformers.AutoTokenizer
    return loader.from_pretrained(name, trust_remote_code=False) if has_text or has_other else None
