"""Files run in the real runtimes that they were exported for."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_onnx_legacy
from tests.capture.script import test_control_flow as flows
from tests.capture.script import test_lists as lists
from tests.capture.script.support import script
from tests.harness import assert_refused, randn
from tests.importing.support import floats
from tests.importing.support import model as parsed
from tests.rewrites.support import ONNX_RUNTIMES, assert_matches_on, python_of
from tools.probes.example_networks import NETWORKS
from tools.probes.kernels import MARKER, probe
from tools.probes.tool_chain_runs import outcomes
from torch_onnx_legacy.options.targets.loading import SHIPPED

VERSION_1 = Path(__file__).with_name("opencv-version-1.toml")
EDGES = torch.tensor([math.inf, -math.inf, math.nan, 0, 3e9, -3e9, 2.5, -0.5] * 2)
ROWS = [torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(1)), torch.randn(5, 4, 9)]
BIAS, GAIN = torch.linspace(-1, 1, 6), torch.linspace(1, 2, 6)
HARD_CASES = {
    "edge values": (
        # PyTorch's GELU of infinity is infinity or NaN, by the processor.
        lambda x: (x.floor(), x.sqrt(), x.erf(), F.gelu(x[2:8]), x.maximum(x.flip(0)), x.clamp(min=0)),
        EDGES,
    ),
    "tiny numbers": (torch.log, torch.tensor([1e-44, 3e-40, 1e-38, 2e-38, 0, 1, 3e38, -1] * 2)),
    "casts": (lambda x: (x * 9).long().float() + (x > 0).float() + x.relu().bool().float(), *ROWS),
    "layer norm": (lambda x: F.layer_norm(x * 1e-3 + BIAS * 1e-3 + x * 1e-3, [6], GAIN, BIAS, 1e-3), ROWS[0]),
    "batch statistics": (lambda x: F.batch_norm(x, None, None, GAIN[:3], BIAS[:3], True), torch.randn(2, 3)),
    "gelu": (lambda x: F.gelu(BIAS + x @ GAIN.diag()), ROWS[0]),
    "float64": (lambda x: (x.double().mT @ x.double() * 3, x.double().floor().clamp(max=1), x.double() == 0), *ROWS),
    "int64": (lambda x: ((x * 9).long().argmax(1), (x * 9).long().min(2)[1], (x * 2**40).long() // 3), *ROWS),
    "many indices": (lambda x: x[0].index_add(0, (x[:, :, 0] > 0).long().flatten(), x.flatten(0, 1)), *ROWS),
    "slices": (lambda x: (-x)[:, :, 1:].exp().sum(2) + (x + 1).sin()[:, :, :2].sum(2), *ROWS),
    "empty sum": (lambda x: x[x > 99].sum(), *ROWS),
    "empty mask": (lambda x: x.index_put((x[:, 0, 0] > 99,), x[0], accumulate=True), ROWS[0]),
    "sorting": (lambda x: (x.sort()[0], x.topk(5)[0]), EDGES),
    "lines": (lambda x: F.interpolate(x, scale_factor=2, mode="linear"), *ROWS),
    "3d": (nn.ConvTranspose3d(2, 3, 2, stride=2), torch.randn(1, 2, 2, 3, 2)),
}
OPENCV_CASES = {
    "clamps": lambda x: (F.relu6(x * 9), F.hardtanh(x), x.clamp(min=0.5), x.clamp(max=0.5)),
    "gates": lambda x: F.hardswish(x) * F.hardsigmoid(F.adaptive_avg_pool2d(x, 1)),
    "channels": lambda x: (x - GAIN[:4, None, None]) / GAIN[:4, None, None] + GAIN[:4, None, None] / x.exp(),
    "numbers": lambda x: 2 / x.exp() + x**2 * 3 + (2 - x) + x / 2 + (x - 2),
    "padded mean": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "pieces": lambda x: torch.cat([*x.split([1, 3], 1)[::-1], x[:, [2, 0]]], 1),
}


@pytest.mark.parametrize("target", ONNX_RUNTIMES)
@pytest.mark.parametrize("case", HARD_CASES)
def test_faults_and_kernel_gaps_are_steered_round(case, target):
    assert_matches_on(target, *HARD_CASES[case])


def test_a_converted_scatter_of_a_computed_shape_loads():
    original = parsed(
        13,
        """(float[n, m] x) => (float[m] y) {
        size = Shape(x) turned = Gather(size, order) z = Reshape(x, turned) w = ScatterND(z, at, one)
        y = Gather <axis = 1> (w, zero) }""",
        order=[1, 0],
        at=[[0, 0]],
        one=floats(1),
        zero=0,
    )
    runtime = {"runtime": str(python_of("onnxruntime-1.2"))}
    assert torch_onnx_legacy.convert(original, target="onnxruntime-1.2", verify=runtime).verification.passed


@pytest.mark.parametrize("case", OPENCV_CASES)
@pytest.mark.parametrize("target", ["opencv-4.5", VERSION_1], ids=["by forms", "by faults"])
def test_opencv_gets_forms_that_it_reads(case, target):
    assert_matches_on(target, OPENCV_CASES[case], *randn((2, 4, 5, 6)), runtime="opencv-4.5")


def test_opencv_gets_a_copy_of_a_constant_for_each_use():
    def model(x):
        return [torch.cat([torch.ones(1, 4, 1, 6), y], 2) for y in (x, x.exp())]

    assert_matches_on("opencv-4.14", model, *randn((1, 4, 5, 6)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x / x.sum(3, keepdim=True), "cannot broadcast"),
        (lambda x: F.max_pool2d(x, 2, dilation=2), "no dilated MaxPool"),
        (lambda x: x.argmax(1), "opencv-4.5 lacks"),
    ],
)
def test_a_profile_of_version_1_refuses_what_its_faults_would_spoil(model, message):
    assert_refused(model, *randn((2, 4, 5, 6)), match=message, target=VERSION_1)


@pytest.mark.parametrize("target", ONNX_RUNTIMES)
@pytest.mark.parametrize("network", ["ResNet-18", "MobileNetV3", "U-Net"])
def test_convolutional_networks(network, target):
    python_of(target)
    if network != "U-Net":
        pytest.importorskip("torchvision")
    assert outcomes(target, {network: NETWORKS[network]()})[network].error < 1e-4


@pytest.mark.parametrize("target", ONNX_RUNTIMES)
@pytest.mark.parametrize("network", ["BERT", "LSTM"])
def test_sequence_networks(network, target):
    python_of(target)
    assert outcomes(target, {network: NETWORKS[network]()})[network].error < 1e-5


@pytest.mark.parametrize("target", ONNX_RUNTIMES)
@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_a_quantized_network_is_within_one_step(form, target):
    model, args = NETWORKS["Quantized CNN"]()
    assert_matches_on(target, model, args, quantization=form, rtol=0, atol=model.module[-1].scale * 1.01)


@pytest.mark.large_tool_chain
@pytest.mark.parametrize("target", ONNX_RUNTIMES)
def test_the_shipped_kernel_table_is_what_the_probe_finds(target):
    python_of(target)
    assert (SHIPPED / f"{target}.toml").read_text(encoding="utf-8").partition(MARKER)[2] == probe(target)


@pytest.mark.parametrize("target", ONNX_RUNTIMES)
@pytest.mark.parametrize("function", [flows.nested, flows.early_returns, flows.writes_in_blocks, lists.uneven])
def test_control_flow(function, target):
    assert_matches_on(target, script(function), *flows.INPUTS[:2])
