"""`dynamo_export`, its options, and the two functions that came before it."""

import json
import logging
import sys
import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import torch_onnx_legacy as legacy
from tests.harness import op_types, session
from torch_onnx_legacy import (
    DiagnosticOptions,
    ExportOptions,
    InvalidExportOptionsError,
    ONNXRuntimeOptions,
    UnsatisfiedDependencyError,
    dynamo_export,
)

X = torch.randn(1, 5, 4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.LayerNorm(3)
        self.register_buffer("offset", torch.rand(3))
        self.register_buffer("table", torch.arange(3.0), persistent=False)

    def forward(self, x, scale=1.0, bias=None):
        y = nn.functional.silu(self.norm(self.linear(x))) * scale + self.offset + self.table
        return y if bias is None else y + bias


def run(model, values):
    runner = session(model if isinstance(model, (bytes, str)) else model.SerializeToString())
    feeds = {
        x.name: value.detach().numpy() if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float64).numpy()
        for x, value in zip(runner.get_inputs(), values, strict=True)
    }
    return torch.from_numpy(runner.run(None, feeds)[0])


def test_dynamic_shapes_frees_every_axis_that_the_model_allows():
    model, bias = Model(), torch.randn(3)
    options = ExportOptions(opset_version=9, dynamic_shapes=True, op_level_debug=True)
    program = dynamo_export(model, X, bias=bias, export_options=options)
    shapes = [[size.dim_value for size in x.type.tensor_type.shape.dim] for x in program.model_proto.graph.input]
    assert shapes == [[0, 0, 4], [3]] and program.model_proto.opset_import[0].version == 9
    other = torch.randn(3, 1, 4)
    torch.testing.assert_close(program(other, bias=bias), model(other, bias=bias))
    assert program.verification.passed


def test_a_dict_in_the_last_position_is_an_argument():
    program = dynamo_export(lambda parts: parts["a"] - parts["b"], {"a": X, "b": X + 1})
    torch.testing.assert_close(program({"a": X, "b": X * 3}), X * -2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ExportOptions(opset_version=6),
        lambda: ExportOptions(dynamic_shapes="yes"),
        lambda: ExportOptions(fake_context=True),
        lambda: ExportOptions(onnx_registry={}),
        lambda: ExportOptions(opset_version=12, onnx_registry=legacy.OnnxRegistry(13)),
        lambda: ExportOptions(diagnostic_options=DiagnosticOptions(verbosity_level="loud")),
        lambda: ONNXRuntimeOptions(execution_providers="CPUExecutionProvider"),
        lambda: ONNXRuntimeOptions(execution_provider_options=[{}, {}]),
        lambda: {"opset_version": 11},
    ],
)
def test_bad_options(make):
    with pytest.raises(InvalidExportOptionsError):
        dynamo_export(nn.ReLU(), X, export_options=make())


def test_diagnostics(tmp_path, capsys):
    def export(**diagnostics):
        options = ExportOptions(dynamic_shapes=({0: "n", 1: "n"},), diagnostic_options=DiagnosticOptions(**diagnostics))
        dynamo_export(lambda x: x.relu(), X, export_options=options)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", legacy.ExportWarning)
        export(verbosity_level=logging.ERROR)
        with pytest.raises(legacy.ExportError, match="different sizes"):
            export(warnings_as_errors=True, sarif_path=tmp_path / "report.sarif")
        assert not [w for w in caught if issubclass(w.category, legacy.ExportWarning)] and not capsys.readouterr().out
    (report,) = json.loads((tmp_path / "report.sarif").read_text())["runs"]
    assert [result["ruleId"] for result in report["results"]] == ["export-warning"]
    with pytest.warns(legacy.ExportWarning):
        export(verbosity_level=logging.DEBUG)
    assert "Relu(" in capsys.readouterr().out


def test_runtime_options_reach_the_session(tmp_path, monkeypatch):
    program = dynamo_export(lambda x, options: x + options, X, options=X)
    torch.testing.assert_close(program(X, options=X), X * 2)
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options = ONNXRuntimeOptions(settings, ["CPUExecutionProvider"], [{}])
    torch.testing.assert_close(program(X, X, options=options), X * 2)
    assert (tmp_path / "optimized.onnx").exists()
    with pytest.raises(UnsatisfiedDependencyError, match="no AbacusExecutionProvider"):
        program(X, X, options=ONNXRuntimeOptions(execution_providers=["AbacusExecutionProvider"]))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UnsatisfiedDependencyError) as caught:
        program(X, X)
    assert caught.value.package_name == "onnxruntime"


def test_a_fake_context_brings_the_checkpoints_that_it_has_noted(tmp_path):
    real = Model()
    torch.save(real.state_dict(), tmp_path / "weights.pt")
    with legacy.enable_fake_mode() as context:
        model = Model()
        model.load_state_dict(torch.load(tmp_path / "weights.pt"))
        with context.fake_mode:
            x = torch.empty(X.shape)
        inside = dynamo_export(model, x, export_options=ExportOptions(fake_context=context))
    for program in inside, dynamo_export(model, x, export_options=ExportOptions(fake_context=context)):
        program.save(tmp_path / "model.onnx")
        torch.testing.assert_close(run(str(tmp_path / "model.onnx"), [X]), real(X))


def test_export_without_kwargs_orders_inputs_by_the_signature():
    model, bias = Model(), torch.randn(3)
    data = legacy.export_without_kwargs(model, X, bias=bias, scale=torch.tensor(2.0), op_level_debug=True)
    torch.testing.assert_close(run(data, [X, torch.tensor(3.0), bias]), model(X, 3.0, bias))
    proto = legacy.export_without_kwargs(torch.sigmoid, X, opset_version=8, use_binary_format=False)
    assert isinstance(data, bytes) and op_types(proto) == ["Sigmoid"] and proto.opset_import[0].version == 8


@pytest.mark.parametrize("table", [None, {torch.ops.aten.silu.default: lambda x: x / (1 + (-x).exp())}])
def test_the_graph_takes_the_inputs_and_then_the_weights(table):
    model, bias = Model(), torch.randn(3)
    proto, module, bound, weights = legacy.export_without_parameters_and_buffers(
        model, X, bias=bias, scale=2.0, decomposition_table=table, use_binary_format=False, op_level_debug=True
    )
    names, state = [value.name for value in proto.graph.input], model.state_dict(keep_vars=True)
    assert names == ["x", "scale", "bias", *state] and not proto.graph.initializer
    assert all(weight is state[name] for weight, name in zip(weights, names[3:], strict=True))
    assert ("Exp" in op_types(proto)) == bool(table)
    torch.testing.assert_close(run(proto, [*bound, *weights]), model(X, 2.0, bias))
    other = Model()
    torch.testing.assert_close(module(*bound, *other.state_dict().values()), (other(X, 2.0, bias),))


def test_checkpoints_attach_to_the_graph_of_a_model_without_weights(tmp_path):
    real = Model()
    torch.save(real.state_dict(), tmp_path / "weights.pt")
    with legacy.enable_fake_mode():
        model = Model()
    data, _, _, weights = legacy.export_without_parameters_and_buffers(model, X.to("meta"))
    assert weights[-1] is model.norm.bias and weights[-1].is_meta
    paths = (tmp_path / "weights.pt",)
    legacy.save_model_with_external_data(tmp_path, "model.onnx", "weights", paths, onnx.load_from_string(data))
    torch.testing.assert_close(run(str(tmp_path / "model.onnx"), [X]), real(X))
