"""Runs files in a tool chain that another Python has, through `tool_chain_worker.py`."""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torch_onnx_legacy.errors import RunError

_WORKER = Path(__file__).with_name("tool_chain_worker.py")


class Job(NamedTuple):
    model: Path | bytes
    inputs: Mapping[str, np.ndarray]
    """In the file's order."""
    outputs: Sequence[str]
    """The names of all, in the file's order."""
    optimize: bool = True
    """Only ONNX Runtime and OpenCV can do without."""
    seconds: int = 0
    """A time limit, if not 0."""


class Ran(NamedTuple):
    outputs: list[Any]
    """An array for a tensor, and a list for a sequence. A tool chain may change dtypes, and axes of size 1."""
    on_cpu: list[str]
    """The layers that an NPU has left to the CPU."""


def version_in(python: str | Path, tool_chain: str) -> str:
    """Empty if the tool chain does not tell. Raises `RunError` or `OSError` if that Python lacks it."""
    done = _call(python, tool_chain, [])
    if done.returncode:
        raise RunError(_last_line(done.stderr) or f"it exited with status {done.returncode}")
    if not (lines := [line for line in done.stdout.splitlines() if line.startswith("version ")]):
        raise RunError("it does not run Python scripts")
    return lines[-1].removeprefix("version ")


def run_jobs(python: str | Path, tool_chain: str, jobs: Sequence[Job]) -> list[Ran | str]:
    """For each job its results, or the tool chain's complaint."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [_write(job, Path(scratch, str(index))) for index, job in enumerate(jobs)]
        complaint = _last_line(_call(python, tool_chain, folders).stderr) if jobs else ""
        return [_read(folder, complaint) for folder in folders]


@contextlib.contextmanager
def job_runner(python: str | Path, tool_chain: str) -> Iterator[Callable[[Job], Ran | str]]:
    """Runs one job after another in one process, in which ONNX Runtime loads each file once."""
    with subprocess.Popen(stdin=subprocess.PIPE, stdout=subprocess.PIPE, **_launch(python, tool_chain, ["-"])) as child:

        def run(job: Job) -> Ran | str:
            assert child.stdin and child.stdout
            with tempfile.TemporaryDirectory() as scratch:
                folder = _write(job, Path(scratch, "job"))
                if child.poll() is None:
                    print(json.dumps(str(folder)), file=child.stdin, flush=True)
                if "done\n" not in child.stdout:  # Reads up to that line.
                    child.wait()
                return _read(folder, "")

        yield run


def _call(python: str | Path, tool_chain: str, folders: Sequence[Path]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(stdin=subprocess.DEVNULL, capture_output=True, **_launch(python, tool_chain, folders))


def _launch(python: str | Path, tool_chain: str, folders: Sequence[Path | str]) -> dict[str, Any]:
    """-E keeps this Python's packages from the other. OpenVINO needs the libpython of its environment."""
    libraries = [str(Path(python).parent.parent / "lib")] * (tool_chain == "openvino")
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {
        "args": [python, "-E", _WORKER, tool_chain, *folders],
        "text": True,
        "errors": "replace",
        "env": {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(libraries)},
    }


def _write(job: Job, folder: Path) -> Path:
    folder.mkdir()
    if isinstance(model := job.model, bytes):
        (folder / "model.onnx").write_bytes(model)
        model = folder / "model.onnx"
    described = job._replace(model=os.path.abspath(model), inputs=list(job.inputs))._asdict()  # type: ignore[arg-type]
    (folder / "job.json").write_text(json.dumps(described), encoding="utf-8")
    np.savez(folder / "inputs.npz", *job.inputs.values())
    return folder


def _read(folder: Path, complaint: str) -> Ran | str:
    def text(name: str) -> str:
        return (folder / name).read_text(encoding="utf-8", errors="replace") if (folder / name).exists() else ""

    if not (on_cpu := text("cpu.json")):
        return text("error.txt") or f"it crashed. {_last_line(text('log.txt')) or complaint}".strip()
    with np.load(folder / "outputs.npz") as arrays:
        flat = (arrays[f"arr_{index}"] for index in itertools.count())
        outputs = [next(flat) if count < 0 else list(itertools.islice(flat, count)) for count in arrays["lengths"]]
    return Ran(outputs, json.loads(on_cpu))


def _last_line(text: str) -> str:
    return "".join(text.strip().splitlines()[-1:])
