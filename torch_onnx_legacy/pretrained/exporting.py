"""`export_pretrained`: from a model's name to a folder of files."""

import contextlib
import dataclasses
import inspect
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch_onnx_legacy import releases
from torch_onnx_legacy.api.exporting import export
from torch_onnx_legacy.capture.libraries.transformers import takes_fixed_cache
from torch_onnx_legacy.encoding.files import as_write_error
from torch_onnx_legacy.errors import ExportError, ExportWarning, InvalidArgumentError, VerificationError
from torch_onnx_legacy.options.settings import checked_opset, checked_target
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pretrained.calibrating import examples_by_file
from torch_onnx_legacy.pretrained.examples import Sizes
from torch_onnx_legacy.pretrained.loading import Loaded, load
from torch_onnx_legacy.pretrained.parts import Part, generates, parts_of
from torch_onnx_legacy.pretrained.verifying import longest, verify_generation
from torch_onnx_legacy.source.location import users_stack_level
from torch_onnx_legacy.support.verification_report import VerificationReport
from torch_onnx_legacy.tensors.absence import LOAD_FIRST
from torch_onnx_legacy.tensors.weights import model_weights
from torch_onnx_legacy.verification import sarif
from torch_onnx_legacy.verification.during_export import checked_settings
from torch_onnx_legacy.verification.verifying import Settings

_FROM_THE_MODEL = ("model", "args", "kwargs", "f", "input_names", "dynamic_axes", "dynamic_shapes")


@dataclasses.dataclass(frozen=True)
class PretrainedExport:
    """What `export_pretrained` has written."""

    folder: Path
    programs: Mapping[str, ONNXProgram]
    """By the name of its file. Each takes that file's inputs by keyword."""
    verification: VerificationReport | None
    """The report of `verify=True`, and None without it."""


def export_pretrained(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    cache_length: int | None = None,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    verify: bool | Mapping[str, Any] = False,
    **options: Any,
) -> PretrainedExport:
    """Export a model of transformers or timm, with its configuration and preprocessors. No code of its repository runs.

    Args:
        name: The model's folder, or its name on the Hugging Face Hub.
        folder: Where to write. It is made if need be, and stays as it was if anything fails.
        cache_length: Gives a model that generates a cache of this many tokens, and wholly static shapes.
        batch_size: Fixes the batch. The default is dynamic, or 1 with `cache_length`.
        sequence_length: Fixes an encoder's input, in tokens or samples. The default is dynamic, or `cache_length`.
        verify: As for `export`. The files of a model that generates must give the tokens of `model.generate`.
        options: Those of `export`, such as `opset_version` and `target`.
    """
    name, folder = _checked_paths(name, folder)
    _check_options(options)
    sizes = Sizes(batch_size, sequence_length, cache_length)
    for option, size in zip(("batch_size", "sequence_length", "cache_length"), sizes):
        if size is not None and (type(size) is not int or size < 1):
            raise InvalidArgumentError(f"{option} must be a positive integer, not {size!r}.")
    settings = checked_settings(verify, False, target := checked_target(options.get("target")))
    checked_opset(options.get("opset_version"), target)
    if target and target.static_shapes:
        sizes = sizes._replace(batch=batch_size or 1)
    with sarif.reporting(options.pop("report", None), None), releases.naming_what_is_gone(), _staged(folder) as stage:
        is_static = cache_length is not None
        if settings is None and not options.get("op_level_debug") and options.get("calibration") is None:
            try:
                return PretrainedExport(
                    folder, *_write(load(name, False, is_static), stage, sizes, False, None, options)
                )
            except ExportError as error:
                if LOAD_FIRST not in str(error):  # Otherwise the model's code reads its weights' values.
                    raise
        return PretrainedExport(folder, *_write(load(name, True, is_static), stage, sizes, verify, settings, options))


def _write(
    loaded: Loaded, stage: Path, sizes: Sizes, verify: Any, settings: Settings | None, options: dict[str, Any]
) -> tuple[dict[str, ONNXProgram], VerificationReport | None]:
    sizes = _completed(sizes, loaded, options)
    loaded.save_settings(stage)  # Now, since a tokenizer would save the truncation of its last call.
    parts = parts_of(loaded, sizes)
    own: dict[str, dict[str, Any]] = {part.file: {} if generates(loaded) else {"verify": verify} for part in parts}
    if generates(loaded) and options.get("calibration") is not None:
        found = examples_by_file(loaded, parts, sizes.cache, options["calibration"])
        own = {file: {"calibration": examples} for file, examples in found.items()}
    programs = {part.file: _export(part, loaded, stage, options | own[part.file]) for part in parts}
    if settings is not None and generates(loaded):
        return programs, _required(verify_generation(loaded, parts, programs, stage, sizes, settings))
    return programs, programs[parts[0].file].verification


