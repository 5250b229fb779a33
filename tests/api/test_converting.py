"""`convert`: what it keeps, its errors, its files and its verification."""

import io
import os
import tracemalloc

import numpy as np
import onnx
import pytest
import torch

from tests.importing.support import assert_converts, assert_same, converted, floats, model, op_types, results
from torch_onnx_legacy import (
    ExportWarning,
    InvalidArgumentError,
    ONNXProgram,
    UnsupportedOperatorError,
    VerificationError,
    WeightsChangedError,
    WriteError,
    convert,
    export,
)
from torch_onnx_legacy.encoding import writer
from torch_onnx_legacy.rewrites import table

FEED = {"x": floats(3, 40)}


def network():
    graph = """(float[batch, 40] x) => (float[batch, 40] y)
    { [fc] h = MatMul (x, w) [norm] n = LayerNormalization (h, gain) [act] y = Gelu (n) }"""
    return model(20, graph, w=floats(40, 40), gain=floats(40))


def saved(folder, location="model.onnx.data", name="model.onnx"):
    onnx.save(network(), path := folder / name, save_as_external_data=True, location=location)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_names_axes_and_metadata_are_kept():
    original = network()
    original.doc_string, original.model_version, original.graph.doc_string = "A model.", 7, "A graph."
    original.graph.input[0].doc_string, original.graph.node[0].doc_string = "Features.", "A layer."
    onnx.helper.set_model_props(original, {"labels": "a,b", "stage": "old"})
    before = original.SerializeToString()
    proto = assert_converts(original, FEED, metadata={"stage": "new"})
    assert original.SerializeToString() == before
    assert (proto.graph.input, proto.graph.output) == (original.graph.input, original.graph.output)
    assert (proto.doc_string, proto.model_version, proto.graph.doc_string) == ("A model.", 7, "A graph.")
    assert {entry.key: entry.value for entry in proto.metadata_props} == {"labels": "a,b", "stage": "new"}
    assert [tensor.name for tensor in proto.graph.initializer] == ["w", "gain"]
    nodes = {node.name: node for node in proto.graph.node}
    assert nodes["fc"].doc_string == "A layer." and nodes["norm"].output == ["n"] and "norm/ReduceMean" in nodes


def test_the_program_runs_prints_and_saves(tmp_path):
    program = convert(network())
    assert isinstance(program, ONNXProgram) and "opset=11" in repr(program) and "Erf(" in str(program)
    want = torch.from_numpy(results(network(), FEED)[0])
    torch.testing.assert_close(program(torch.from_numpy(FEED["x"])), want)
    torch.testing.assert_close(program(**FEED), want)
    np.testing.assert_array_equal(program.weights["w"], floats(40, 40))
    program.save(tmp_path / "a.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == convert(network()).model_proto.SerializeToString()
    with pytest.raises(InvalidArgumentError, match=r"\['x'\]"):
        program(z=FEED["x"])


def test_a_weight_that_is_also_an_input_stays_one_unless_asked():
    original = network()
    original.graph.input.append(onnx.helper.make_tensor_value_info("gain", onnx.TensorProto.FLOAT, [40]))
    assert_converts(original, FEED, {**FEED, "gain": -floats(40)})
    for options in ({"keep_initializers_as_inputs": False}, {"target": "onnxruntime-1.2"}):
        assert [x.name for x in assert_converts(original, FEED, **options).graph.input] == ["x"]


def test_a_batch_norm_is_folded_and_leaves_its_name():
    graph = """(float[1, 4, 5] x) => (float[1, 4, 5] y)
    { c = Conv (x, w) n = BatchNormalization (c, g, g, g, v) y = Relu (n) }"""
    original = model(15, graph, w=floats(4, 4, 1), g=floats(4), v=floats(4) ** 2)
    proto = assert_converts(original, {"x": floats(1, 4, 5)})
    assert op_types(proto) == ["Conv", "Relu"] and proto.graph.node[0].output == ["n"]


def test_every_node_at_fault_is_named_with_the_lowest_opset(tmp_path):
    graph = """(float[2, 3] x, int64[1] axes, bool c) => (float[?, ?] y) {
      [first] a = ReduceSum (x, axes) b = Gelu (a) [second] d = ReduceMax (x, axes) [unused] u = ReduceMin (x, axes)
      e = If (c) <then_branch = t () => (float[?, ?] p) { p = ReduceSum (x, axes) },
                  else_branch = f () => (float[?, ?] q) { q = Neg (x) }> y = Sum (b, d, e) }"""
    (path := tmp_path / "out.onnx").write_bytes(b"earlier")
    with pytest.raises(UnsupportedOperatorError) as caught:
        convert(model(20, graph), path)
    message = str(caught.value)
    assert "3 nodes" in message and "ReduceSum: 'first', the node that gives 'p'" in message and "'second'" in message
    assert "opset_version=18" in message and caught.value.operators == ("ReduceSum", "ReduceMax")
    assert path.read_bytes() == b"earlier"
    assert_converts(model(20, graph), {"x": floats(2, 3), "axes": np.array([1]), "c": np.array(True)}, opset=18)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": [1]}, r"\['x'\].*\['batch'\]"),
        ({"x": [1, 41]}, r"has the shape \['batch', 40\]"),
        ({"x": [1]}, "has the shape"),
        ({"x": [-1, 40]}, "list of sizes"),
        ([1, 40], "must be a dict"),
    ],
)
def test_wrong_input_shapes(shapes, message):
    with pytest.raises(InvalidArgumentError, match=message):
        convert(network(), input_shapes=shapes)


