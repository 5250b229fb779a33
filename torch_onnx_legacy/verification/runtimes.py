"""What runs the file for verification: this process's ONNX Runtime, or the target's tool chain in another Python."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.encoding import files
from torch_onnx_legacy.encoding.reading import read_model
from torch_onnx_legacy.errors import InvalidArgumentError, RunError
from torch_onnx_legacy.ir.parsing import parse_model
from torch_onnx_legacy.options.targets.profile import Profile
from torch_onnx_legacy.pipeline.running import Session, from_arrays, installed_runtime
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX
from torch_onnx_legacy.tensors.weights import Weight
from torch_onnx_legacy.verification.tool_chains import Job, Ran, job_runner, run_jobs, version_in

_TITLES = {"onnxruntime": "ONNX Runtime", "opencv": "OpenCV", "openvino": "OpenVINO", "ncnn": "ncnn"}
_OF_LARGEST = {"float32": 1e-3, "float16": 3e-2}


class Runtime:
    """Making it checks that the runtime is there. The target counts only together with a Python."""

    def __init__(self, python: Any = None, target: Profile | None = None) -> None:
        if python is not None and not isinstance(python, (str, os.PathLike)):
            raise InvalidArgumentError(f"runtime must be the path of a Python executable, not {python!r}.")
        self.python = None if python is None else os.path.expanduser(python)
        target = target if self.python is not None else None
        self.tool_chain, self.precision = (
            (target.tool_chain, target.precision) if target else ("onnxruntime", "float32")
        )
        if self.python is None:
            version = installed_runtime().__version__
        else:
            try:
                version = version_in(self.python, self.tool_chain)
            except (OSError, ValueError, RunError) as error:
                why = getattr(error, "strerror", None) or error
                hint = "" if target else " For another tool chain, name its target."
                message = f"runtime={self.python!r} is no Python with {self.tool_chain}: {why}.{hint}"
                raise InvalidArgumentError(message) from None
        self.title = _TITLES.get(self.tool_chain, self.tool_chain.upper())
        self.name = f"{self.title} {version}".strip()
        self.on_cpu: dict[str, None] = {}
        """The layers that an NPU has left to the CPU, in any run so far."""
        self._runner: Callable[[Job], Ran | str] | None = None

    @property
    def of_largest(self) -> float | None:
        """The error to allow, as a share of an output's largest magnitude. Other tool chains approximate functions."""
        return None if (self.tool_chain, self.precision) == ("onnxruntime", "float32") else _OF_LARGEST[self.precision]

    @property
    def can_skip_optimizer(self) -> bool:
        return self.tool_chain in ("onnxruntime", "opencv")

    @contextlib.contextmanager
    def for_many_runs(self) -> Iterator[None]:
        """Meanwhile one process does all runs in another Python's ONNX Runtime. Other tool chains need a new one."""
        with contextlib.ExitStack() as undo:
            if self.python is not None and self.tool_chain == "onnxruntime":
                self._runner = undo.enter_context(job_runner(self.python, self.tool_chain))
                undo.callback(setattr, self, "_runner", None)
            yield

    def run_job(self, job: Job) -> Ran | str:
        assert self.python is not None
        return self._runner(job) if self._runner else run_jobs(self.python, self.tool_chain, [job])[0]

    def load(self, model: ir.Model | Path, optimize: bool) -> "Session | OtherSession":
        return Session(model, optimize) if self.python is None else OtherSession(self, model, optimize)


class OtherSession:
    """By default each run is a process of its own, so that a runtime that crashes fails only that run."""

    def __init__(self, runtime: Runtime, model: ir.Model | Path, optimize: bool) -> None:
        self._runtime, self._optimize = runtime, optimize
        if isinstance(model, Path):
            self._path, self._graph = model, parse_model(read_model(model)).graph
        else:
            self._folder = tempfile.TemporaryDirectory()
            self._path, self._graph = Path(self._folder.name, "model.onnx"), model.graph
            files.save(model, self._path, external_data=None)

    def run(self, feeds: Mapping[str, torch.Tensor]) -> list[Any]:
        runtime, graph = self._runtime, self._graph
        inputs = {name: Weight.of(feeds[name]).numpy() for x in graph.inputs if (name := x.name or "") in feeds}
        job = Job(self._path, inputs, [output.name or "" for output in graph.outputs], self._optimize)
        try:
            ran = runtime.run_job(job)
            if isinstance(ran, str):
                raise RunError(ran)
            if len(results := [from_arrays(result) for result in ran.outputs]) != len(graph.outputs):
                raise RunError(f"it gives {len(results)} of the file's {len(graph.outputs)} outputs")
        except (RunError, OSError, ValueError, TypeError) as error:
            raise RunError(f"{runtime.title} could not run the model: {error}") from None
        runtime.on_cpu.update(dict.fromkeys(ran.on_cpu))
        return results if runtime.tool_chain == "onnxruntime" else list(map(_as_declared, results, graph.outputs))


def _as_declared(result: Any, output: ir.Value) -> Any:
    """Undo what a tool chain does to every tensor: it adds or drops axes of size 1, and has few dtypes.

    Any other difference stays, for the comparison to report.
    """
    if not torch.is_tensor(result):
        return result
    dtype = FROM_ONNX.get(output.dtype or 0, result.dtype)
    if dtype.is_floating_point or torch.equal(result.to(dtype).double(), result.double()):
        result = result.to(dtype)
    if output.shape is None or (result.dim() == len(output.shape) and not all(type(x) is int for x in output.shape)):
        return result
    sizes, shape = [size for size in result.shape if size != 1], []
    for size in reversed(output.shape):  # Of several dynamic axes, the batch is the one that is dropped.
        shape.append(sizes.pop() if size != 1 and sizes else 1)
    return result if sizes else result.reshape(shape[::-1])
