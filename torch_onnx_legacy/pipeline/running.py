"""Runs an exported model in ONNX Runtime on the original model's arguments."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.encoding import files, writer
from torch_onnx_legacy.errors import Guard, RunError, UnsatisfiedDependencyError
from torch_onnx_legacy.pipeline.calling import Calling
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.tensors.dtypes import TO_ONNX
from torch_onnx_legacy.tensors.edges import from_edge
from torch_onnx_legacy.tensors.weights import Weight

_LARGE = 1 << 20  # Elements. Such an input is lent to the runtime, and not copied.


def installed_runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        message = "Running a model needs ONNX Runtime: pip install onnxruntime."
        raise UnsatisfiedDependencyError("onnxruntime", message) from error
    return onnxruntime


@dataclasses.dataclass(frozen=True, eq=False)
class SessionSettings:
    session_options: Any = None
    execution_providers: Sequence[Any] | None = None
    """In order of preference. The default is the CPU's."""
    execution_provider_options: Sequence[dict[Any, Any]] | None = None


class Session:
    """A model or a file, loaded into this process's ONNX Runtime."""

    def __init__(
        self, model: ir.Model | Path | bytes, optimize: bool = True, settings: SessionSettings | None = None
    ) -> None:
        self._runtime = runtime = installed_runtime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Torch needs the cores in between.
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings = settings or SessionSettings()
        providers = list(settings.execution_providers or ["CPUExecutionProvider"])
        for name in (provider if isinstance(provider, str) else provider[0] for provider in providers):
            if name not in (available := runtime.get_available_providers()):  # It would fall back on the CPU.
                raise UnsatisfiedDependencyError(name, f"This ONNX Runtime has no {name}. It has {available}.")
        source = self._loadable(model)
        try:
            self._session = runtime.InferenceSession(
                source,
                settings.session_options or options,
                providers=providers,
                provider_options=settings.execution_provider_options or None,
            )
        except Exception as error:
            raise RunError(f"ONNX Runtime could not load the model: {error}") from error

    def _loadable(self, model: ir.Model | Path | bytes) -> bytes | str:
        if isinstance(model, (Path, bytes)):
            return os.fspath(model)
        if (encoding := writer.Encoding(model)).size <= writer.LARGEST_MESSAGE:
            return b"".join(writer.blocks(encoding.parts))
        self._folder = tempfile.TemporaryDirectory()  # The session may map the data file, so it stays.
        files.save(model, path := Path(self._folder.name, "model.onnx"), external_data=True)
        return str(path)

    def run(self, feeds: Mapping[str, torch.Tensor]) -> list[Any]:
        """Each output as a tensor, and a sequence as a list of them."""
        try:
            values = {name: self._to_runtime(tensor) for name, tensor in feeds.items()}
            if any(output.type.startswith("seq") for output in self._session.get_outputs()):
                return [from_arrays(result) for result in self._session.run(None, values)]
            return [_to_torch(value) for value in self._session.run_with_ort_values(None, values)]
        except Exception as error:
            raise RunError(f"ONNX Runtime could not run the model: {error}") from error

    def run_arrays(self, feeds: Mapping[str, Any]) -> list[Any]:
        """As the runtime takes and gives them, which includes strings, sequences and maps."""
        try:
            return self._session.run(None, feeds)
        except Exception as error:
            raise RunError(f"ONNX Runtime could not run the model: {error}") from error

    def _to_runtime(self, tensor: torch.Tensor) -> Any:
        is_ready = (
            tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > _LARGE
        )
        array = np.from_dlpack(tensor.detach().resolve_neg()) if is_ready else Weight.of(tensor).numpy()
        if tensor.dtype == torch.bfloat16:
            return self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array.view(np.uint16), TO_ONNX[tensor.dtype]
            )
        return self._runtime.OrtValue.ortvalue_from_numpy(array)


@contextlib.contextmanager
def naming_guards(guards: Sequence[Guard]) -> Iterator[None]:
    """Restates the runtime's error with the user's line, if a guard has stopped the run."""
    try:
        yield
    except RunError as error:
        if (guard := next((guard for guard in guards if f"'guard:{guard.condition}'" in str(error)), None)) is None:
            raise
        advice = "Export again from an example of these sizes, or script the branch with torch.jit.script."
        advice = advice if guard.location else "Give these axes different names."
        raise RunError(f"The file holds only where {guard}\n{advice}") from error


def weight_feeds(graph: ir.Graph, weights: Mapping[str, Weight]) -> dict[str, torch.Tensor]:
    """The weights that the file takes as inputs and does not hold."""
    return {name: weight.evaluate() for name, weight in weights.items() if name not in graph.initializers}


class Runner:
    def __init__(
        self, model: ir.Model, weights: Mapping[str, Weight], calling: Calling, settings: SessionSettings | None = None
    ) -> None:
        self.settings = settings
        self._graph, self._weights, self._calling = model.graph, weights, calling
        self._session = Session(model, settings=settings)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any], state: dict[str, torch.Tensor]) -> Any:
        calling, graph = self._calling, self._graph
        feeds = calling.feeds(Arguments.of(calling.signature, args, kwargs), graph)
        results = calling.run(self._session, {**feeds, **weight_feeds(graph, self._weights)}, state)
        return calling.results.fill(
            from_edge(tensor, output.name in calling.complex_outputs, calling.grids.get(output.name or ""))
            for output, tensor in zip(graph.outputs, results)
        )


def from_arrays(result: Any) -> Any:
    if isinstance(result, list):
        return [from_arrays(item) for item in result]
    return torch.from_numpy(result.copy()) if isinstance(result, np.ndarray) and result.dtype.kind in "biuf" else result


def to_arrays(x: Any) -> Any:
    if isinstance(x, list):
        return [to_arrays(item) for item in x]
    return Weight.of(x).numpy() if isinstance(x, torch.Tensor) else x


def _to_torch(value: Any) -> torch.Tensor:
    if value.element_type() == ir.DataType.BFLOAT16:
        return torch.from_dlpack(value).clone()  # NumPy has no such type.
    return torch.from_numpy(value.numpy().copy())
