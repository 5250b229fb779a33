"""Every stage of `convert` after the reading, and the program that it returns."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.encoding import files, writer
from torch_onnx_legacy.encoding.reading import read_model
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.importing import containers, edges
from torch_onnx_legacy.importing.reading import Original, read
from torch_onnx_legacy.importing.stored_tensors import StoredTensors
from torch_onnx_legacy.lowering.edges import Edge, InputSpec
from torch_onnx_legacy.lowering.findings import Findings
from torch_onnx_legacy.lowering.walk import Lowered
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.pipeline.assembly import assemble
from torch_onnx_legacy.pipeline.program import Destination, ONNXProgram
from torch_onnx_legacy.pipeline.running import Session, SessionSettings, from_arrays, to_arrays
from torch_onnx_legacy.tensors.weights import Weight


def converted(original: Original, options: Options) -> ir.Model:
    g, inputs, outputs, _ = read(original, options)
    labels = {
        name: {axis: size for axis, size in enumerate(sizes or ()) if isinstance(size, str)}
        for name, sizes in original.input_sizes.items()
    }
    specs = [InputSpec(*pair) for pair in labels.items()]
    lowered = Lowered(specs, [*map(Edge, inputs)], [*map(Edge, outputs)], Findings(options.opset, ""), [], {}, g)  # type: ignore[arg-type]
    model, _ = assemble(lowered, {x.name: {} for x in original.outputs})

    graph, old = model.graph, original.model
    for handle, declared in zip(graph.outputs, original.outputs):
        edges.redeclare(handle, declared, containers.sizes_of(declared.type), original.has_new_shapes)
    defaults = {tensor.name: tensor for tensor in old.graph.initializer}
    for handle, declared in zip(graph.inputs, original.inputs):
        edges.redeclare(handle, declared, original.input_sizes[declared.name])
        if declared.name in defaults:
            handle.const_value = original.tensors.weight(defaults[declared.name])
            graph.add_initializer(handle)
    graph.name, graph.doc_string = old.graph.name or graph.name, old.graph.doc_string or None
    model.domain, model.model_version, model.doc_string = (
        old.domain or None,
        old.model_version or None,
        old.doc_string or None,
    )
    model.metadata_props = {**{entry.key: entry.value for entry in old.metadata_props}, **options.metadata}
    return model


def require_apart(original: Original, destination: Any) -> None:
    """The old model's data may be replaced only together with the old model."""
    if not isinstance(destination, Path) or original.path is None:
        return
    written = [destination] if _same(destination, original.path) else [destination, Path(f"{destination}.data")]
    for path in written:
        if any(_same(path, own) for own in (*original.tensors.data_files, *[original.path] * (path != destination))):
            raise InvalidArgumentError(
                f"Writing {str(destination)!r} could overwrite {str(path)!r}, which the model needs."
            )


def _same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)


class ConvertedProgram(ONNXProgram):
    """A converted model. Weights in external data stay there, and are read when they are needed."""

    def __init__(self, model: ir.Model, original: Original) -> None:
        self._model, self._float_model, self._original = model, model, original
        self._weights = writer.initializers(model)
        self._settings: SessionSettings | None = None
        self.verification = None

    @functools.cached_property
    def model_proto(self) -> onnx.ModelProto:
        return files.as_proto(self._model)

    @property
    def guards(self) -> tuple[()]:
        return ()

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return {}

    def reset_state(self) -> None:
        """A converted model keeps nothing between calls."""

    def apply_weights(self, *sources: Any) -> None:
        raise InvalidArgumentError("A converted model has its file's weights, and takes none from a checkpoint.")

    def save(self, f: Destination, *, external_data: bool | None = None) -> None:  # type: ignore[override]
        """Write the model to a path or a binary file. With `external_data`, or over 2 GB, there is a `<f>.data`."""
        destination, original = files.checked_destination(f, external_data), self._original
        require_apart(original, destination)
        in_place = isinstance(destination, Path) and original.path is not None and _same(destination, original.path)
        if in_place:
            self.precision_report  # noqa: B018  # It needs the old weights.
        files.save(self._model, f, external_data)
        if in_place:  # The old data may be gone, so the weights now come from the new file.
            original.tensors = StoredTensors(destination.absolute())
            for tensor in read_model(destination).graph.initializer:
                self._model.graph.initializers[tensor.name].const_value = original.tensors.weight(tensor)
            self._weights = writer.initializers(self._model)

    def _require_unchanged(self, weights: Iterable[Weight] | None = None) -> None:
        """A weight checks its data file whenever it is read."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model in ONNX Runtime on tensors or arrays, in the inputs' order or by their names.

        The result is a tensor, or a tuple for several outputs. `options=ONNXRuntimeOptions(...)` chooses providers.
        """
        settings = kwargs.pop("options") if isinstance(kwargs.get("options"), SessionSettings) else None
        graph = self._model.graph
        names = [x.name for x in graph.inputs if x.name not in graph.initializers]
        feeds: dict[Any, Any] = dict(zip(names, args))
        is_known = len(args) <= len(names) and set(kwargs) <= {x.name for x in graph.inputs} - set(feeds)
        if not is_known or not set(names) <= {*feeds, *kwargs}:
            raise InvalidArgumentError(f"The program takes the inputs {names}, in this order or by name.")
        if "_session" not in vars(self) or self._settings is not settings:
            self._session, self._settings = Session(self._model, settings=settings), settings
        results = from_arrays(self._session.run_arrays({name: to_arrays(x) for name, x in (feeds | kwargs).items()}))
        return results[0] if len(results) == 1 else tuple(results)
