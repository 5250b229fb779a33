"""The ONNX Runtime to verify on: this process's, or another Python's."""

import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.encoding import files
from torch_onnx_legacy.errors import InvalidArgumentError, RunError
from torch_onnx_legacy.pipeline.running import Session, installed_runtime
from torch_onnx_legacy.tensors.weights import Weight

_WORKER = Path(__file__).with_name("other_python_worker.py")


class Runtime:
    """Making it checks that the runtime is there."""

    def __init__(self, python: Any = None) -> None:
        if python is not None and not isinstance(python, (str, os.PathLike)):
            raise InvalidArgumentError(f"runtime must be the path of a Python executable, not {python!r}.")
        self.python = None if python is None else os.path.expanduser(python)
        if self.python is None:
            version = installed_runtime().__version__
        else:
            try:
                version = _work(self.python) or "?"
            except (OSError, ValueError, RunError) as error:
                why = getattr(error, "strerror", None) or error
                raise InvalidArgumentError(f"runtime={self.python!r} is no Python with onnxruntime: {why}.") from None
        self.name = f"ONNX Runtime {version}"

    def load(self, model: ir.Model | Path, optimize: bool) -> "Session | OtherSession":
        return Session(model, optimize) if self.python is None else OtherSession(self.python, model, optimize)


class OtherSession:
    """Each run is a process of its own, so that a runtime that crashes fails only that run."""

    def __init__(self, python: str, model: ir.Model | Path, optimize: bool) -> None:
        self._python, self._folder = python, tempfile.TemporaryDirectory()
        path = model if isinstance(model, Path) else Path(self._folder.name, "model.onnx")
        if not isinstance(model, Path):
            files.save(model, path, external_data=None)
        self._job = {"model": os.path.abspath(path), "optimize": optimize}

    def run(self, feeds: Mapping[str, torch.Tensor]) -> list[Any]:
        folder = Path(self._folder.name)
        (folder / "job.json").write_text(json.dumps({**self._job, "inputs": list(feeds)}), encoding="utf-8")
        np.savez(folder / "inputs.npz", *(Weight.of(tensor).numpy() for tensor in feeds.values()))
        try:
            _work(self._python, str(folder))
            with np.load(folder / "outputs.npz") as arrays:
                flat = (torch.from_numpy(arrays[f"arr_{index}"]) for index in itertools.count())
                return [next(flat) if n < 0 else list(itertools.islice(flat, n)) for n in arrays["lengths"]]
        except (RunError, OSError, ValueError, TypeError) as error:
            raise RunError(f"ONNX Runtime could not run the model: {error}") from None


def _work(python: str, *args: str) -> str:
    """The worker's last line. -E keeps this Python's PYTHONPATH from the other."""
    command = [python, "-E", str(_WORKER), *args]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    last = "".join((done.stderr if done.returncode else done.stdout).strip().splitlines()[-1:])
    if done.returncode < 0:
        raise RunError(f"it crashed with signal {-done.returncode}. {last}".strip())
    if done.returncode:
        raise RunError(last or f"it exited with status {done.returncode}")
    return last
