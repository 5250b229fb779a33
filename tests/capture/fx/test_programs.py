"""Exported programs, their files and their graph modules as the model."""

import json
import zipfile

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.harness import op_types
from torch_onnx_legacy import CaptureError, InvalidArgumentError, export, verify
from torch_onnx_legacy.cli.main import main


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
        self.body[2].weight = self.body[0].weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, power, *, shift):
        self.calls += 1
        y = self.body(x)
        with torch.no_grad():
            y = y**power + shift
        return {"y": y.reshape(x.shape[0] * 2, 2) + self.calls, "none": None, "rows": x.shape[0]}


def call(rows):
    return (torch.randn(rows, 4), 2), {"shift": torch.randn(rows, 1)}


@pytest.fixture(scope="module")
def model():
    return Model().eval()


@pytest.fixture(scope="module")
def program(model):
    n = Dim("n")
    return torch.export.export(model, *call(3), dynamic_shapes={"x": {0: n}, "power": None, "shift": {0: n}})


@pytest.fixture(scope="module")
def archive(program, tmp_path_factory):
    torch.export.save(program, path := tmp_path_factory.mktemp("programs") / "model.pt2")
    return path


@pytest.mark.parametrize("form", ["program", "decomposed", "archive"])
def test_a_program_brings_its_example_axes_and_names(form, model, program, archive):
    given = archive if form == "archive" else program.run_decompositions() if form == "decomposed" else program
    exported = export(given, opset_version=9, verify=True, state=False)
    args, kwargs = call(7)
    got = exported(*args, **kwargs)
    assert model.calls == 0
    torch.testing.assert_close(got["y"], (model.body(args[0]) ** 2 + kwargs["shift"]).reshape(14, 2) + 1)
    assert got["rows"] == 7 and got["none"] is None
    graph = exported.model_proto.graph
    assert [(x.name, x.type.tensor_type.shape.dim[0].dim_param) for x in graph.input] == [
        ("x", "x_dim_0"),
        ("shift", "x_dim_0"),
    ]
    assert {"body.0.bias", "body.2.bias"} < set(exported.weights) and len(exported.weights) == 4
    assert "/body/body.1/Relu" in [node.name for node in graph.node]


def test_another_example_and_other_names(program, archive, tmp_path):
    args, kwargs = call(1)
    options = {"input_names": ["a", "b"], "dynamic_axes": {"a": {0: "batch"}}}
    exported = export(program, args, tmp_path / "model.onnx", kwargs=kwargs, state=False, **options)
    assert {x.type.tensor_type.shape.dim[0].dim_param for x in exported.model_proto.graph.input} == {"batch"}
    assert verify(tmp_path / "model.onnx", archive, state=False).passed


def test_what_does_not_fit_the_program_is_named(program):
    with pytest.raises(CaptureError, match=r"specialized axis 1 \('width'\) of 'x' to 4"):
        export(program, dynamic_axes={"x": {1: "width"}})
    args, kwargs = call(3)
    with pytest.raises(InvalidArgumentError, match="takes 2 for 'power'"):
        export(program, (args[0], 3), kwargs=kwargs)
    with pytest.raises(InvalidArgumentError, match=r"for 'x', but the example has torch.float32\[3, 5\]"):
        export(program, (torch.randn(3, 5), 2), kwargs=kwargs)
    with pytest.raises(InvalidArgumentError, match=r"takes \['x', 'power', 'shift'\]"):
        export(program, args[0])


@pytest.mark.parametrize("capture", [None, "export"])
def test_graph_modules(capture):
    layers, examples = nn.Sequential(nn.Linear(4, 2), nn.Tanh()), (torch.randn(3, 4), torch.randn(1, 4))
    unlifted = torch.export.export(layers, examples[:1], dynamic_shapes=({0: Dim("n")},)).module()
    for module in (torch.fx.symbolic_trace(layers), unlifted):
        exported = export(module, examples[0], capture=capture, dynamic_shapes=({0: Dim("n")},))
        torch.testing.assert_close(exported(examples[1]), layers(examples[1]))
        assert op_types(exported.model_proto) == ["Gemm", "Tanh"] and set(exported.weights) == {"0.weight", "0.bias"}


