"""Export for a target, run the file in that real runtime, and compare with eager PyTorch."""

import pytest
import torch

from tests.harness import as_args, eager, export
from tools.install.runtimes import ONNX_RUNTIMES, installed_python  # noqa: F401
from torch_onnx_legacy.options.targets.checking import check_model
from torch_onnx_legacy.options.targets.loading import load_profile
from torch_onnx_legacy.verification.tool_chains import Job, run_jobs


def python_of(target):
    return installed_python(target) or pytest.skip(f"{target} is not installed: run `make runtimes`.")


def assert_matches_on(target, model, *examples, rtol=1e-4, atol=1e-5, runtime=None, **options):
    """With the optimizer off and on. Axes are dynamic where the examples differ. `runtime` runs a user's profile."""
    python, profile = python_of(runtime or target), load_profile(target)
    proto = export(model, *examples, opset=profile.opsets[-1], opset_version=None, target=target, **options)
    assert check_model(proto, profile) == []
    feeds = [{f"x{index}": x.numpy() for index, x in enumerate(as_args(args))} for args in examples]
    file, names = proto.SerializeToString(), [output.name for output in proto.graph.output]
    jobs = [Job(file, feed, names, optimize) for optimize in (False, True) for feed in feeds]
    results = run_jobs(python, load_profile(runtime or target).tool_chain, jobs)
    for ran, expected in zip(results, [eager(model, args) for args in examples] * 2):
        assert not isinstance(ran, str), ran
        outputs = ran.outputs
        torch.testing.assert_close([*map(torch.from_numpy, outputs)], expected, rtol=rtol, atol=atol, equal_nan=True)
