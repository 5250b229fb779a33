"""Fake quantizers, decomposed operators, and quantized tensors in users' symbolics."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from onnxruntime import quantization as runtime_quantization
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

from tests.custom_operators import define
from tests.harness import LEVELS, assert_matches_eager, assert_refused, export, op_types, randn, run, session
from tests.symbolics.quantized.support import assert_within_steps
from torch_onnx_legacy import CaptureError, symbolic
from torch_onnx_legacy import symbolic_helper as helper

opsets = pytest.mark.parametrize("opset", [10, 12, 13, 19])
EXAMPLES = [torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows)) * 3 for rows in (3, 6)]
SCALES, ZEROS = torch.tensor([0.1, 0.02, 0.3, 0.07]), torch.tensor([0, 1, 3, 2], dtype=torch.int32)
decomposed = torch.ops.quantized_decomposed


def pairs(proto):
    return [op_types(proto).count(op_type) for op_type in ("QuantizeLinear", "DequantizeLinear")]


@opsets
@pytest.mark.parametrize("limits", [(0, 255), (-128, 127), (-127, 127), (0, 127), (-8, 7), (0, 3)])
def test_fake_quantization_at_any_width(limits, opset):
    def model(x):
        per_tensor = torch.fake_quantize_per_tensor_affine(x, 0.1, 1, *limits)
        return per_tensor, torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, *limits)

    assert pairs(assert_matches_eager(model, *EXAMPLES, opset=opset)) == [2, 2]


def prepared_for_training(version):
    body = tq.fuse_modules_qat(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU()), ["0", "1", "2"])
    model = nn.Sequential(tq.QuantStub(), body, nn.Linear(5, 3), tq.DeQuantStub())
    model.qconfig = tq.get_default_qat_qconfig("x86", version)
    return tq.prepare_qat(model)


@opsets
@pytest.mark.parametrize("version", [0, 1])
def test_training_aware_models_keep_their_pairs_and_their_observers_stand_still(version, opset):
    model, x = prepared_for_training(version), torch.randn(2, 4, 5)
    model(torch.randn(8, 4, 5))
    before = copy.deepcopy(model.state_dict())
    proto = export(model, x * 10, opset=opset)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert pairs(proto) == [5, 5]
    model.eval().apply(tq.disable_observer)
    step = model[2].activation_post_process.scale.item()
    for level in LEVELS:
        torch.testing.assert_close(run(proto, x, level)[0], model(x), rtol=0, atol=1.01 * step)


@pytest.mark.parametrize("per_channel", [False, True])
def test_learnable_fake_quantizers(per_channel):
    observer = (
        tq.MovingAveragePerChannelMinMaxObserver.with_args(ch_axis=1) if per_channel else tq.MovingAverageMinMaxObserver
    )
    quantizer = _LearnableFakeQuantize(observer, 0, 15, channel_len=4 if per_channel else -1)
    quantizer(EXAMPLES[1])
    quantizer.enable_param_learning().zero_point.data += 0.3
    assert pairs(assert_matches_eager(quantizer, *EXAMPLES)) == [1, 1]


def test_equal_pairs_are_not_merged_and_those_on_constants_are_not_folded():
    def model(x):
        fake = [torch.fake_quantize_per_tensor_affine(value, 0.1, 0, -128, 127) for value in (x, x, torch.ones(4))]
        return sum(fake[1:], fake[0])

    assert pairs(assert_matches_eager(model, *EXAMPLES)) == [3, 3]


def test_an_uncalibrated_observer_is_named():
    with pytest.raises(CaptureError, match=r"'0\.activation_post_process' is not calibrated.*Run the model"):
        export(prepared_for_training(1), torch.randn(2, 4, 5))
    model = nn.Sequential(nn.Linear(4, 2)).eval()
    model.qconfig = tq.get_default_qconfig("x86")
    with pytest.raises(CaptureError, match="is not calibrated"):
        export(observed := tq.prepare(model), EXAMPLES[0])
    observed(EXAMPLES[0])
    assert op_types(assert_matches_eager(observed, *EXAMPLES)) == ["Gemm"]


def test_schemes_that_onnx_lacks_are_refused():
    x = EXAMPLES[0]
    assert_refused(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 1023), x, match="8 bits at most")
    assert_refused(
        lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS + 0.5, 1, 0, 9), x, match="whole number"
    )


def per_tensor(x, dtype=torch.int8, limits=(-127, 127)):
    integers = decomposed.quantize_per_tensor(x, 0.1, 3, *limits, dtype)
    return integers, decomposed.dequantize_per_tensor(integers, 0.1, 3, *limits, dtype)


def per_channel(x):
    integers = decomposed.quantize_per_channel(x, SCALES, ZEROS, 1, 0, 255, torch.uint8)
    return integers, decomposed.dequantize_per_channel(integers, SCALES, None, 1, 0, 255, torch.uint8)


def chosen(choose, x):
    grid = choose.tensor(x, -128, 127, 1e-5, torch.int8)
    integers = decomposed.quantize_per_tensor.tensor(x, *grid, -128, 127, torch.int8)
    return *grid, decomposed.dequantize_per_tensor.tensor(integers, *grid, -128, 127, torch.int8)


def per_token(x):
    grid = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
    integers = decomposed.quantize_per_token(x, *grid, -128, 127, torch.int8)
    return decomposed.dequantize_per_token(integers, *grid, -128, 127, torch.int8, torch.float32)


def per_group(x):
    grid = SCALES.view(2, 2), ZEROS.view(2, 2)
    integers = decomposed.quantize_per_channel_group(x[:2], *grid, -8, 7, torch.int8, 2)
    return decomposed.dequantize_per_channel_group(integers, *grid, -8, 7, torch.int8, 2, torch.float32)


@opsets
@pytest.mark.parametrize(
    "model",
    [
        *(per_tensor, per_channel, per_token, per_group),
        lambda x: per_tensor(x, torch.int16, (-50, 1000)),
        lambda x: per_tensor(x, torch.int32, (-(2**31), 2**31 - 1)),
        lambda x: chosen(decomposed.choose_qparams, x),
        lambda x: chosen(decomposed.choose_qparams_symmetric, x),
    ],
)
def test_decomposed_operators(model, opset):
    assert_matches_eager(model, *EXAMPLES, opset=opset)


def quantize(x):
    return torch.quantize_per_tensor(x, 0.1, 128, torch.quint8)


@pytest.mark.parametrize(("options", "grid"), [({}, (0.1, 128)), ({"scale": 0.5, "zero_point": 9}, (0.5, 9))])
def test_quantized_args_lets_a_float_symbolic_take_lists_of_quantized_tensors(options, grid):
    def kernel(xs):
        return torch.quantize_per_tensor(xs[0].dequantize() - xs[1].dequantize().abs(), *grid, torch.quint8)

    op, name = define("(Tensor[] xs) -> Tensor", kernel, "QuantizedCPU")
    symbolic(name)(helper.quantized_args(True, **options)(lambda g, xs: xs[0] - g.op("Abs", xs[1])))
    assert_within_steps(lambda x: op([quantize(x), quantize(x * 0.5)]), *EXAMPLES)


def test_the_helpers_build_a_quantized_layer():
    def kernel(x, bias):
        return quantize(x.dequantize() + bias)

    op, name = define("(Tensor x, Tensor bias) -> Tensor", kernel, "QuantizedCPU")

    @symbolic(name)
    def lower(g, x, bias):
        x, scale, zero_point, _ = helper.dequantize_helper(g, x)
        bias, *_ = helper.dequantize_helper(g, helper.requantize_bias_helper(g, bias, scale, 0.01))
        return helper.quantize_helper(g, x + bias, scale, zero_point)

    assert_within_steps(lambda x: op(quantize(x), SCALES), *EXAMPLES)


def test_onnx_runtimes_own_quantizers_take_our_float_files(tmp_path):
    model = nn.Sequential(
        nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(6, 6), nn.Flatten(), nn.Linear(48, 3)
    )
    (x,), source = randn((16, 4, 8)), tmp_path / "float.onnx"
    source.write_bytes(export(model, x, opset=13).SerializeToString())

    class Reader(runtime_quantization.CalibrationDataReader):
        feeds = iter([{"x0": x.numpy()}])

        def get_next(self):
            return next(self.feeds, None)

    runtime_quantization.quantize_static(source, tmp_path / "static.onnx", Reader(), reduce_range=True)
    runtime_quantization.quantize_dynamic(
        source, tmp_path / "dynamic.onnx", weight_type=runtime_quantization.QuantType.QUInt8
    )
    expected = model.eval()(x)
    for name, op_type in (("static", b"QuantizeLinear"), ("dynamic", b"MatMulInteger")):
        content = (tmp_path / f"{name}.onnx").read_bytes()
        assert op_type in content
        torch.testing.assert_close(
            run(session(content), x)[0], expected, rtol=0, atol=0.05 * expected.abs().max().item()
        )


def test_float_models_export_on_a_torch_without_its_quantization_package():
    code = """