def test_the_command_line_takes_a_file_and_a_capture(archive, tmp_path, capsys):
    output = tmp_path / "a.onnx"
    assert main(["export", str(archive), "-o", str(output), "--verify", "--no-state"]) == 0
    assert [x.name for x in onnx.load(output).graph.input] == ["x", "shift"]
    (source := tmp_path / "counts.py").write_text("def model(x):\n    return x * sum(range(len(x)))\n")
    flags = ["export", f"{source}:model", "-o", str(output), "--input", "x:float32[n=2]", "--capture", "export"]
    assert main(flags) == 1
    assert "('n') of 'x' is fixed at 2" in capsys.readouterr().err


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("place", ["example", "size", "guard"])
def test_a_file_s_code_is_never_run(place, archive, tmp_path):
    mark, changed = tmp_path / "mark", tmp_path / "changed.pt2"
    code = f"open({str(mark)!r}, 'w')"
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(changed, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if place == "example" and "sample_inputs" in name:
                torch.save(Trap(mark), tmp_path / "trap.pt")
                data = (tmp_path / "trap.pt").read_bytes()
            elif place == "size" and name.endswith("models/model.json"):
                data = data.replace(b'"Symbol(', f'"{code} and Symbol('.encode())
            elif place == "guard" and name.endswith("models/model.json"):
                data = json.dumps({**json.loads(data), "guards_code": [code]})
            target.writestr(name, data)
    if place == "guard":
        export(changed, verify=True, state=False)
    else:
        with pytest.raises(InvalidArgumentError, match="cannot be read"):
            export(changed)
    assert not mark.exists()


def test_a_missing_or_broken_file(tmp_path):
    with pytest.raises(InvalidArgumentError, match="There is no file"):
        export(tmp_path / "model.pt2")
    (tmp_path / "model.pt2").write_bytes(b"no archive")
    with pytest.raises(InvalidArgumentError, match="cannot be read"):
        export(tmp_path / "model.pt2")


@pytest.mark.parametrize("form", ["module", "program"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_model_quantized_by_pt2e_keeps_its_qdq_form(form, per_channel):
    pt2e = pytest.importorskip("torchao.quantization.pt2e")
    from torchao.quantization.pt2e import quantize_pt2e, quantizer

    def spec(low, observer, scheme, **more):
        return quantizer.QuantizationSpec(torch.int8, observer, low, 127, scheme, **more)

    activation = spec(-128, pt2e.MinMaxObserver, torch.per_tensor_affine)
    weight = spec(-127, pt2e.MinMaxObserver, torch.per_tensor_symmetric)
    if per_channel:
        weight = spec(-127, pt2e.PerChannelMinMaxObserver, torch.per_channel_symmetric, ch_axis=0)

    class Layers(quantizer.Quantizer):
        def annotate(self, module):
            for node in module.graph.nodes:
                if node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
                    inputs = dict(zip(node.args, (activation, weight)))
                    node.meta["quantization_annotation"] = quantizer.QuantizationAnnotation(inputs, activation)
            return module

        def validate(self, module):
            pass

    layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 5)).eval()
    x, shapes = torch.randn(16, 2, 4, 4), ({0: Dim("n")},)
    prepared = quantize_pt2e.prepare_pt2e(torch.export.export(layers, (x,), dynamic_shapes=shapes).module(), Layers())
    prepared(x)
    module = quantize_pt2e.convert_pt2e(prepared)
    given = module if form == "module" else torch.export.export(module, (x,), dynamic_shapes=shapes)
    exported = export(given, x, opset_version=13, dynamic_shapes=shapes)
    types = op_types(exported.model_proto)
    assert (types.count("QuantizeLinear"), types.count("DequantizeLinear")) == (4, 6)
    step = next(node.args[1] for node in reversed(module.graph.nodes) if "dequantize" in node.name)
    torch.testing.assert_close(exported(x[:5]), module(x[:5]), rtol=0, atol=1.5 * step)


def test_a_graph_module_s_nodes_keep_the_paths_of_the_model_that_it_was_made_from():
    block, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.randn(2, 3)
    module = torch.export.export(nn.Sequential(block, nn.Tanh()), (x,)).module()
    program, traced = export(module, x, capture="export"), export(nn.Sequential(block, nn.Tanh()), x)
    assert [x.name for x in program.model_proto.graph.node] == [x.name for x in traced.model_proto.graph.node]
    torch.testing.assert_close(program(x), module(x))
