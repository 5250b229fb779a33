"""Dynamic quantization."""

import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.nn.utils import rnn

from tests.harness import assert_matches_eager, randn
from tests.symbolics.quantized.support import forms, weight_dtypes

Types = onnx.TensorProto


def dynamically(layer, qconfig=tq.default_dynamic_qconfig):
    return tq.quantize_dynamic(nn.Sequential(layer).eval(), {"0": qconfig})[0]


@forms
@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
@pytest.mark.parametrize("qconfig", [tq.default_dynamic_qconfig, tq.per_channel_dynamic_qconfig])
@pytest.mark.parametrize("shape", [(16,), (3, 16)])
def test_linear_rounds_its_input_as_pytorch_does(shape, qconfig, engine, form, opset, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine, raising=False)
    x, y = randn((2, *shape), (4, *shape))
    examples = x, y, y.abs() + 1, -y.abs(), y * 0, y * 1e-4
    proto = assert_matches_eager(dynamically(nn.Linear(16, 5), qconfig), *examples, opset=opset, quantization=form)
    assert weight_dtypes(proto) in ({Types.INT8}, {Types.UINT8})


def test_float16_weights_stay_float16():
    proto = assert_matches_eager(
        dynamically(nn.Linear(16, 5), tq.float16_dynamic_qconfig), *randn((2, 3, 16), (1, 2, 16))
    )
    assert weight_dtypes(proto) == {Types.FLOAT16}


@forms
@pytest.mark.parametrize(
    "build", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *sizes: nn.RNNCell(*sizes, nonlinearity="relu")]
)
def test_cells(build, form, opset):
    cell = dynamically(build(6, 8))
    assert_matches_eager(lambda x: cell(x, cell(x)), *randn((2, 6), (3, 6)), opset=opset, quantization=form)


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize(
    "qconfig", [tq.default_dynamic_qconfig, tq.per_channel_dynamic_qconfig, tq.float16_dynamic_qconfig]
)
@pytest.mark.parametrize("build", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}])
def test_recurrent_layers(options, build, qconfig, opset):
    model, examples = dynamically(build(6, 8, **options), qconfig), randn((3, 2, 6), (4, 3, 6))
    is_half = qconfig is tq.float16_dynamic_qconfig
    proto = assert_matches_eager(model, *examples, opset=opset)
    assert weight_dtypes(proto) == {Types.FLOAT16 if is_half else Types.INT8}


@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
@pytest.mark.parametrize("build", [nn.LSTM, nn.GRU])
def test_a_packed_sequence_with_an_initial_state(build, engine, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine, raising=False)
    layer = dynamically(build(6, 8, num_layers=2, bidirectional=True))

    def model(x, lengths, state):
        steps, final = layer(rnn.pack_padded_sequence(x, lengths), (state, -state) if build is nn.LSTM else state)
        return rnn.pad_packed_sequence(steps)[0], final

    example = torch.randn(5, 3, 6), torch.tensor([5, 3, 2]), torch.randn(4, 3, 8)
    assert_matches_eager(model, example, (torch.randn(4, 2, 6), torch.tensor([4, 1]), torch.randn(4, 2, 8)))


@pytest.mark.parametrize("dtype", [torch.quint8, torch.quint4x2])
def test_embeddings(dtype):
    weight = torch.quantize_per_channel(torch.randn(20, 8), torch.rand(20) + 0.1, torch.rand(20) * 9, 0, dtype)
    table = torch.ao.nn.quantized.Embedding(20, 8, _weight=weight, dtype=dtype)
    bag = torch.ao.nn.quantized.EmbeddingBag(20, 8, _weight=weight, dtype=dtype)
    for layer in (table, bag):
        layer.set_weight(weight)
    indices = torch.randint(20, (2, 3)), torch.randint(20, (4, 5))
    assert weight_dtypes(assert_matches_eager(lambda x: table(x), *indices, opset=10)) == {Types.UINT8}
    assert_matches_eager(
        lambda *args: bag(*args), (torch.randint(20, (7,)), torch.tensor([0, 2, 2, 6]), torch.randn(7))
    )
