"""The command `convert`."""

import onnx
import pytest

from tests.importing.support import floats, model

GRAPH = "(float[batch, length, 8] x) => (float[batch, length, 8] y) { n = LayerNormalization (x, w) y = Gelu (n) }"


@pytest.fixture(autouse=True)
def old_file(cli):
    onnx.save(model(20, GRAPH, w=floats(8)), "in.onnx")


def test_it_converts_and_verifies(cli):
    result = cli("convert in.onnx -o out.onnx --opset 9 --verify --metadata a=b")
    assert result.status == 0 and "matches the old one" in result.out and "Wrote out.onnx at opset 9." in result.out
    proto = onnx.load("out.onnx")
    assert proto.opset_import[0].version == 9 and proto.metadata_props[0].value == "b"


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [("x[1,5,8]", [1, 5, 8]), ("x:float32[1, ?, 8]", [1, "length", 8]), ("length=5", ["batch", 5, 8])],
)
def test_input_fixes_axes(cli, spec, sizes):
    assert cli("convert in.onnx -o in.onnx --target onnxruntime-1.2 --input", spec).status == 0
    graph = onnx.load("in.onnx").graph
    for value in (*graph.input, *graph.output):
        assert [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim] == sizes


def test_a_refusal_has_the_status_1(cli):
    result = cli("convert in.onnx -o out.onnx --avoid Mul,Div")
    assert result.status == 1 and "LayerNormalization: the node that gives 'n'" in result.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("nets.py", "is not an ONNX model"),
        ("absent.onnx", "No such file"),
        ("in.onnx --input x", "the form is NAME[SIZES]"),
        ("in.onnx --input x[1,-2,8]", "is not a size"),
        ("in.onnx --input y[1]", "['x']"),
        ("in.onnx --opset 3", "opset_version"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, words, tmp_path):
    cli(f"convert -o out.onnx {arguments}").assert_one_line(words)
    assert not (tmp_path / "out.onnx").exists()
