"""A user's profile states limits, and the export fits the model to them or refuses it."""

import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_onnx_legacy
from tests.harness import assert_matches_eager, assert_refused, export, op_types, randn, run
from tools.probes.example_blocks import chain
from torch_onnx_legacy import InvalidArgumentError, UnsupportedOperatorError
from torch_onnx_legacy.options.targets.checking import check_model
from torch_onnx_legacy.options.targets.loading import load_profile


@pytest.fixture
def profile(tmp_path):
    def write(text):
        (tmp_path / "npu.toml").write_text(f"format_version = 2\nmax_opset = 17\n{text}")
        return tmp_path / "npu.toml"

    return write


def tensors_of(proto):
    graph = onnx.shape_inference.infer_shapes(proto).graph
    computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    return [value.type.tensor_type for value in graph.value_info if value.name in computed]


def attributes_of(proto, op_type, name):
    nodes = [node for node in proto.graph.node if node.op_type == op_type]
    return [onnx.helper.get_node_attr_value(node, name) for node in nodes]


@pytest.mark.parametrize("block", ["windows", "attention", "pixel shuffle", "pixel unshuffle", "decoding"])
def test_no_tensor_has_more_axes_than_the_highest_rank(profile, block):
    proto = assert_matches_eager(*chain([block]), target=profile("max_rank = 4"))
    assert max(len(x.shape.dim) for x in tensors_of(proto)) == 4


def test_an_output_of_too_many_axes_is_refused(profile):
    assert_refused(lambda x: x[None], *randn((2, 2, 2, 2)), match="at most 4 axes, not 5", target=profile("max_rank=4"))


@pytest.mark.parametrize("block", ["choice", "bool mask", "filled mask", "top two"])
def test_logic_and_indices_become_float_arithmetic(profile, block):
    target = profile('assume_finite = true\nmissing_dtypes = ["bool", "int64"]')
    proto = assert_matches_eager(*chain([block]), target=target)
    assert {x.elem_type for x in tensors_of(proto)} == {onnx.TensorProto.FLOAT}


def test_a_choice_that_hides_nan_is_not_made_by_products(profile):
    def model(x):
        return torch.where(x > 0, x.log(), 0)

    assert_matches_eager(model, *randn((1, 9)), target=profile('assume_finite = true\nmissing_dtypes = ["bool"]'))
    assert_refused(model, *randn((1, 9)), match="aten::where", target="ncnn-2026.10")


def test_windows_and_groups_are_taken_apart_to_their_limits(profile):
    target = profile("[limits]\nMaxPool = {kernel_shape = 3}\nAveragePool = {kernel_shape = 4}\nConv = {group = 2}")
    model = nn.Sequential(nn.Conv2d(6, 6, 3, 1, 1, groups=6), nn.MaxPool2d(9, 1, 4), nn.AvgPool2d(8))
    proto = assert_matches_eager(model, *randn((1, 6, 16, 16)), target=target)
    assert attributes_of(proto, "Conv", "group") == [2, 2, 2]
    assert max(map(max, attributes_of(proto, "MaxPool", "kernel_shape"))) == 3
    assert max(map(max, attributes_of(proto, "AveragePool", "kernel_shape"))) == 4


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_unrolled(profile, layer):
    target = profile('static_shapes = true\navoid_ops = ["LSTM", "GRU", "RNN"]')
    proto = assert_matches_eager(layer(3, 4, 2, bidirectional=True), *randn((3, 2, 3)), target=target)
    assert layer.__name__ not in op_types(proto)


def test_static_shapes_rule_out_dynamic_axes_and_sizes_that_depend_on_data():
    with pytest.raises(InvalidArgumentError, match=r"mnn-3.6 takes only static shapes, but axis 0 .*x0"):
        export(nn.ReLU(), *randn((2, 3), (4, 3)), target="mnn-3.6")
    assert_refused(lambda x: x[x > 0], *randn((1, 6)), match=r"x\[x > 0\]", target="mnn-3.6")


