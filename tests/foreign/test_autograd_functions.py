"""Autograd Functions with a `symbolic`."""

import onnx
import pytest
import torch
from torch import nn

import torch_onnx_legacy
from tests import harness
from tests.foreign.support import assert_runs_like, attributes, export, function_of, imports, sizes
from tests.harness import assert_matches_eager, assert_refused, op_types
from torch_onnx_legacy import FrozenValueError, OperatorExportTypes, UnsupportedOperatorError

INPUTS = torch.randn(2, 3), torch.randn(5, 3)


def test_the_symbolic_replaces_the_forward_and_gets_python_arguments_as_they_are():
    seen = []

    def symbolic(g, x, low, options, nothing):
        seen.append((low, options, nothing))
        return g.op("Max", x, g.op("Constant", value_t=torch.tensor(low)))

    clip = function_of(lambda x, low, *_: torch.from_numpy(x.numpy().clip(min=low)), symbolic)
    proto = assert_matches_eager(lambda x: clip(x, 0.5, ("a", 1), None) * 2, *INPUTS)
    assert op_types(proto) == ["Max", "Mul"]
    assert seen == [(0.5, ("a", 1), None)]


def test_sizes_and_lists_of_tensors_reach_the_symbolic():
    def symbolic(g, parts, rows, shape):
        return g.op("Reshape", g.op("Mul", g.op("Add", *parts), rows), shape)

    function = function_of(lambda parts, rows, shape: ((parts[0] + parts[1]) * rows).reshape(shape), symbolic)
    assert_matches_eager(lambda x: function([x, x.sin()], x.size(0), (3, x.size(0))), *INPUTS)


class PlugIn(torch.autograd.Function):
    """In the style of TensorRT's NMS: the forward only makes up results."""

    @staticmethod
    def forward(ctx, boxes, scores, most=7):
        batch = scores.shape[0]
        return torch.randint(0, most, (batch, 1), dtype=torch.int32), torch.randn(batch, most, 4)

    @staticmethod
    def symbolic(g, boxes, scores, most=7):
        return g.op("TRT::EfficientNMS_TRT", boxes, scores, most_i=most, version_s="1", iou_f=0.5, outputs=2)


def test_a_plug_in_has_its_domain_attributes_and_dtypes_but_no_sizes_of_the_dummy():
    proto = export(PlugIn.apply, (torch.randn(1, 9, 4), torch.randn(1, 9, 2)), custom_opsets={"TRT": 3, "unused": 2})
    (node,) = proto.graph.node
    assert (node.domain, node.op_type, node.name) == ("TRT", "EfficientNMS_TRT", "/EfficientNMS_TRT")
    assert attributes(node) == {"most": 7, "version": b"1", "iou": 0.5}
    assert imports(proto) == {"": 11, "TRT": 3}
    assert [value.type.tensor_type.elem_type for value in proto.graph.output] == [6, 1]
    assert [sizes(value) for value in proto.graph.output] == [[None, None], [None, None, None]]


@pytest.mark.parametrize("options", [{"target": "onnxruntime-1.2"}, {"avoid_ops": ["Relu"]}, {"opset_version": 7}])
def test_vendor_nodes_are_neither_checked_nor_folded_nor_shared(options):
    relu = function_of(torch.relu, lambda g, x: g.op("vendor::Relu", x))
    model = lambda x: x + relu(torch.ones(3)) + relu(torch.ones(3))  # noqa: E731
    proto = export(model, INPUTS[0], **options)
    assert [node.op_type for node in proto.graph.node if node.domain] == ["Relu", "Relu"]


def test_what_follows_a_dummy_forward_uses_the_real_sizes():
    """In the style of YOLOv7's NMS for ONNX Runtime."""

    def symbolic(g, boxes, scores, most, overlap):
        return g.op("NonMaxSuppression", boxes, scores, most, overlap)

    nms = function_of(lambda *_: torch.zeros(50, 3, dtype=torch.int64), symbolic)

    def model(boxes, scores):
        chosen = nms(boxes, scores, torch.tensor([9]), torch.tensor([0.5]))
        return boxes[chosen[:, 0], chosen[:, 2]] + torch.ones(chosen.shape[0], 1), chosen.shape[0]

    boxes, scores = torch.tensor([[[0.0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6]]]), torch.tensor([[[0.5, 0.9, 0.7]]])
    kept, count = harness.run(export(model, (boxes, scores)), (boxes, scores))
    assert count == 2
    torch.testing.assert_close(kept, boxes[0, 1:] + 1)


