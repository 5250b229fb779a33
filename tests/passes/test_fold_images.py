"""`image_inputs`: the file takes pixels, and gives what the model gives for them once they are normalized."""

import pytest
import torch
from torch import nn

from tests import harness
from torch_onnx_legacy import InvalidArgumentError, export, verify

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CAMERA = {"uint8": True, "channels_last": True, "bgr": True, "mean": MEAN, "std": STD}


def normalized(pixels):
    return ((pixels.flip(-1) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).movedim(-1, -3)


def conv_norm(**options):
    model = nn.Sequential(nn.Conv2d(3, 6, 3, **options), nn.BatchNorm2d(6)).eval()
    model[1].running_mean.normal_()
    return model


class Residual(nn.Conv2d):
    def forward(self, input):
        return super().forward(input) + input


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize(
    ("make", "nodes"),
    [
        (lambda: conv_norm(bias=False), "Conv"),
        (lambda: conv_norm(padding=1), "Sub Conv"),
        (lambda: conv_norm(groups=3), "Sub Mul Gather Conv"),
        (lambda: Residual(3, 3, 1), "Sub Mul Gather Conv Add"),
    ],
)
def test_normalization_folds_into_the_convolution_where_that_is_exact(make, nodes, capture):
    model, axes = make(), {"input": {0: "batch", 2: "height"}}
    program = export(
        model, torch.randn(2, 3, 6, 5), image_inputs={"input": CAMERA}, dynamic_axes=axes, capture=capture, verify=True
    )
    assert program.verification.passed
    assert harness.op_types(program.model_proto) == ["Cast", "Transpose", *nodes.split()]
    sizes = program.model_proto.graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_param or size.dim_value for size in sizes] == ["batch", "height", 5, 3]
    pixels = torch.randint(256, (3, 9, 5, 3), dtype=torch.uint8)
    torch.testing.assert_close(program(pixels), model(normalized(pixels)), atol=1e-5, rtol=1e-4)


def test_floats_fold_into_groups_and_leave_no_node():
    model, x = conv_norm(groups=3), torch.rand(1, 3, 5, 5) * 255
    form = {"mean": torch.tensor(MEAN), "std": STD, "scale": 1 / 255}
    program = export(model, x, image_inputs={"input": form}, opset_version=7)
    assert harness.op_types(program.model_proto) == ["Conv"]
    torch.testing.assert_close(program(x), model(normalized(x.movedim(1, -1).flip(-1))), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("options", [{"avoid_ops": ["Sub"]}, {"export_params": False}, {"outputs": ["0"]}])
def test_it_holds_with_other_options_and_without_a_batch(options):
    model = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1))
    program = export(model, torch.randn(3, 4, 4), image_inputs={"input": CAMERA}, op_level_debug=True, **options)
    assert program.verification.passed and program.verification.first_mismatch is None
    assert set(options.get("avoid_ops", ())).isdisjoint(harness.op_types(program.model_proto))
    pixels = torch.randint(256, (4, 4, 3), dtype=torch.uint8)
    torch.testing.assert_close(program(pixels), model(normalized(pixels)), atol=1e-5, rtol=1e-4)


def test_a_file_is_verified_against_the_form_that_is_given(tmp_path):
    model, x = conv_norm(), torch.randn(1, 3, 5, 5)
    export(model, x, path := tmp_path / "a.onnx", image_inputs={"input": CAMERA})
    assert verify(path, model, x, image_inputs={"input": CAMERA}).passed
    assert verify(path, model, x, image_inputs={"input": CAMERA | {"std": 0.5}}).status == "failed"


@pytest.mark.parametrize(
    ("forms", "message"),
    [
        (["input"], "must be a dict"),
        ({"image": {}}, "no input"),
        ({"input": {"nhwc": True}}, "'nhwc' is none of"),
        ({"input": {"mean": [0.5, 0.5]}}, "each of the 3 channels"),
        ({"input": {"std": [1, 0, 1]}}, "must not be 0"),
        ({"input": {"scale": float("nan")}}, "finite"),
        ({"input": {"uint8": "yes"}}, "True or False"),
    ],
)
def test_a_bad_form_is_explained(forms, message):
    with pytest.raises(InvalidArgumentError, match=message):
        export(conv_norm(), torch.randn(1, 3, 5, 5), image_inputs=forms)


def test_the_example_is_what_the_model_takes():
    with pytest.raises(InvalidArgumentError, match="what the model takes"):
        export(conv_norm(), torch.zeros(1, 5, 5, 3, dtype=torch.uint8), image_inputs={"input": CAMERA})
