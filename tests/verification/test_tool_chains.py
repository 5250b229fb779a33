"""Verification on a target's own tool chain."""

import dataclasses
import sys

import pytest
import torch
from torch import nn

from tests.verification.support import faulty
from tools.install.runtimes import installed_python
from torch_onnx_legacy import InvalidArgumentError, VerificationError, export, verify
from torch_onnx_legacy.options.targets.loading import load_profile
from torch_onnx_legacy.options.targets.profile import Profile

HALF = Profile("half", 13, precision="float16")


@pytest.mark.parametrize("name", ["opencv-4.5"])
def test_the_targets_tool_chain_runs_the_file(name, tmp_path):
    if (python := installed_python(name)) is None:
        pytest.skip(f"{name} is not installed: run `make runtimes`")
    target = dataclasses.replace(load_profile(name), tool_chain="opencv")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    x, path = torch.randn(1, 3, 6, 6), tmp_path / "a.onnx"
    report = export(model, x, path, target=target, verify={"runtime": python}).verification
    assert report.passed and report.runtime.lower().startswith(name.partition("-")[0])
    assert "0.001 of each output's largest magnitude" in str(report)
    model[0].bias.data += 1
    assert "elements differ" in str(verify(path, model, x, target=target, runtime=python).mismatches[0])


def test_float16_has_a_tolerance_of_its_own():
    x, options = torch.tensor([100.0, 0.0]), {"target": HALF, "verify": {"runtime": sys.executable}}
    near, far = (faulty(lambda g, x, error=error: x * 2 + error)[0] for error in (5.0, 7.0))
    program = export(lambda x: near(x), x, **options)
    assert program.verification.passed and "0.03 of each output's largest magnitude" in str(program.verification)
    assert not verify(program, lambda x: x * 2, x, runtime=sys.executable, atol=1)
    assert not verify(program, lambda x: x * 2, x)
    with pytest.raises(VerificationError, match="elements differ"):
        export(lambda x: far(x), x, **options)


def test_a_target_needs_the_python_that_has_its_tool_chain():
    model, x, target = nn.ReLU(), torch.ones(1), dataclasses.replace(HALF, tool_chain="rknn")
    with pytest.raises(InvalidArgumentError, match="is no Python with rknn"):
        export(model, x, target=target, verify={"runtime": sys.executable})
    with pytest.raises(InvalidArgumentError, match="pass the Python"):
        verify(export(model, x), model, x, target=target)