@pytest.mark.parametrize(
    "model",
    [
        lambda x, keep: (x + (1 - keep) * torch.finfo(x.dtype).min).softmax(-1),
        lambda x, keep: x.masked_fill(keep == 0, -1e9).softmax(-1),
        lambda x, keep: F.scaled_dot_product_attention(x, x, x, keep[..., :3] > 0),
        lambda x, keep: F.normalize(x * keep[..., 3:], dim=-1),
        lambda x, keep: (x * keep).clamp(max=1e30),
    ],
)
def test_constants_fit_float16(profile, model):
    args = torch.randn(1, 3, 4), torch.tensor([[[1.0, 1, 0, 0]]])
    proto = assert_matches_eager(model, args, target=profile('precision = "float16"\nassume_finite = true'))
    stored = [*proto.graph.initializer, *attributes_of(proto, "Constant", "value")]
    floats = [onnx.numpy_helper.to_array(x) for x in stored if x.data_type == x.FLOAT]
    numbers = [abs(x) for own in floats for x in own.flat if x and math.isfinite(x)]
    assert 2**-24 <= min(numbers) <= max(numbers) <= 65504


def test_a_constant_that_float16_cannot_hold_is_refused():
    assert_refused(lambda x: x * 1e6, *randn((1, 4)), match="cannot hold the constant 1e.06", target="qnn-2.7")


def test_check_names_ranks_limits_forms_and_dynamic_axes(profile):
    model = nn.Sequential(nn.MaxPool2d(9), nn.PixelUnshuffle(2), nn.Softmax(0))
    proto = export(model, *randn((2, 1, 18, 18), (3, 1, 18, 18)), opset=13)
    text = "static_shapes = true\nmax_rank = 4\n[limits]\nMaxPool = {kernel_shape = 7}"
    found = " ".join(map(str, check_model(proto, load_profile(profile(text)))))
    assert all(words in found for words in ("dynamic axis", "4 axes, not 6", "kernel_shape of at most 7"))
    problems = check_model(export(model, *randn((2, 1, 18, 18)), opset=13), load_profile("mnn-3.6"))
    assert "Softmax in the form 'x4b axis=0'" in " ".join(map(str, problems))


@pytest.mark.parametrize("options", [{"target": "mnn-3.6"}, {"opset_version": 9}])
def test_an_image_input_in_reverse_order(options):
    model, x, camera = nn.Conv2d(3, 2, 3, 1, 1), torch.rand(1, 3, 4, 4), {"bgr": True, "channels_last": True}
    program = torch_onnx_legacy.export(model, x, image_inputs={"input": camera}, **options)
    torch.testing.assert_close(program(x.flip(1).movedim(1, -1)), model(x))


def test_convert_fits_a_file_and_names_the_node_that_does_not_fit():
    model, (x,) = chain(["windows", "gru"])
    proto = torch_onnx_legacy.convert(export(model, x, opset=17), target="opencv-4.14", opset_version=13).model_proto
    assert check_model(proto, load_profile("opencv-4.14")) == []
    torch.testing.assert_close(run(proto, x)[0], model(x))
    with pytest.raises(UnsupportedOperatorError, match=r"(?s)ArgMax: '/ArgMax'.*ncnn-2026.10"):
        torch_onnx_legacy.convert(export(lambda x: x.argmax(1), x, assume_finite=True), target="ncnn-2026.10")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('static_shapes = "yes"', "3: static_shapes must be true or false"),
        ('precision = "float61"', "3: unknown precision 'float61'.*'float16'"),
        ("[limits]\nMaxPool = {kernel = 7}", "4: unknown attribute 'kernel'.*'kernel_shape'"),
        ("[limits]\nMaxPool = 7", "4: MaxPool must give each attribute's highest value"),
        ("[forms]\nmax_rank = 4", r"4: max_rank must come before the line \[forms\]"),
    ],
)
def test_a_mistake_in_a_limit_is_named_with_its_line(profile, text, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load_profile(profile(text))