import sys, torch
for name in [name for name in sys.modules if name.startswith(("torch.ao.quantization", "torch.quantization"))]:
    sys.modules[name] = None
vars(torch.ao).pop("quantization", None)
import torch_onnx_legacy
assert torch_onnx_legacy.export(torch.nn.ReLU(), torch.ones(1))(-torch.ones(1)) == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize("is_reference", [False, True])
def test_signed_weights_do_not_saturate_beside_activations_of_eight_bits(is_reference, opset):
    def pair(x, scale, dtype):
        if is_reference:
            return torch.quantize_per_tensor(x, scale, 0, dtype).dequantize()
        return torch.fake_quantize_per_tensor_affine(x, scale, 0, torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    class Layer(nn.Conv2d):
        def forward(self, x):
            y = nn.functional.conv2d(pair(x, 1 / 255, torch.quint8), pair(self.weight, 1 / 127, torch.qint8))
            return pair(y, 0.04, torch.quint8)

    model = Layer(8, 4, 1, bias=False)
    nn.init.uniform_(model.weight, 0.8, 1)
    proto = assert_matches_eager(model, 1 - torch.rand(2, 8, 3, 3) / 5, opset=opset, rtol=0, atol=0.041)
    assert pairs(proto) == [3, 3]


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize(
    ("layer", "qconfig", "examples"),
    [
        (nn.Linear(4, 3), tq.float16_dynamic_qconfig, EXAMPLES),
        (nn.Embedding(8, 5), tq.float_qparams_weight_only_qconfig, [torch.tensor([1]), torch.arange(8)]),
    ],
)
def test_reference_models_with_small_weights_and_float_activations(layer, qconfig, examples, opset):
    prepared = quantize_fx.prepare_fx(
        nn.Sequential(layer).eval(), tq.QConfigMapping().set_global(qconfig), examples[:1]
    )
    assert_matches_eager(quantize_fx.convert_to_reference_fx(prepared), *examples, opset=opset)