def test_the_symbolic_decides_where_the_dummy_has_other_sizes():
    doubled = function_of(lambda x: x, lambda g, x: g.op("Concat", x, x, axis_i=0))
    proto = export(lambda x: doubled(x).relu().flatten(), INPUTS[0])
    assert_runs_like(proto, lambda x: torch.cat([x, x]).relu().flatten(), INPUTS[0])


def test_a_branch_on_a_dummy_result_is_an_error_even_without_inputs():
    source = function_of(lambda x: x * 0, lambda g, x: g.op("vendor::Source", x))
    with pytest.raises(FrozenValueError):
        export(lambda x: x + 1 if source(torch.ones(1)) else x, INPUTS[0])


def test_a_write_to_the_returned_argument_reaches_its_base():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def symbolic(g, x):
            return g.op("Add", x, x)

    def model(x):
        y = x + 1
        return Double.apply(y[:, 1:]), y

    assert_matches_eager(model, *INPUTS)


def test_a_write_that_the_symbolic_cannot_know_of_is_refused_only_if_it_is_read():
    function = function_of(lambda x, scratch: scratch.copy_(x) + 0, lambda g, x, scratch: g.op("Identity", x))
    assert_matches_eager(lambda x: function(x, x * 0), *INPUTS)
    assert_refused(lambda x: function(x, y := x * 0) + y, *INPUTS, match="Custom")


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x.exp() * factor


class UsesPlain(nn.Module):
    def forward(self, x):
        return Plain.apply(x, 2.0) + 1


def test_without_inlining_a_function_needs_a_symbolic_or_falls_through():
    with pytest.raises(UnsupportedOperatorError, match=r"(?s)Plain.*autograd_inlining=True"):
        export(UsesPlain(), INPUTS[0], autograd_inlining=False)
    kind = OperatorExportTypes.ONNX_FALLTHROUGH
    proto = export(UsesPlain(), INPUTS[0], autograd_inlining=False, operator_export_type=kind)
    assert op_types(proto) == ["PythonOp", "Add"]
    assert attributes(proto.graph.node[0])["name"] == b"Plain"


def test_one_symbolic_can_serve_all_functions(register):
    def python_op(g, *args, name, **_):
        assert (name, g.original_node.kind(), g.original_node.outputsSize()) == ("Plain", "prim::PythonOp", 1)
        result = g.op("Div", g.op("Exp", args[0]), g.op("Constant", value_t=torch.tensor(1 / args[1])))
        return result.setType(g.original_node.output().type())

    register("prim::PythonOp", python_op, 1)
    assert op_types(assert_matches_eager(UsesPlain(), *INPUTS)) == ["Exp", "Div", "Add"]


def test_is_in_onnx_export_holds_in_the_model_and_in_symbolics_only():
    seen = []

    def note(x):
        seen.append((torch_onnx_legacy.is_in_onnx_export(), torch.onnx.is_in_onnx_export()))
        return x

    export(function_of(note, lambda g, x: note(x)), INPUTS[0])
    note(None)
    assert set(seen[:-1]) == {(True, True)} and seen[-1] == (False, False)


def test_a_function_proto_goes_into_the_file():
    class Twice:
        def to_function_proto(self):
            return onnx.parser.parse_function(
                '<domain: "mine", opset_import: ["": 13]> Twice (x) => (y) {y = Add(x, x)}'
            )

    model = function_of(lambda x: x * 2, lambda g, x: g.onnxscript_op(Twice(), x).setType(x.type()))
    proto = export(model, INPUTS[0], opset_version=13)
    assert [function.name for function in proto.functions] == ["Twice"]
    assert_runs_like(proto, model, INPUTS[0])
    with pytest.raises(UnsupportedOperatorError, match="opset_version=13"):
        export(model, INPUTS[0], opset_version=11)


def test_a_buffer_can_be_parsed_as_a_constant():
    symbolic = torch.onnx.symbolic_helper.parse_args("v", "f")(lambda g, x, slope: g.op("LeakyRelu", x, alpha_f=slope))
    function, model = function_of(lambda x, slope: x.max(x * slope), symbolic), nn.Module()
    model.register_buffer("slope", torch.tensor(0.25))
    model.forward = lambda x: function(x, model.slope)
    assert op_types(assert_matches_eager(model, *INPUTS)) == ["LeakyRelu"]
