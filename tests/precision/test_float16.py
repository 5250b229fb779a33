"""ONNX Runtime computes most of float16 in float32 on a CPU, so ONNX's own implementation shows what would overflow."""

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import torch_onnx_legacy
from tests.harness import eager
from tests.importing.support import floats, model
from tests.precision.support import TEXT_AXES, Text, error, exported, ids, relative, share


def true_error(proto, module, *args):
    got = ReferenceEvaluator(proto).run(None, {x.name: arg.numpy() for x, arg in zip(proto.graph.input, args)})
    return max(relative(a, b.numpy()) for a, b in zip(got, eager(module, args)))


def in_half(proto):
    values = onnx.shape_inference.infer_shapes(proto).graph.value_info
    halves = {x.name for x in values if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    return [node.op_type for node in proto.graph.node if node.output[0] in halves and node.op_type != "Cast"]


@pytest.mark.parametrize("opset", [7, 11, 20])
def test_layers_compute_in_float16_between_float32_edges(opset):
    module = Text()
    _, proto = exported(module, ids(2, 5), opset, precision="float16", dynamic_axes=TEXT_AXES)
    assert share(proto, module) < 0.52 and 1e-5 < error(proto, module, ids(3, 7)) < 2e-3
    assert in_half(proto).count("MatMul") == 3 and "ReduceMean" not in in_half(proto)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.last = (nn.Linear(32, 32) for _ in range(3))
        self.second.weight.data *= 1000
        self.eval()

    def forward(self, x):
        return self.last(nn.functional.rms_norm(self.second(self.first(x)), [32]))


def test_what_overflows_on_the_examples_stays_in_float32():
    module, x = Gain(), torch.randn(4, 32)
    assert in_half(exported(module, x, precision="float16")[1]).count("Gemm") == 3
    for example, calibration in ((x * 300, None), (x, [x, x * 300])):
        _, proto = exported(module, example, precision="float16", calibration=calibration)
        assert in_half(proto).count("Gemm") == 2 and true_error(proto, module, x * 300) < 2e-3


def test_masks_positions_and_epsilons_never_become_float16():
    layer = nn.Linear(32, 32, bias=False)

    def module(x, keep, places):
        y = layer(x)
        scores = (y @ y.T + (1 - keep) * torch.finfo(torch.float32).min).softmax(-1)
        return scores, nn.functional.normalize(y), (places.float() * 0.37).sin() * y, y.masked_fill(x > 9, -1e9)

    x = torch.randn(3, 32)
    _, proto = exported(module, (x, torch.ones(3), torch.arange(32)), precision="float16")
    other = torch.cat([x[:1] * 0, x[1:2], x[2:] * 10]), torch.tensor([1.0, 0, 1]), torch.arange(32) + 70001
    assert true_error(proto, module, *other) < 5e-3


@pytest.mark.parametrize("gain", [1e-7, 1e7])
def test_a_weight_beyond_float16_stays(gain):
    module, x = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)).eval(), torch.randn(2, 32)
    module[1].weight.data *= gain
    assert true_error(exported(module, x, precision="float16")[1], module, x) < 2e-3


def test_a_model_that_cannot_be_run_only_stores_float16():
    original = model(
        13, "(float[2, 32] x) => (float[2, 32] y) { t = MatMul (x, w) y = local.Mine (t) }", w=floats(32, 32)
    )
    with pytest.warns(torch_onnx_legacy.ExportWarning, match="Only the weights are float16"):
        program = torch_onnx_legacy.convert(original, precision="float16")
    assert [node.op_type for node in program.model_proto.graph.node] == ["Cast", "MatMul", "Mine"]
    assert not program.precision_report.errors and "not measured" in str(program.precision_report)