def _checked_paths(name: Any, folder: Any) -> tuple[str, Path]:
    for option, path in (("name", name), ("folder", folder)):
        if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fspath(path):
            raise InvalidArgumentError(f"{option} must be a string or a path, not {path!r}.")
    if os.path.realpath(name) == os.path.realpath(folder):
        raise InvalidArgumentError(f"Writing into {os.fspath(folder)!r} would overwrite the model's own files.")
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InvalidArgumentError(f"A model by name becomes a folder, but {os.fspath(folder)!r} is a file.")
    return os.fspath(name), Path(folder)


def _check_options(options: Mapping[str, Any]) -> None:
    for option in options:
        if option in _FROM_THE_MODEL:
            raise InvalidArgumentError(f"{option} comes from the model. To choose it, load that and call export().")
        if option not in inspect.signature(export).parameters:
            raise InvalidArgumentError(f"export_pretrained has no option {option!r}.")


def _completed(sizes: Sizes, loaded: Loaded, options: Mapping[str, Any]) -> Sizes:
    """Checks what depends on the kind of model, and gives a fixed cache its other sizes."""
    kind = type(loaded.model).__name__
    if not generates(loaded):
        if sizes.cache:
            raise InvalidArgumentError(f"A {kind} has no cache. For static shapes, fix batch_size and sequence_length.")
        return sizes
    if chosen := [option for option in ("outputs", "output_names") if options.get(option)]:
        raise InvalidArgumentError(f"{chosen[0]} does not apply to a {kind}, whose files have a cache's outputs.")
    has_encoder = loaded.model.config.is_encoder_decoder
    if sizes.length and not has_encoder:
        raise InvalidArgumentError(
            f"sequence_length fixes an encoder's input, and a {kind} has none. Use cache_length."
        )
    if not has_encoder and loaded.model.config.get_text_config() is not loaded.model.config:
        message = f"The file takes text alone, and none of the images or sounds that a {kind} may take."
        warnings.warn(message, ExportWarning, stacklevel=users_stack_level())
    if not sizes.cache:
        return sizes
    if not takes_fixed_cache(loaded.model):
        raise InvalidArgumentError(f"transformers has no fixed cache for a {kind}. Leave cache_length out.")
    if (limit := longest(loaded)) and sizes.cache > limit:
        raise InvalidArgumentError(f"cache_length is {sizes.cache}, and this model has positions for {limit} tokens.")
    takes_text = has_encoder and loaded.model.main_input_name == "input_ids"
    return Sizes(
        sizes.batch or 1, sizes.length or (sizes.cache if takes_text else 16000 if has_encoder else None), sizes.cache
    )


def _export(part: Part, loaded: Loaded, folder: Path, options: Mapping[str, Any]) -> ONNXProgram:
    inputs, axes = part.example
    if (target := checked_target(options.get("target"))) and target.static_shapes and any(axes.values()):
        option = "cache_length" if generates(loaded) else "sequence_length"
        raise InvalidArgumentError(
            f"{target.name} takes only static shapes. Pass {option}, or --{option.replace('_', '-')}."
        )
    own: dict[str, Any] = {
        "keep_unused_inputs": False,
        "output_names": None if options.get("outputs") else part.output_names,
    }
    own |= {option: value for option, value in options.items() if value is not None}
    program = export(part.function, kwargs=inputs, dynamic_axes=axes, **own)
    if random := sorted(
        loaded.missing & {weight.state_name for weight in model_weights(program._file.weights.values())}
    ):
        raise InvalidArgumentError(
            f"The checkpoint lacks {len(random)} of the weights of a {type(loaded.model).__name__}, which would be "
            f"random: {', '.join(random[:8])}."
        )
    if loaded.checkpoints:
        program.apply_weights(*loaded.checkpoints)
    program.save(folder / part.file, external_data=options.get("external_data"))
    return program


def _required(report: VerificationReport) -> VerificationReport:
    if report.mismatches:
        raise VerificationError(f"{report}\nPass op_level_debug=True to find the operator.", report)
    if report.gaps:
        warnings.warn(str(report), ExportWarning, stacklevel=users_stack_level())
    return report


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same file system, whose files move into `folder` if all goes well."""
    with as_write_error(repr(str(folder))):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        scratch = tempfile.TemporaryDirectory(prefix=".", suffix=".tmp", dir=nearest)
    with scratch as stage:
        yield Path(stage).absolute()
        with as_write_error(repr(str(folder))):
            files = [file for file in Path(stage).rglob("*") if file.is_file()]
            places = {file: folder / file.relative_to(stage) for file in files}
            if taken := [place for place in places.values() if place.is_dir()]:
                raise IsADirectoryError(f"{taken[0].name!r} in it is a folder")
            for file, place in places.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
