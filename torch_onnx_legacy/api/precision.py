"""The arguments `precision` and `calibration`, which `export` and `convert` share."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy import ir, releases
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.importing.reading import Original
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.observing import Feeds
from torch_onnx_legacy.pipeline.program import ONNXProgram
from torch_onnx_legacy.pipeline.shrinking import Shrinking
from torch_onnx_legacy.precision.weights_only import takes_integer_weights
from torch_onnx_legacy.signature.arguments import Arguments, example_arguments
from torch_onnx_legacy.tensors.absence import is_absent
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, dtype_name
from torch_onnx_legacy.verification.against_original import made_up
from torch_onnx_legacy.verification.lower_precision import verify_smaller
from torch_onnx_legacy.verification.subject import Subject
from torch_onnx_legacy.verification.verifying import Settings

_SUFFIXES = (".npy", ".npz")


def check(options: Options, calibration: Any) -> None:
    """Everything that needs no model."""
    asked = f"precision={options.precision!r}"
    if options.precision is None:
        raise InvalidArgumentError("calibration is for a lower precision. Pass precision='int8' with it.")
    if options.weights_are_inputs or options.functions:
        raise InvalidArgumentError(
            f"{asked} changes the weights, so they must be the main graph's own. It does not go with "
            "export_params=False, keep_initializers_as_inputs or export_modules_as_functions."
        )
    if options.precision.endswith("-weights") and options.target and not takes_integer_weights(options):
        raise InvalidArgumentError(
            f"{options.target.name} stores the weights of float layers in float16, so {asked} would only cost "
            "accuracy. Leave precision out, or pass precision='int8'."
        )
    if options.precision == "int8":
        if calibration is None:
            raise InvalidArgumentError(f"{asked} needs calibration: typical inputs. 'int8-weights' needs none.")
        if schema_at("QuantizeLinear", options.opset) is None or not options.permits("QuantizeLinear"):
            raise InvalidArgumentError(
                f"{asked} needs QuantizeLinear, which this file cannot have. Without a target or avoid_ops, opsets 10 "
                "to 27 have it."
            )
    if isinstance(calibration, (str, os.PathLike)):
        _files(calibration)
    elif calibration is not None and (
        not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__"))
        or isinstance(calibration, (Mapping, bytes, torch.Tensor, np.ndarray))
    ):
        kind = type(calibration).__name__
        raise InvalidArgumentError(
            f"calibration must be a list or other iterable of examples, or a folder, not {kind}."
        )


def apply(program: ONNXProgram, shrinking: Shrinking, verification: Settings | None) -> None:
    program._shrink(shrinking)
    if verification is not None:
        verify_smaller(program, verification)


def for_export(program: ONNXProgram, example: Arguments, calibration: Any) -> Shrinking:
    subject, calling = Subject.of_program(program), program._calling
    argument_of = {name: argument for argument, name in calling.inputs.items()}

    def feeds(item: Any) -> Feeds:
        if isinstance(item, Mapping) and item.keys() == argument_of.keys():
            given = {argument_of[name]: x for name, x in item.items()}
            leaves = [given.get(name, leaf) for name, leaf in zip(example.names, example.leaves)]
            return subject.feeds(example._replace(leaves=leaves))
        if isinstance(item, list) and not any("." in name for name in example.names):
            item = tuple(item)  # As a DataLoader gives the arguments. The model itself takes no list.
        if isinstance(item, torch.Tensor) and len(argument_of) == 1:
            return feeds(dict.fromkeys(argument_of, item))
        item = dict(item) if isinstance(item, Mapping) else item
        return subject.feeds(example_arguments(calling.signature, item, None))

    has_values = not any(map(is_absent, example.leaves))
    guesses = [{name: x.clone() for name, x in subject.feeds(example).items()}] if has_values else []
    graph = subject.model.graph
    next_values = [x.name or "" for x in graph.outputs[len(graph.outputs) - len(calling.state) :]]
    examples = _reader(calibration, feeds, graph)
    return Shrinking(
        program._blueprint.options, examples, lambda: guesses, "the example", dict(zip(calling.state, next_values))
    )


def for_convert(model: ir.Model, original: Original, options: Options, calibration: Any) -> Shrinking:
    names = [x.name for x in original.inputs]

    def feeds(item: Any) -> Feeds:
        given = item if isinstance(item, (tuple, list, Mapping)) else [item]
        if len(given) != len(names) or (isinstance(given, Mapping) and set(given) != set(names)):
            raise InvalidArgumentError(f"The model takes the inputs {names}, in this order or by name.")
        return given if isinstance(given, Mapping) else dict(zip(names, given))

    examples = _reader(calibration, feeds, model.graph)
    return Shrinking(options, examples, lambda: (x for _, x in made_up(original)), "made-up inputs")


def _reader(calibration: Any, feeds: Callable[[Any], Feeds], graph: ir.Graph) -> Callable[[], Iterator[Feeds]] | None:
    inputs = {x.name: x for x in graph.inputs}

    def read() -> Iterator[Feeds]:
        for where, item in calibration_items(calibration):
            with _blaming(where):
                yield {name: _fitted(x, inputs[name]) for name, x in feeds(item).items()}

    return None if calibration is None else read


def calibration_items(calibration: Any) -> Iterator[tuple[str, Any]]:
    """Each example's name for messages, and the example, with tensors for its arrays."""
    index, is_folder = -1, isinstance(calibration, (str, os.PathLike))
    for index, item in enumerate(_files(calibration) if is_folder else calibration):
        with _blaming(where := repr(str(item)) if is_folder else f"calibration[{index}]"):
            tensors = releases.tree_map(_as_tensor, _loaded(item) if is_folder else item)
        yield where, tensors
    if index < 0:
        raise InvalidArgumentError("calibration has no examples, or is an iterator that has been used up.")


