"""Exports models for a target, runs the files in its real tool chain, and compares with eager PyTorch."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch

import torch_onnx_legacy
from tools.install.runtimes import installed_python
from torch_onnx_legacy.options.targets.loading import load_profile
from torch_onnx_legacy.verification.tool_chains import Job, run_jobs


class Outcome(NamedTuple):
    error: float | None = None
    """The greatest difference from eager PyTorch, over the greatest output."""
    on_cpu: int = 0
    refusal: str = ""
    failure: str = ""


def relative_error(results: list[numpy.ndarray], wanted: list[numpy.ndarray]) -> float:
    """A tool chain may drop axes of size 1."""
    if [x.squeeze().shape for x in results] != [x.squeeze().shape for x in wanted]:
        return numpy.inf
    errors = [abs(x.reshape(y.shape) - y.astype(float)).max() / (abs(y).max() or 1) for x, y in zip(results, wanted)]
    return float(numpy.nan_to_num(errors, nan=numpy.inf, posinf=numpy.inf).max())


def outcomes(target: str, cases: Mapping[str, tuple[Any, tuple]], **options: Any) -> dict[str, Outcome]:
    """Of each model and its example. ONNX Runtime and OpenCV run it with their optimizer off and on."""
    python = installed_python(target) or sys.exit(f"{target} is not installed. Run `make toolchains`.")
    tool_chain, found, jobs = load_profile(target).tool_chain, {}, []
    for name, (model, args) in cases.items():
        try:
            proto = torch_onnx_legacy.export(model, args, target=target, **options).model_proto
        except torch_onnx_legacy.UnsupportedOperatorError as error:
            found[name] = Outcome(refusal=str(error))
            continue
        feed = {value.name: arg.numpy() for value, arg in zip(proto.graph.input, args)}
        job = Job(proto.SerializeToString(), feed, [value.name for value in proto.graph.output], seconds=600)
        jobs += [(name, job), *[(name, job._replace(optimize=False))] * (tool_chain in ("onnxruntime", "opencv"))]
    for (name, _), ran in zip(jobs, run_jobs(python, tool_chain, [job for _, job in jobs])):
        with torch.no_grad():
            wanted = [y.numpy() for y in torch.utils._pytree.tree_leaves(cases[name][0](*cases[name][1]))]
        failed = isinstance(ran, str)
        outcome = (
            Outcome(numpy.inf, failure=ran) if failed else Outcome(relative_error(ran.outputs, wanted), len(ran.on_cpu))
        )
        found[name] = max(outcome, found.get(name, outcome))
    return {name: found[name] for name in cases}


def tolerance(target: str) -> float:
    return 3e-2 if load_profile(target).precision == "float16" else 1e-3
