"""Static quantization: each operator within one step of PyTorch, in both forms."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn import intrinsic
from torch.ao.quantization import quantize_fx

from tests.harness import assert_matches_eager, assert_refused, op_types, randn
from tests.symbolics.quantized.support import (
    PER_CHANNEL,
    PER_TENSOR,
    assert_within_steps,
    forms,
    statically,
    weight_dtypes,
)
from torch_onnx_legacy import InvalidArgumentError, export

BYTES = {onnx.TensorProto.INT8, onnx.TensorProto.UINT8}
AFFINE_CHANNELS = PER_TENSOR._replace(weight=tq.PerChannelMinMaxObserver.with_args(dtype=torch.qint8))
ops = torch.ops.quantized

LAYERS = {
    "conv1d": (lambda: intrinsic.ConvReLU1d(nn.Conv1d(4, 6, 3, 2, 1), nn.ReLU()), (4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), dilation=2, groups=2, bias=False), (4, 7, 6)),
    "conv2d_reflect": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), (4, 5, 6)),
    "conv3d": (lambda: intrinsic.ConvReLU3d(nn.Conv3d(4, 3, 2, padding=1), nn.ReLU()), (4, 3, 4, 3)),
    "linear": (lambda: nn.Linear(8, 5), (8,)),
    "linear_relu_3d": (lambda: intrinsic.LinearReLU(nn.Linear(8, 5), nn.ReLU()), (3, 8)),
    "linear_no_bias": (lambda: nn.Linear(8, 5, bias=False), (3, 8)),
}


def batches(shape):
    return randn((2, *shape), (3, *shape))


@forms
@pytest.mark.parametrize("qconfig", [PER_TENSOR, PER_CHANNEL, AFFINE_CHANNELS], ids=["tensor", "channel", "affine"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_keep_8_bit_weights(name, qconfig, form, opset):
    build, shape = LAYERS[name]
    examples = batches(shape)
    proto = assert_within_steps(statically(build(), examples, qconfig), *examples, opset=opset, quantization=form)
    assert weight_dtypes(proto) <= BYTES and weight_dtypes(proto)
    is_integer = bool({"QLinearConv", "QLinearMatMul", "MatMulInteger"} & set(op_types(proto)))
    assert is_integer == (form == "qoperator" and qconfig is not AFFINE_CHANNELS)


@forms
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, output_padding=1), (4, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2), (4, 3, 3)),
        (lambda: nn.ConvTranspose3d(2, 3, 2), (2, 3, 3, 3)),
        (lambda: nn.BatchNorm2d(3), (3, 4, 4)),
        (lambda: intrinsic.BNReLU3d(nn.BatchNorm3d(3), nn.ReLU()), (3, 2, 4, 4)),
        (lambda: nn.LayerNorm(6), (3, 6)),
        (lambda: nn.GroupNorm(2, 4), (4, 3, 3)),
        (lambda: nn.InstanceNorm1d(3, affine=True), (3, 9)),
        *((build, (3, 8)) for build in (nn.Hardswish, nn.ELU, nn.LeakyReLU, nn.PReLU, nn.Dropout, nn.ReLU6)),
    ],
)
def test_other_modules(build, shape, form, opset, monkeypatch):
    if torch.backends.quantized.engine == "x86":  # With VNNI it takes oneDNN's transposed convolution, which is wrong.
        monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    examples = batches(shape)
    assert_within_steps(statically(build(), examples), *examples, opset=opset, quantization=form)


@forms
@pytest.mark.parametrize(
    "operation",
    [
        *(torch.relu, torch.sigmoid, torch.tanh, F.hardsigmoid, F.hardtanh, F.gelu, F.leaky_relu),
        lambda q: F.relu(q, inplace=True).clamp(0.5, 1),
        lambda q: ops.add(q, q.transpose(2, 3), 0.1, 60),
        lambda q: ops.add_relu(q, q[:, :1], 0.1, 60),
        lambda q: ops.mul(q, q.sigmoid(), 0.03, 60),
        lambda q: ops.matmul(q, q, 0.2, 128),
        lambda q: ops.cat([q, q.tanh()], 1, 0.04, 100),
        lambda q: torch.cat([q, q], 2),
        lambda q: ops.softmax(q, 1, 1 / 256, 0),
        *(lambda q, n=n: ops.add_scalar(q, n) for n in (0.52, 9.0, -20.0)),
        *(lambda q, n=n: ops.mul_scalar(q, n) for n in (0.3, 0.0, -2.0)),
        lambda q: ops.mul_relu(q, -2.0),
        lambda q: F.max_pool2d(q, 3, 2, 1),
        lambda q: F.avg_pool2d(q, 2),
        lambda q: F.adaptive_avg_pool2d(q, 1),
        lambda q: q.mean((2, 3)),
        lambda q: F.interpolate(q, scale_factor=2.0),
        lambda q: F.interpolate(q, size=(5, 7), mode="bilinear"),
        lambda q: F.pad(q, (1, 2), value=0.5),
        lambda q: F.channel_shuffle(q, 2),
        lambda q: F.relu6(q, inplace=True).flatten(1),
        lambda q: F.hardsigmoid(q.contiguous(), inplace=True),
        lambda q: (q[:, :2].relu_(), q)[1],
        lambda q: (q[:, 0].copy_(q.sigmoid()[:, 1]), q)[1],
        lambda q: q.clone().copy_(q.dequantize() * 0.5),
        lambda q: torch.hstack([q.clone().fill_(1.0), q.to("cpu")]).tensor_split(3, 1)[1].diagonal(0, 2, 3),
        lambda q: q.masked_fill(q > 0.52, 0.0),
        lambda q: q.std(1),
        lambda q: q.view(q.size(0), 2, 2, 4, 4).transpose(1, 2).contiguous().flatten(1).unsqueeze(0)[:, :, 3:],
        lambda q: q.chunk(2, 1)[1].permute(0, 2, 3, 1).repeat(1, 2, 1, 1)[:, 0],
    ],
)
def test_operators_on_quantized_tensors(operation, form, opset):
    def model(x):
        return operation(torch.quantize_per_tensor(x, 0.05, 64, torch.quint8))

    assert_within_steps(model, *batches((4, 4, 4)), opset=opset, quantization=form)


@forms
@pytest.mark.parametrize("backend", ["fbgemm", "x86", "qnnpack"])
def test_fx_graph_mode_with_each_backends_configuration(backend, form, opset, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", backend, raising=False)

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())

        def forward(self, x):
            return (self.body(x) + x).reshape(x.size(0), -1)

    examples = batches((8, 5, 5))
    prepared = quantize_fx.prepare_fx(Residual().eval(), tq.get_default_qconfig_mapping(backend), examples[:1])
    prepared(torch.cat(examples))
    model = quantize_fx.convert_fx(prepared)
    step = model(examples[0]).unique().diff().min().item()
    assert_matches_eager(model, *examples, opset=opset, quantization=form, rtol=0, atol=1.01 * step)


@pytest.mark.parametrize(("form", "opset"), [("qdq", 13), ("qoperator", 10)])
def test_onnx_runtime_convolves_in_integers(form, opset, tmp_path):
    examples = batches((8, 6, 6))
    body = nn.Sequential(intrinsic.ConvReLU2d(nn.Conv2d(8, 8, 3), nn.ReLU()), nn.Conv2d(8, 4, 1))
    proto = assert_within_steps(statically(body, examples, PER_CHANNEL), *examples, opset=opset, quantization=form)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    assert [op for op in op_types(onnx.load(tmp_path / "optimized.onnx")) if "Conv" in op] == ["QLinearConv"] * 2


@forms
@pytest.mark.parametrize(
    ("build", "shape"), [(lambda: nn.Conv1d(2, 2, 1), (2, 5)), *((lambda: nn.Linear(2, 2), s) for s in ((2,), (3, 2)))]
)
def test_a_bias_too_large_for_int32_stays_float(build, shape, form, opset):
    layer, x = build(), torch.randn(2, *shape)
    layer.weight.data[0], layer.bias.data[0] = 0, 50.0
    assert_within_steps(statically(layer, [x], PER_CHANNEL), x, opset=opset, quantization=form)


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize("axis", [None, 1])
def test_quantized_inputs_and_outputs_are_integers_with_their_grid_recorded(axis, opset):
    def quantize(x):
        if axis is None:
            return torch.quantize_per_tensor(x, 0.25, 3, torch.qint8)
        return torch.quantize_per_channel(x, torch.tensor([0.25, 0.5]), torch.tensor([3, -1]), axis, torch.qint8)

    def model(q):
        return quantize(-q.dequantize())

    q = quantize(torch.randn(3, 2))
    graph = assert_matches_eager(model, q, opset=opset).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
    grids = {
        a.tensor_name: [stored[entry.value] for entry in a.quant_parameter_tensor_names]
        for a in graph.quantization_annotation
    }
    assert grids == dict.fromkeys(("x0", "output"), [0.25, 3] if axis is None else [[0.25, 0.5], [3, -1]])
    program = export(model, q, opset_version=opset)
    assert torch.equal(program(q).dequantize(), model(q).dequantize())
    with pytest.raises(InvalidArgumentError, match="the example's scale"):
        program(torch.quantize_per_tensor(torch.randn(3, 2), 0.1, 0, torch.qint8))


def test_errors_name_the_module_and_the_way_out():
    x = torch.randn(2, 3)
    model = statically(nn.Linear(3, 2), [x])
    assert_refused(model, x, opset=9, match="quantize_per_tensor.*in 0.*opset_version=10.*quantized::linear.*in 1")
    assert_refused(lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint32), x, match="uint8 or int8")
    with pytest.raises(InvalidArgumentError, match="'qdq' or 'qoperator'"):
        export(model, x, quantization="int8")


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("factor", [1.1, 1.22, 2.1])
@pytest.mark.parametrize("shape", [(1, 5, 6, 4), (1, 3, 4, 5, 4)])
def test_nearest_resizing_by_almost_a_whole_factor(shape, factor, mode):
    def model(x):
        x = torch.quantize_per_tensor(x, 0.05, 64, torch.quint8)
        return [nn.functional.interpolate(y, None, factor, mode).dequantize() for y in (x, x.movedim(-1, 1))]

    assert_matches_eager(model, torch.randn(shape))
