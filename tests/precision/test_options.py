"""What all precisions share: `convert`, the report, verification, targets and bad input."""

import numpy as np
import onnx
import pytest
import torch

import torch_onnx_legacy
from tests.precision.support import IMAGE_AXES, TEXT_AXES, Images, Text, error, exported, ids, images, relative, share
from tests.rewrites.support import python_of
from torch_onnx_legacy import ExportWarning, InvalidArgumentError, UnsupportedOperatorError, VerificationError
from torch_onnx_legacy.pipeline import observing

BOUNDS = {"float16": (0.52, 2e-3), "int8-weights": (0.28, 0.02), "int4-weights": (0.18, 0.15), "int8": (0.28, 0.03)}


@pytest.fixture(scope="module")
def text_file():
    return exported(Text(), ids(2, 5), 20, dynamic_axes=TEXT_AXES, keep_initializers_as_inputs=True)[1]


@pytest.mark.parametrize("precision", BOUNDS)
def test_converting_a_file_in_place(precision, text_file, tmp_path):
    copy = onnx.ModelProto.FromString(text_file.SerializeToString())
    onnx.save(copy, path := tmp_path / "a.onnx", save_as_external_data=True, location="a.onnx.data")
    calibration = [ids(4, 20).numpy(), {"ids": ids(2, 30)}] if precision == "int8" else None
    program = torch_onnx_legacy.convert(path, path, precision=precision, calibration=calibration, external_data=True)
    proto, (size, most) = onnx.load(path), BOUNDS[precision]
    assert share(proto, Text()) < size and error(proto, Text(), ids(3, 7)) < most
    assert 0 < program.precision_report.errors["output"].relative < most
    assert relative(program(ids(1, 2)).numpy(), Text()(ids(1, 2)).detach().numpy()) < most


@pytest.mark.parametrize("precision", ["int4-weights", "int8"])
def test_the_report_is_what_the_files_give_however_they_are_cut_into_parts(precision, monkeypatch):
    model, x = Text(), ids(2, 5)
    whole = exported(model, x, precision=precision, calibration=[x])[1]
    monkeypatch.setattr(observing, "_PART", 1)
    (program, proto), (plain, plain_proto) = (
        exported(model, x, precision=precision, calibration=[x]),
        exported(model, x),
    )
    report, difference = program.precision_report, program(x) - plain(x)
    assert proto == whole and plain.precision_report is None
    assert (report.size, report.float_size) == (proto.ByteSize(), plain_proto.ByteSize())
    expected = float(difference.norm() / plain(x).norm()), float(difference.abs().max())
    assert report.errors["output"] == pytest.approx(expected, rel=0.01)


def test_verification_judges_the_smaller_file_by_a_given_tolerance(tmp_path):
    model, x = Text(), ids(2, 5)
    program = torch_onnx_legacy.export(model, x, precision="int4-weights", verify=True)
    assert str(program.verification).startswith("The float model matches eager PyTorch")
    assert "in ONNX Runtime" in str(program.precision_report)
    assert torch_onnx_legacy.export(model, x, precision="float16", verify={"atol": 0.05}).verification
    with pytest.raises(VerificationError, match="'int4-weights' the file differs in 'output'"):
        torch_onnx_legacy.export(model, x, tmp_path / "a.onnx", precision="int4-weights", verify={"atol": 0.05})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("precision", "form", "kind"),
    [("float16", "qdq", Text), ("int4-weights", "qdq", Text), ("int8", "qdq", Images), ("int8", "qoperator", Images)],
)
def test_on_onnx_runtime_1_2(precision, form, kind):
    python = python_of("onnxruntime-1.2")
    examples = [ids(4, 20)] if kind is Text else images(1)
    options = {"precision": precision, "quantization": form, "calibration": examples, "verify": {"runtime": python}}
    program, _ = exported(kind(), examples[0], target="onnxruntime-1.2", **options)
    report = program.precision_report
    assert "in ONNX Runtime 1.2" in report.measured and report.errors["output"].relative < BOUNDS[precision][1]


def test_a_target_and_avoid_ops_are_obeyed(tmp_path):
    _, proto = exported(Text(), ids(2, 5), 21, precision="int4-weights", avoid_ops=["DequantizeLinear"])
    assert "DequantizeLinear" not in {node.op_type for node in proto.graph.node} and share(proto, Text()) < 0.18
    (path := tmp_path / "t.toml").write_text(
        'format_version = 1\nname = "t"\nmax_opset = 11\nmissing_dtypes = ["float16"]'
    )
    with pytest.raises(UnsupportedOperatorError, match=r"(?s)cannot have precision='float16'.*float16"):
        exported(Text(), ids(2, 5), precision="float16", target=path)


def test_a_model_without_layers_gets_a_warning():
    with pytest.warns(ExportWarning, match="saves nothing"):
        exported(torch.sin, torch.ones(2), precision="int8-weights")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "must be one of 'float16'"),
        ({"precision": None, "calibration": []}, "is for a lower precision"),
        ({}, "needs calibration"),
        ({"calibration": [], "opset_version": 9}, "opsets 10 to 27"),
        ({"precision": "float16", "export_params": False}, "does not go with export_params=False"),
        ({"precision": "int8-weights", "target": "rknn-2.5"}, "would only cost accuracy"),
        ({"calibration": []}, "has no examples"),
        ({"calibration": torch.ones(2, 3, 8, 8)}, "iterable of examples, or a folder, not Tensor"),
        ({"calibration": "nowhere"}, "is not a folder"),
        ({"calibration": [torch.ones(3, 8, 8)]}, r"calibration\[0\].*float32\[3, 8, 8\].*\['batch', 3, 8, 8\]"),
        ({"calibration": [np.ones((1, 3, 8, 8), np.uint8)]}, r"is uint8\[1, 3, 8, 8\]"),
        ({"calibration": [*images(1), images(1)[0].log()]}, r"calibration\[1\].*holds NaN"),
        ({"calibration": [(images(1)[0], torch.ones(2))]}, "takes the example's arguments"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        torch_onnx_legacy.export(Images(), images(1)[0], dynamic_axes=IMAGE_AXES, **{"precision": "int8", **options})
