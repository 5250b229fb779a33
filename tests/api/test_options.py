"""The built-in exporter's options: export types, training, functions, doc strings and text."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
from google.protobuf import text_format
from torch import nn

import torch_onnx_legacy
from tests import harness
from tests.foreign.support import assert_runs_like, attributes, export, imports, sizes
from tests.harness import op_types
from torch_onnx_legacy import (
    InvalidArgumentError,
    OperatorExportTypes,
    TrainingMode,
    UnsupportedOperatorError,
    export_to_pretty_string,
)

X, MORE = torch.randn(3, 3), torch.randn(5, 3)
ROWS = {"x0": {0: "rows"}}
ATEN = "org.pytorch.aten"


@torch.library.custom_op("options::opaque", mutates_args=())
def opaque(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


def counted(x):
    return torch.histogram(x.relu(), 9)[0].view(x.size(0), -1) + 1


def operators(proto):
    return [(node.domain, node.op_type) for node in proto.graph.node if node.op_type != "Constant"]


@pytest.mark.parametrize("kinds", [OperatorExportTypes, torch.onnx.OperatorExportTypes])
def test_the_aten_fallback_is_only_for_what_has_no_onnx_form(kinds):
    with pytest.raises(UnsupportedOperatorError, match="histogram"):
        export(counted, X, operator_export_type=kinds.ONNX)
    proto = export(counted, X, operator_export_type=kinds.ONNX_ATEN_FALLBACK)
    assert operators(proto) == [("", "Relu"), (ATEN, "ATen"), ("", "Reshape"), ("", "Add")]
    (node,) = (node for node in proto.graph.node if node.domain)
    assert attributes(node) == {"operator": b"histogram", "overload_name": b"bin_ct"}
    assert (len(node.input), len(node.output)) == (5, 2)
    assert imports(proto) == {"": 11, ATEN: 1}
    assert sizes(proto.graph.output[0]) in ([3, None], [3, 3])  # Known where PyTorch has a meta kernel for it.
    with pytest.raises(UnsupportedOperatorError, match="options::opaque"):
        export(lambda x: opaque(x, 2.0), X, operator_export_type=kinds.ONNX_ATEN_FALLBACK)


def test_onnx_aten_translates_no_aten_operator():
    proto = export(counted, X, operator_export_type=OperatorExportTypes.ONNX_ATEN, dynamic_axes=ROWS)
    names = [attributes(node)["operator"] for node in proto.graph.node if node.domain]
    assert names == [b"relu", b"histogram", b"view", b"add"]
    assert sizes(proto.graph.output[0]) == [None, None]


def test_what_falls_through_keeps_its_name():
    proto = export(lambda x: opaque(counted(x), 2.0), X, operator_export_type=OperatorExportTypes.ONNX_FALLTHROUGH)
    assert operators(proto) == [("", "Relu"), (ATEN, "histogram"), ("", "Reshape"), ("", "Add"), ("options", "opaque")]


def test_raw_shows_the_source_graph():
    model = nn.Sequential(nn.Linear(3, 2), nn.Softmax(dim=1))
    proto = export(lambda x: model(x).view(x.size(0) * 2), X, operator_export_type=OperatorExportTypes.RAW)
    assert [op for domain, op in operators(proto) if domain] == ["linear", "softmax", "size", "mul", "view"]
    assert attributes(proto.graph.node[1]) == {"overload_name": b"int", "dim": 1}


@pytest.mark.parametrize("kind", list(OperatorExportTypes))
def test_every_export_type_takes_writes_lists_and_numbers(kind):
    def model(x):
        y = torch.cat([x, x * 2]).double()
        y[0] = 1
        return y.split(2, 1)[1].sum(dtype=torch.float32), torch.ones(x.size(0)), x.size(0) / 2

    assert len(export(model, X, operator_export_type=kind, dynamic_axes=ROWS).graph.output) == 3


def test_a_bad_export_type_is_an_error():
    with pytest.raises(InvalidArgumentError, match="ONNX_ATEN_FALLBACK"):
        export(F.relu, X, operator_export_type="ONNX")


@pytest.mark.parametrize("opset", [7, 9, 13, 14, 15, 20])
@pytest.mark.parametrize("settings", [{}, {"affine": False, "momentum": 0.3}, {"track_running_stats": False}])
def test_batch_norm_in_training_uses_the_batchs_statistics(opset, settings):
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3, **settings))
    examples = torch.randn(4, 3, 2), torch.randn(6, 3, 2) + 1
    proto = export(model, examples[0], training=TrainingMode.TRAINING, opset_version=opset, dynamic_axes=ROWS)
    norms = [attributes(node) for node in proto.graph.node if node.op_type == "BatchNormalization"]
    is_one_node = opset >= 14 and model[1].track_running_stats
    assert [(n["training_mode"], round(1 - n["momentum"], 5)) for n in norms] == [(1, model[1].momentum)] * is_one_node
    for level in harness.LEVELS:
        session = harness.session(proto.SerializeToString(), level)
        for example in examples:
            torch.testing.assert_close(harness.run(session, example)[0], copy.deepcopy(model)(example).detach())


@pytest.mark.parametrize("opset", [12, 13, 20])
@pytest.mark.parametrize("mode", [TrainingMode.TRAINING, torch.onnx.TrainingMode.PRESERVE])
def test_dropout_in_training_drops(opset, mode):
    x = torch.ones(100, 100)
    proto = export(nn.Dropout(0.25), x, training=mode, opset_version=opset)
    for level in harness.LEVELS:
        (result,) = harness.run(proto, x, level)
        assert result.unique().tolist() == pytest.approx([0, 4 / 3])
        assert 0.2 < (result == 0).float().mean() < 0.3
    with pytest.raises(UnsupportedOperatorError, match="opset_version=12"):
        export(nn.Dropout(0.25), x, training=mode, opset_version=11)


class Block(nn.Module):
    factor: int
    label: str
    taps: list
    unset: float

    def __init__(self, factor):
        super().__init__()
        self.factor, self.label, self.taps = factor, "block", [1, 2.5]
        self.linear, self.celu, self.norm = nn.Linear(3, 3), nn.CELU(factor), nn.LayerNorm(3, eps=factor)

    def forward(self, x):
        y = self.norm(self.celu(self.linear(x)))
        y[:, 0] += 1
        return y.reshape(3, x.size(0)).T * self.factor


def blocks(shares=True):
    first = Block(2)
    return nn.Sequential(first, nn.Dropout(), Block(3), first if shares else Block(2), Block(4))


@pytest.mark.parametrize("capture", ["trace", "export"])
def test_modules_become_nested_functions(capture):
    model = blocks(shares=capture == "trace")
    proto = export(model, X, opset_version=15, export_modules_as_functions=True, dynamic_axes=ROWS, capture=capture)
    assert operators(proto) == [("torch.nn.modules.container", "Sequential")]
    functions = {function.name: function for function in proto.functions}
    assert functions["CELU"].domain == "torch.nn.modules.activation"
    assert list(functions["CELU"].attribute) == ["alpha", "inplace", "inferred::Celu_alpha"]
    assert list(functions["LayerNorm"].attribute) == ["eps", "elementwise_affine", "inferred::Constant_value"]
    calls = [attributes(node) for node in functions["Sequential"].node]
    assert [(call["factor"], call["label"], call["taps"]) for call in calls] == [
        (factor, b"block", [1, 2.5]) for factor in (2, 3, 2, 4)
    ]
    assert "Dropout" not in functions and "LayerNorm.1" not in functions
    assert_runs_like(proto, model, X, MORE)


@pytest.mark.parametrize("options", [{}, {"keep_initializers_as_inputs": True}, {"verify": True}])
def test_only_the_given_classes_become_functions(options):
    model = blocks()
    proto = export(model, X, opset_version=17, export_modules_as_functions={nn.CELU, nn.Linear}, **options)
    assert sorted(function.name for function in proto.functions) == ["CELU", "Linear"]
    assert op_types(proto).count("CELU") == 4
    assert_runs_like(proto, model, X)


def test_calls_that_differ_in_their_nodes_get_functions_of_their_own():
    model = nn.Sequential(nn.GELU(), nn.GELU("tanh"), nn.GELU())
    proto = export(model, X, opset_version=15, export_modules_as_functions={nn.GELU})
    assert op_types(proto) == ["GELU", "GELU.1", "GELU"]
    assert_runs_like(proto, model, X)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        y = x * 2
        return torch.cond(x.sum() > 0, lambda y: self.linear(y) * 2, lambda y: y - 1, (y,))


def test_functions_and_doc_strings_reach_through_subgraphs():
    model = nn.Sequential(Branching(), Branching())
    options = {"export_modules_as_functions": True, "strip_doc_string": False, "capture": "export"}
    proto = export(model, X, opset_version=16, **options)
    choices = [node for function in proto.functions for node in function.node if node.op_type == "If"]
    assert len(choices) == 2
    assert all("torch.cond(" in node.doc_string and node.attribute[0].g.node[0].doc_string for node in choices)
    assert_runs_like(proto, model, X.abs(), -X.abs())


@pytest.mark.parametrize(
    ("wanted", "opset", "message"), [(True, 14, "opset_version=15"), ({int}, 15, "classes"), (nn.ReLU, 15, "classes")]
)
def test_functions_need_classes_and_opset_15(wanted, opset, message):
    with pytest.raises(InvalidArgumentError, match=message):
        export(nn.ReLU(), X, opset_version=opset, export_modules_as_functions=wanted)


def two_lines(x):
    y = x.sin()
    return y + 1


def test_doc_strings_hold_source_lines_on_request():
    assert not any(node.doc_string for node in export(two_lines, X).graph.node)
    first, *_, last = export(two_lines, X, strip_doc_string=False).graph.node
    assert first.doc_string == f"{__file__}:{two_lines.__code__.co_firstlineno + 1}  y = x.sin()"
    assert last.doc_string.endswith("return y + 1")


def test_pretty_strings():
    model = nn.Linear(3, 2)
    text = export_to_pretty_string(model, X, opset_version=15, export_modules_as_functions=True)
    assert "opset 15" in text and "function torch.nn.modules.linear::Linear(" in text and "Gemm(" in text
    assert '["reduced"]' in export_to_pretty_string(
        lambda x: torch.linalg.qr(x), X, operator_export_type=OperatorExportTypes.ONNX_ATEN
    )
    proto = text_format.Parse(export_to_pretty_string(model, X, google_printer=True), onnx.ModelProto())
    assert proto == torch_onnx_legacy.export(model, X).model_proto
