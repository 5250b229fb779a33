import onnx
import pytest
import torch
from torch import nn

import torch_onnx_legacy
from tests.harness import assert_stops, randn
from tests.precision.support import IMAGE_AXES, TEXT_AXES, Images, Text, count, error, exported, ids, images, share

# The most of the float size, and the least and the most error.
BOUNDS = {"int8-weights": (0.28, 1e-4, 0.02), "int4-weights": (0.18, 0.02, 0.15)}


@pytest.mark.parametrize("opset", [7, 11, 13, 21])
@pytest.mark.parametrize("precision", BOUNDS)
def test_a_tied_embedding_is_stored_once(precision, opset):
    model, (size, least, most) = Text(), BOUNDS[precision]
    _, proto = exported(model, ids(2, 5), opset, precision=precision, dynamic_axes=TEXT_AXES)
    assert share(proto, model) < size and least < error(proto, model, ids(3, 7)) < most
    assert count(proto, "DequantizeLinear") == 2 * (opset >= (13 if precision == "int8-weights" else 21))


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(100, 75), (2, 3, 100)),
        (lambda: nn.Linear(99, 74), (2, 99)),
        (lambda: nn.Linear(99, 75), (2, 99)),
        (lambda: nn.Conv1d(40, 40, 5), (1, 40, 9)),
        (lambda: nn.ConvTranspose2d(40, 20, 3), (1, 40, 2, 2)),
        (lambda: nn.LSTM(48, 32, bidirectional=True), (3, 1, 48)),
    ],
)
def test_layers_of_any_size(layer, shape, precision, opset):
    torch.manual_seed(0)
    model, x = layer().eval(), torch.randn(shape)
    _, proto = exported(model, x, opset, precision=precision)
    assert share(proto, model) < 0.4 and error(proto, model, x) < BOUNDS[precision][2]


@pytest.mark.parametrize("shape", [(), (1, 1), (0, 3), (2, 1, 3)])
@pytest.mark.parametrize("precision", BOUNDS)
def test_an_embedding_of_static_indices(precision, shape):
    table, rows = Text().table, ids(*shape)
    program, _ = exported(table, rows, precision=precision)
    torch.testing.assert_close(program(rows), table(rows), rtol=0, atol=0.1)


def test_weights_that_are_on_the_grid_come_back_exactly():
    model = nn.Linear(64, 32, bias=False).eval()
    model.weight.data = ((torch.arange(2048) * 7 % 16 - 5) * 2.0 ** (torch.arange(2048) // 32 % 5)).reshape(32, 64)
    model.weight.data[3] = 0
    assert error(exported(model, torch.eye(64), precision="int4-weights")[1], model, torch.eye(64)) == 0


def test_buffers_and_weights_with_infinities_stay_in_float():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("filters", torch.randn(64, 64))
            self.masks, self.layer = nn.Embedding(64, 64), nn.Linear(64, 64)
            self.masks.weight.data[0, 1:] = -torch.inf

        def forward(self, x, row):
            return x @ self.filters.T, (x + self.masks(row)).softmax(-1), self.layer(x)

    model, args = Model().eval(), (torch.randn(2, 64), torch.tensor([0, 1]))
    errors = exported(model, args, precision="int8-weights")[0].precision_report.errors
    assert [x.largest > 0 for x in errors.values()] == [False, False, True]


def test_subgraphs_read_the_smaller_weights():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(128, 128)

        def forward(self, x):
            for _ in range(x.size(0)):
                x = self.layer(x).tanh() if bool(x.sum() > 0) else x + 1
            return x

    model = Model().eval()
    for precision in ("int8-weights", "float16"):
        script, x = torch.jit._script.script(model), torch.rand(2, 128)
        _, proto = exported(script, x, precision=precision, dynamic_axes={"x": [0]})
        assert count(proto, "Loop") == 1 and share(proto, model) < 0.55 and error(proto, model, x[:1]) < 0.02


def test_names_and_guards_are_those_of_the_float_file():
    layer = nn.Linear(64, 64)

    def model(x):
        return layer(x) if x.shape[0] > 2 else x

    options = {"input_names": ["x0"], "dynamic_axes": {"x0": {0: "n"}}, "output_names": ["y"], "metadata": {"a": "b"}}
    plain, small = (exported(model, randn((3, 64)), precision=p, **options)[1] for p in ("float32", "int4-weights"))
    assert {node.name for node in plain.graph.node} < {node.name for node in small.graph.node}
    assert (plain.graph.input, plain.graph.output) == (small.graph.input, small.graph.output)
    assert plain.metadata_props == small.metadata_props
    assert_stops(small, randn((1, 64)))


def test_a_half_model_keeps_its_dtype():
    model = Text().half()
    _, proto = exported(model, ids(2, 5), precision="int4-weights")
    assert share(proto, model) < 0.36 and error(proto, model, ids(2, 5)) < 0.15


@pytest.mark.parametrize("precision", ["float16", "int4-weights", "int8"])
def test_weights_that_come_from_a_checkpoint_later(precision, tmp_path):
    model, options = Images(), {"precision": precision, "dynamic_axes": IMAGE_AXES, "calibration": images(3)}
    with torch_onnx_legacy.enable_fake_mode():
        empty = Images()
    program = torch_onnx_legacy.export(empty, images(1)[0], **options)
    with pytest.raises(torch_onnx_legacy.InvalidArgumentError, match="apply_weights"):
        program.save(tmp_path / "a.onnx")
    program.apply_weights(model.state_dict())
    program.save(tmp_path / "a.onnx", external_data=True)
    assert error(onnx.load(tmp_path / "a.onnx"), model, images(2)[0]) < 0.1
    assert program.precision_report == exported(model, images(1)[0], **options)[0].precision_report
