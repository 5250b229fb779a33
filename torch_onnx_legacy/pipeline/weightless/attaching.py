"""`save_model_with_external_data`: attaches checkpoints to a graph without weights, a file for each tensor."""

import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from torch_onnx_legacy.encoding import files, reading, weight_inputs, writer
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.pipeline.weightless.checkpoints import Source
from torch_onnx_legacy.pipeline.weightless.matching import Wanted, match
from torch_onnx_legacy.support.progress import progress_bar
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, is_plain
from torch_onnx_legacy.tensors.weights import Weight

_LONGEST_NAME = 120
_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w.-]*(?<!\.)", re.ASCII | re.IGNORECASE)
_INITIALIZERS_ARE_INPUTS_UNTIL = 3  # An IR version.


def save_model_with_external_data(
    basepath: str | os.PathLike[str],
    model_location: str | os.PathLike[str],
    initializer_location: str | os.PathLike[str],
    torch_load_paths: Sequence[Source] | Source,
    onnx_model: onnx.ModelProto | bytes | str | os.PathLike[str],
) -> None:
    """Write `onnx_model` with the weights that it lacks, which are read from checkpoints one at a time.

    Args:
        basepath: The folder to write into. It is made if need be.
        model_location: The model's file, relative to `basepath`.
        initializer_location: The folder for the weights' files, relative to `basepath`.
        torch_load_paths: Checkpoints, in any form that `ONNXProgram.apply_weights` takes.
        onnx_model: A graph that takes its weights as inputs, or whose initializers have no bytes. It is not changed.
    """
    path, folder = _places(basepath, model_location, initializer_location)
    model = _copy(onnx_model)
    wanted = _lacking(model.graph)
    loads = match([torch_load_paths], wanted)
    if not loads:
        raise InvalidArgumentError(f"The checkpoint holds none of the graph's inputs, which are {list(wanted)}.")

    graph, taken = model.graph, {path.name.lower()}
    _remove(graph.initializer, loads)
    if model.ir_version > _INITIALIZERS_ARE_INPUTS_UNTIL:
        _remove(graph.input, loads)
    contents: dict[Path, list[writer.Part]] = {}
    for name, load in loads.items():
        weight = Weight(load, (), wanted[name].tensor.dtype, wanted[name].tensor.shape)
        if weight.byte_count:
            contents[file := folder / _file_name(name, taken)] = [weight]
            graph.initializer.append(writer.external_header(name, weight, file.relative_to(path.parent).as_posix(), 0))
        else:
            graph.initializer.append(writer.header(name, weight))
    contents[path] = [model.SerializeToString()]
    size = sum(map(writer.byte_count, contents.values()))
    with files.as_write_error(repr(str(path))), contextlib.ExitStack() as undo:
        for missing in reversed([parent for parent in (folder, *folder.parents) if not parent.exists()]):
            missing.mkdir()
            undo.callback(missing.rmdir)
        with progress_bar("Writing", size, "B") as advance:
            files.replace_together(contents, advance)
        undo.pop_all()


def _places(basepath: Any, model_location: Any, initializer_location: Any) -> tuple[Path, Path]:
    if not all(isinstance(part, (str, os.PathLike)) for part in (basepath, model_location, initializer_location)):
        raise InvalidArgumentError("basepath, model_location and initializer_location must be paths.")
    base = Path(os.path.abspath(basepath))
    path, folder = (Path(os.path.abspath(base / part)) for part in (model_location, initializer_location))
    if not path.parent.is_relative_to(base) or path.is_dir():
        raise InvalidArgumentError(f"model_location must name a file inside basepath, unlike {model_location!r}.")
    if not folder.is_relative_to(path.parent) or folder.is_relative_to(path):
        raise InvalidArgumentError(
            f"A runtime reads weights only from below the model's own folder, and {initializer_location!r} is not."
        )
    return path, folder


def _copy(model: Any) -> onnx.ModelProto:
    if isinstance(model, (str, os.PathLike)):
        return reading.read_model(model)
    if isinstance(model, bytes):
        return reading.parse_model(model, "onnx_model")
    if not isinstance(model, onnx.ModelProto):
        raise InvalidArgumentError(f"onnx_model must be a ModelProto, its bytes or a path, not {type(model).__name__}.")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _lacking(graph: onnx.GraphProto) -> dict[str, Wanted]:
    """Our own graphs say which inputs are weights. In another's, a name with a dot is taken for a module's."""
    wanted, held = {}, set()
    for tensor in graph.initializer:
        is_bare = {field.name for field, _ in tensor.ListFields()} <= {"name", "dims", "data_type"}
        if is_bare and 0 not in tensor.dims:
            wanted[tensor.name] = Wanted([tensor.name], _like(tensor.dims, tensor.data_type))
        held.add(tensor.name)
    marks = {value.name: weight_inputs.names_in(value.doc_string) for value in graph.input}
    is_ours = any(names is not None for names in marks.values())
    for value in graph.input:
        kind, names = value.type.tensor_type, marks[value.name]
        is_static = is_plain(FROM_ONNX.get(kind.elem_type)) and all(
            size.HasField("dim_value") for size in kind.shape.dim
        )
        if value.name not in held and is_static and (names is not None or not is_ours):
            like = _like([size.dim_value for size in kind.shape.dim], kind.elem_type)
            wanted[value.name] = Wanted(names or [value.name], like, is_ours or "." in value.name)
    return wanted


def _like(sizes: Sequence[int], element_type: Any) -> torch.Tensor:
    return torch.empty(list(sizes), dtype=FROM_ONNX[element_type], device="meta")


def _remove(items: Any, names: Any) -> None:
    for index in reversed(range(len(items))):
        if items[index].name in names:
            del items[index]


def _file_name(name: str, taken: set[str]) -> str:
    """The tensor's name where every file system takes it for one new file in the folder, else one made from it."""
    file = name
    if not _PLAIN_NAME.fullmatch(name) or len(name) > _LONGEST_NAME or name.lower() in taken:
        digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        file = f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:_LONGEST_NAME]}-{digest}"
    taken.add(file.lower())
    return file
