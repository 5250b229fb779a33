import numpy as np
import onnx
import pytest
import torch
from torch import nn

import torch_onnx_legacy
from tests.precision.support import IMAGE_AXES, TEXT_AXES, Images, Text, count, error, exported, ids, images, share


def quantized(model, examples, opset=11, **options):
    return exported(model, examples[0], opset, precision="int8", calibration=iter(examples), **options)[1]


@pytest.mark.parametrize(
    ("form", "opset"), [("qdq", 10), ("qdq", 11), ("qdq", 13), ("qoperator", 10), ("qoperator", 21)]
)
def test_a_residual_network_is_in_integers_throughout(form, opset):
    model = Images()
    proto = quantized(model, images(12), opset, quantization=form, dynamic_axes=IMAGE_AXES)
    assert share(proto, model) < 0.33 and 1e-4 < error(proto, model, images(1, 3)[0]) < 0.02
    assert (count(proto, "QLinearConv"), count(proto, "MatMulInteger")) == ((0, 0) if form == "qdq" else (3, 1))
    makers = {node.output[0]: node.op_type for node in proto.graph.node}
    readers = [node for node in proto.graph.node if node.op_type in ("Conv", "Gemm", "MaxPool", "GlobalAveragePool")]
    assert {makers[node.input[0]] for node in readers} == {"DequantizeLinear"} and not count(proto, "Relu")


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_text_of_several_lengths(form):
    model = Text()
    proto = quantized(model, [ids(2, n) for n in range(5, 15)], 13, quantization=form, dynamic_axes=TEXT_AXES)
    assert share(proto, model) < 0.28 and error(proto, model, ids(3, 4)) < 0.03


@pytest.mark.parametrize(("form", "opset"), [("qdq", 11), ("qdq", 13), ("qoperator", 11)])
def test_uneven_channels_dead_ones_and_large_biases(form, opset):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Hardtanh(0.5, 3), nn.Conv2d(16, 64, 1)).eval()
    model[0].weight.data[:4] *= 1e-12
    model[0].bias.data[:4] = 2
    model[2].weight.data[:, 4] = 0
    model[2].weight.data[0] = 0
    model[2].weight.data[1] = 0
    model[2].weight.data[1, 4] = 300  # It alone would set the scale of all channels.
    model[0].weight.data[4], model[0].bias.data[4], model[2].bias.data[1] = 0, 3, -900
    assert error(quantized(model, images(12), opset, quantization=form), model, images(1)[0]) < 0.03


def test_a_head_that_joins_boxes_and_scores_stays_in_float():
    boxes, scores = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3)
    boxes.weight.data *= 500

    def model(x):
        return torch.cat([boxes(x), scores(x).sigmoid()], 1)

    program = torch_onnx_legacy.export(model, (x := images(1)[0]), precision="int8", calibration=[x])
    assert (program(x) - model(x))[:, 4:].abs().max() < 0.01


def test_the_examples_of_a_model_with_state_are_calls_in_a_row():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.last = nn.Linear(32, 32, bias=False), torch.zeros(1, 32)

        def forward(self, x):
            y, self.last = self.layer(self.last), x
            return y

    model, calls = Stream().eval(), list(torch.randn(6, 1, 32) / 100)
    program = torch_onnx_legacy.export(model, calls[0], state=True, precision="int8", calibration=calls)
    program(calls[0])
    assert (program(calls[1]) - model.layer(calls[0])).abs().max() < 5e-4


def test_every_form_of_an_example_gives_the_same_file(tmp_path):
    layer, pairs = nn.Linear(32, 32), [tuple(pair) for pair in torch.randn(3, 2, 2, 32)]

    def file(calibration):
        options = {"input_names": ["first", "second"], "precision": "int8", "calibration": calibration}
        return exported(lambda a, b: layer(a + 2 * b), pairs[0], **options)[1]

    np.savez(tmp_path / "0.npz", *(x.numpy() for x in pairs[0]))
    np.savez(tmp_path / "1.npz", second=pairs[1][1].double().numpy(), first=pairs[1][0].numpy())
    np.savez_compressed(tmp_path / "2.npz", a=pairs[2][0].numpy(), b=pairs[2][1].numpy())
    (tmp_path / "notes.txt").write_text("")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.cat, zip(*pairs))), batch_size=2)
    assert file(pairs) == file(tmp_path) == file(loader) == file({"b": b, "a": a} for a, b in pairs) != file(pairs[:1])


def test_an_image_input_is_calibrated_on_what_the_model_takes():
    model, examples = Images(), [x.sigmoid() for x in images(4)]
    options = {"precision": "int8", "image_inputs": {"x": {"uint8": True, "channels_last": True}}}
    program, proto = exported(model, examples[0], calibration=examples, **options)
    assert proto.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert 0 < program.precision_report.errors["output"].relative < 0.02