@contextlib.contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{where} is no example for this model. {error}") from None


def _files(folder: Any) -> list[Path]:
    if not os.path.isdir(folder):
        raise InvalidArgumentError(f"The calibration folder {os.fspath(folder)!r} is not a folder.")
    paths = [path for path in sorted(Path(folder).glob("[!.]*")) if path.suffix.lower() in _SUFFIXES]
    if not paths:
        raise InvalidArgumentError(f"The calibration folder {os.fspath(folder)!r} has no .npy or .npz file.")
    return paths


def _loaded(path: Path) -> Any:
    """An array, or arrays by name. Those that `np.savez` was given without names are in order."""
    try:
        if isinstance(contents := np.load(path, allow_pickle=False), np.ndarray):
            return contents
        with contents:
            arrays = dict(contents)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        raise InvalidArgumentError("It is not a readable NumPy file of numbers.") from None
    return tuple(arrays.values()) if list(arrays) == [f"arr_{i}" for i in range(len(arrays))] else arrays


def _as_tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.kind not in "biufc":
        raise InvalidArgumentError(f"It has an array of {array.dtype}, and not of numbers.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _fitted(x: Any, declared: ir.Value) -> torch.Tensor:
    """A copy in the input's dtype, since NumPy's defaults are wider. Integers never stand for floats."""
    if (
        not isinstance(x, (torch.Tensor, np.generic, int, float))
        or (dtype := FROM_ONNX.get(declared.dtype or 0)) is None
    ):
        raise InvalidArgumentError(f"Its {declared.name!r} must be a tensor or an array, not {type(x).__name__}.")
    x = torch.as_tensor(x).detach()
    sizes = x.shape if declared.shape is None else declared.shape
    fits = len(sizes) == x.dim() and all(a == b for a, b in zip(sizes, x.shape) if isinstance(a, int))
    if not fits or x.is_floating_point() != dtype.is_floating_point:
        found, wanted = f"{dtype_name(x.dtype)}{list(x.shape)}", f"{dtype_name(dtype)}{list(sizes)}"
        raise InvalidArgumentError(f"Its {declared.name!r} is {found}, and the file takes {wanted}.")
    if x.isnan().any():
        raise InvalidArgumentError(f"Its {declared.name!r} holds NaN.")
    return x.to("cpu", dtype, copy=True)
