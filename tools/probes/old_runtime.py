"""Runs models in an old runtime, in a process of its own, since it has another Python and may crash."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
import onnx

_WORKER = Path(__file__).with_name("old_runtime_worker.py")


class Job(NamedTuple):
    model: onnx.ModelProto
    inputs: Mapping[str, numpy.ndarray]
    optimize: bool = False


def run_all(python: Path, jobs: Sequence[Job]) -> list[list[numpy.ndarray] | str]:
    """For each job its outputs, or the runtime's complaint."""
    with tempfile.TemporaryDirectory() as name:
        listing = Path(name, "jobs.json")
        described = [_write(job, Path(name, str(index))) for index, job in enumerate(jobs)]
        listing.write_text(json.dumps(described), encoding="utf-8")
        complaints: list[str | None] = []
        while len(complaints) < len(jobs):
            command = [str(python), "-I", str(_WORKER), str(listing), str(len(complaints))]
            child = subprocess.run(command, capture_output=True, text=True, errors="replace")
            lines = [line for line in child.stdout.splitlines() if line.startswith("RESULT ")]
            complaints += [json.loads(line.removeprefix("RESULT ")) for line in lines]
            if len(complaints) < len(jobs):
                complaints.append(f"The runtime crashed with status {child.returncode}. {child.stderr[-300:]}")
        return [complaint or _read(job["outputs"]) for job, complaint in zip(described, complaints)]


def _write(job: Job, stem: Path) -> dict:
    Path(f"{stem}.onnx").write_bytes(job.model.SerializeToString())
    numpy.savez(f"{stem}.in.npz", **job.inputs)
    paths = {"model": f"{stem}.onnx", "inputs": f"{stem}.in.npz", "outputs": f"{stem}.out.npz"}
    return {**paths, "optimize": job.optimize, "output_names": [output.name for output in job.model.graph.output]}


def _read(path: str) -> list[numpy.ndarray]:
    with numpy.load(path) as arrays:
        return list(arrays.values())