@pytest.mark.parametrize("cut", [0, 10, 3000, -4])
def test_a_truncated_file_gets_one_line(cut, tmp_path):
    original = network()
    del original.opset_import[1:]
    (path := tmp_path / "a.onnx").write_bytes(original.SerializeToString()[:cut])
    with pytest.raises(InvalidArgumentError, match=r"^[^\n]*(empty|truncated)\.$"):
        convert(path)


def test_a_model_that_is_not_valid():
    with pytest.raises(InvalidArgumentError, match="call export"):
        convert(torch.nn.ReLU())
    with pytest.raises(InvalidArgumentError, match="'t', which nothing gives"):
        convert(model(18, "(float[4] x) => (float[4] y) { y = Relu (t) }"))
    with pytest.raises(InvalidArgumentError, match="pip install -U onnx"):
        convert(model(999, "(float[4] x) => (float[4] y) { y = Relu (x) }"))
    with pytest.raises(UnsupportedOperatorError, match="has no Wobble"):
        convert(model(18, "(float[4] x) => (float[4] y) { y = Wobble (x) }"))
    original = network()
    original.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(InvalidArgumentError, match="'w' does not hold"):
        convert(original)


def test_external_data_is_left_as_it_was(tmp_path):
    path = saved(tmp_path)
    before = contents(tmp_path)
    convert(path, tmp_path / "new.onnx", external_data=True, verify=True)
    assert before.items() < contents(tmp_path).items()
    assert_same(results(onnx.load(tmp_path / "new.onnx"), FEED), results(network(), FEED))
    with pytest.raises(InvalidArgumentError, match="Pass the model's path"):
        convert(onnx.load(path, load_external_data=False))


def test_external_data_is_streamed(tmp_path):
    table = np.zeros((1 << 14, 1 << 10), np.float32)
    original = model(20, "(int64[n] ids) => (float[n, 1024] y) { t = Gather (table, ids) y = Gelu (t) }", table=table)
    onnx.save(original, tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    tracemalloc.start()
    try:
        convert(tmp_path / "a.onnx", tmp_path / "b.onnx")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()
    assert (tmp_path / "b.onnx").stat().st_size > table.nbytes


def test_converting_in_place(tmp_path, monkeypatch):
    path = saved(tmp_path)
    before, write = contents(tmp_path), writer.write

    def full_disk(parts, file, advance):
        write(parts, file, advance)
        if isinstance(parts[0], bytes) and b"torch_onnx_legacy" in parts[0]:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(WriteError):
        patch.setattr(writer, "write", full_disk)
        convert(path, path, external_data=True)
    assert contents(tmp_path) == before
    program = convert(path, path, external_data=True)
    assert onnx.load(path).opset_import[0].version == 11
    for proto in (onnx.load(path), program.model_proto):
        assert_same(results(proto, FEED), results(network(), FEED))


@pytest.mark.parametrize("output", ["new.onnx", "new.onnx.data"])
def test_another_output_never_replaces_the_old_data(output, tmp_path):
    path = saved(tmp_path, "new.onnx.data")
    before = contents(tmp_path)
    with pytest.raises(InvalidArgumentError, match="which the model needs"):
        convert(path, tmp_path / output, external_data=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("location", ["../weights", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    proto = onnx.load(saved(tmp_path, "weights"), load_external_data=False)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link").symlink_to(tmp_path / "weights")
    proto.graph.initializer[0].external_data[0].value = (
        str(tmp_path / "weights") if location == "absolute" else location
    )
    (folder / "a.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InvalidArgumentError, match="outside the model's folder"):
        convert(folder / "a.onnx")


def test_a_download_cache_links_both_files_into_one_folder(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    saved(blobs, "weights", "1234")
    (blobs / "weights").rename(blobs / "5678")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("model.onnx", "1234"), ("weights", "5678")):
        (tmp_path / "snapshot" / name).symlink_to(blobs / blob)
    assert_same(results(convert(tmp_path / "snapshot" / "model.onnx").model_proto, FEED), results(network(), FEED))


def test_data_that_is_short_missing_or_changed(tmp_path):
    program, data = convert(path := saved(tmp_path)), tmp_path / "model.onnx.data"
    os.truncate(data, 100)
    with pytest.raises(WeightsChangedError):
        program.save(io.BytesIO())
    with pytest.raises(InvalidArgumentError, match="truncated"):
        convert(path)
    data.unlink()
    with pytest.raises(InvalidArgumentError, match="cannot be read"):
        convert(path)


def test_verification_finds_a_wrong_rule_and_writes_nothing(tmp_path, monkeypatch):
    report = convert(network(), verify=True).verification
    assert report.passed and len(report.checks) == 2 and "matches the old one" in str(report)
    [own, *_] = table.RULES[table.When.LACKING]["Gelu"]
    wrong = own._replace(build=lambda g, x: g.op("Relu", x))
    monkeypatch.setitem(table.RULES[table.When.LACKING], "Gelu", [wrong])
    with pytest.raises(VerificationError, match=r"inputs\[0\], output 'y'.*the old one"):
        convert(network(), tmp_path / "a.onnx", verify={"inputs": [FEED]})
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = RandomNormalLike (x)", "it is random"),
        ("y = local.Warp (x)", "old file does not load"),
        ("s = Constant <value_ints = [13, 17]> () y = Reshape (x, s)", "no made-up inputs"),
    ],
)
def test_what_cannot_be_verified_is_a_warning(nodes, message):
    with pytest.warns(ExportWarning, match=message):
        program = convert(model(18, f"(float[n, m] x) => (float[?, ?] y) {{ {nodes} }}"), verify=True)
    assert program.verification.status == "not verified"


def test_a_transformer_layer_from_a_new_opset():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, dropout=0.0)
    program = export(layer, torch.randn(2, 3, 8), opset_version=23, dynamic_axes={"src": [0, 1]})
    assert converted(program.model_proto, verify=True).ir_version == 6
