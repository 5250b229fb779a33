"""Tells what an exported file needs of a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch_onnx_legacy.pipeline.blueprint import Blueprint, File
from torch_onnx_legacy.pipeline.weightless.checkpoints import Source
from torch_onnx_legacy.pipeline.weightless.matching import Load, Wanted, match
from torch_onnx_legacy.source.dead_code import read_by_python
from torch_onnx_legacy.tensors.weights import model_weights


def loads_for(
    blueprint: Blueprint, file: File, sources: Sequence[Source], earlier: Mapping[str, Load]
) -> dict[str, Load]:
    """What loads each of the model's tensors, by its name. What `earlier` has, the sources may leave out."""
    graph, weights = blueprint.captured.graph, model_weights(file.weights.values())
    stored = {entry.name: entry for entry in graph.stored.values() if entry.name}
    # A fake quantizer's scale is a constant, although the `state_dict` has it.
    built_in = {name for name, entry in stored.items() if not entry.is_weight}
    built_in.update(file.built_in, filter(None, (graph.stored[var].name for var in read_by_python(graph))))
    wanted = {
        name: Wanted(names, entry.tensor, is_required=False, is_built_in=True)
        for name, entry in stored.items()
        if name in built_in and (names := blueprint.captured.state_names.get(name))
    }
    is_weightless = any(weight.tensor.is_meta for weight in weights)
    for weight in weights:
        name, entry = weight.state_name, stored.get(weight.state_name)
        # Beside absent parameters a real one has been loaded, but a real buffer may still have its first values.
        is_loaded = name in earlier or (is_weightless and not weight.is_absent and not (entry and entry.is_buffer))
        wanted[name] = Wanted(
            blueprint.names_of(name),
            entry.tensor if entry else weight.tensor,
            is_required=not is_loaded,
            is_saved=bool(blueprint.captured.state_names.get(name, True)),
            is_built_in=name in built_in,
        )
    repeated = {name: load for name, load in _as_the_loader_did(blueprint, sources).items() if name in wanted}
    wanted = {name: weight for name, weight in wanted.items() if name not in repeated}
    return {
        **earlier,
        **repeated,
        **match(sources, wanted, (name for name, names in blueprint.captured.state_names.items() if names)),
    }


def _as_the_loader_did(blueprint: Blueprint, sources: Sequence[Source]) -> dict[str, Load]:
    """If the sources are the files that the model's loader opened, its own renames and conversions count."""
    origins = blueprint.captured.origins.items()
    return {name: origin.load for name, origin in origins if _names(origin.checkpoints()) == _names(sources)}


def _names(sources: Sequence[Source]) -> set[Any]:
    return {os.fspath(source) if isinstance(source, (str, os.PathLike)) else id(source) for source in sources}
