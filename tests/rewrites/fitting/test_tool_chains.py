"""Blocks of real networks are fitted to each shipped tool chain, and run in ONNX Runtime and in that tool chain."""

import functools

import numpy
import pytest
import torch

from tests.harness import assert_matches_eager, assert_refused, eager
from tests.rewrites.support import python_of
from tools.install.runtimes import QUICK, TOOL_CHAINS
from tools.probes import forms
from tools.probes.example_blocks import BLOCKS, chain
from tools.probes.tool_chain_runs import outcomes, relative_error, tolerance
from torch_onnx_legacy.options.targets.checking import check_model
from torch_onnx_legacy.options.targets.loading import load_profile
from torch_onnx_legacy.verification.tool_chains import Job, run_jobs

REFUSED = {"opencv-4.5": {"warp": "Cast in the form 'x to int64'"}}
INSTALLED = [pytest.param(x, marks=[] if x in QUICK else pytest.mark.large_tool_chain) for x in TOOL_CHAINS]


class SideBySide(torch.nn.ModuleDict):
    def forward(self, x):
        return [block(x) for block in self.values()]


@functools.cache
def fitted(target):
    """Every block that the target takes, in one file, which must also be right by the specification."""
    torch.manual_seed(0)
    model = SideBySide({name: chain([name])[0] for name in BLOCKS if name not in REFUSED.get(target, {})})
    x, opset = torch.randn(1, 4, 6, 5), load_profile(target).opsets[-1]
    return model, x, assert_matches_eager(model, x, opset=opset, target=target)


@pytest.mark.parametrize("target", TOOL_CHAINS)
def test_blocks_become_forms_that_the_profile_lists(target):
    assert check_model(fitted(target)[2], load_profile(target)) == []


@pytest.mark.parametrize("target", INSTALLED)
def test_the_tool_chain_computes_the_blocks(target):
    python, (model, x, proto) = python_of(target), fitted(target)
    job = Job(proto.SerializeToString(), {"x0": x.numpy()}, [output.name for output in proto.graph.output])
    [ran] = run_jobs(python, load_profile(target).tool_chain, [job])
    assert not isinstance(ran, str), ran
    pairs = zip(model, ran.outputs, eager(model, x), strict=True)
    errors = {name: relative_error([got], [numpy.asarray(wanted)]) for name, got, wanted in pairs}
    assert {name: error for name, error in errors.items() if error > tolerance(target)} == {}


@pytest.mark.parametrize(("target", "block"), [(target, block) for target, own in REFUSED.items() for block in own])
def test_what_was_not_shown_to_work_is_refused_with_its_line(target, block):
    assert_refused(*chain([block]), match=f"example_blocks.py:.*{REFUSED[target][block]}", target=target)


@pytest.mark.large_tool_chain
@pytest.mark.parametrize("target", TOOL_CHAINS)
def test_the_profile_is_what_the_probe_finds(target):
    """For a few operators: the whole probe takes minutes."""
    python_of(target)
    profile, (layouts, verdicts) = load_profile(target), forms.probe(target, "^(Flatten|GlobalMaxPool)$")
    listed = {op_type: sorted(profile.forms[op_type]) for op_type, _ in verdicts if op_type in profile.forms}
    assert (set(layouts), forms.tables(verdicts)["forms"]) == (profile.layouts, listed)


@pytest.mark.large_tool_chain
@pytest.mark.parametrize("target", ["rknn-2.5", "qnn-2.7"])
def test_common_blocks_stay_on_the_npu(target):
    python_of(target)
    names = "convolution", "transposed", "layer norm", "channel shuffle", "choice", "unpadded mean", "activations"
    found = outcomes(target, {name: chain(["pointwise", name], (1, 16, 8, 8)) for name in names})
    assert {name: outcome for name, outcome in found.items() if outcome.on_cpu or outcome.error > 1e-2} == {}
