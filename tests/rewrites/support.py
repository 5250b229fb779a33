"""Export for a target, run the file in that real runtime, and compare with eager PyTorch."""

import pytest
import torch

from tests.harness import as_args, eager, export
from tools.install.runtimes import installed_python
from tools.probes.old_runtime import Job, run_all
from torch_onnx_legacy.options.targets import check_model, load_profile

ONNX_RUNTIMES = ["onnxruntime-1.2", "onnxruntime-1.6", "onnxruntime-1.10"]


def python_of(target):
    return installed_python(target) or pytest.skip("The old runtimes are not installed: run `make runtimes`.")


def assert_matches_on(target, model, *examples, rtol=1e-4, atol=1e-5, **options):
    """With the optimizer off and on. Axes are dynamic where the examples differ."""
    python, profile = python_of(target), load_profile(target)
    proto = export(model, *examples, opset=profile.opsets[-1], opset_version=None, target=target, **options)
    assert check_model(proto, profile) == []
    feeds = [{f"x{index}": x.numpy() for index, x in enumerate(as_args(args))} for args in examples]
    results = run_all(python, [Job(proto, feed, optimize) for optimize in (False, True) for feed in feeds])
    for outputs, expected in zip(results, [eager(model, args) for args in examples] * 2):
        assert not isinstance(outputs, str), outputs
        torch.testing.assert_close([*map(torch.from_numpy, outputs)], expected, rtol=rtol, atol=atol, equal_nan=True)
