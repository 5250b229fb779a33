"""Symbolics written for the built-in exporter."""

import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.onnx import symbolic_helper, symbolic_opset9, symbolic_opset10, symbolic_opset11, symbolic_opset13
from torch.onnx.symbolic_helper import _get_tensor_sizes, _slice_helper, parse_args
from torch.onnx.symbolic_opset11 import select, squeeze, unsqueeze

import torch_onnx_legacy
from tests.foreign.support import assert_runs_like, attributes, export, function_of, imports, sizes
from tests.harness import assert_matches_eager, assert_refused, op_types
from torch_onnx_legacy import InvalidArgumentError, OperatorExportTypes
from torch_onnx_legacy import symbolic_helper as ours

INPUTS = torch.randn(2, 3), torch.randn(5, 3)


@torch.library.custom_op("foreign::mix", mutates_args=())
def mix(x: torch.Tensor, bias: torch.Tensor | None, gain: float, axes: list[int], mode: str) -> torch.Tensor:
    return (x * gain).sum(axes, keepdim=True) + (0 if bias is None else bias)


def constant(g, value):
    return g.op("Constant", value_t=torch.tensor(value))


@pytest.mark.parametrize("parse", [parse_args, ours.parse_args], ids=["torch", "ours"])
@pytest.mark.parametrize("opset", [9, 13])
def test_parse_args_converts_each_kind(register, parse, opset):
    @parse("v", "v", "f", "is", "s")
    def symbolic(g, x, bias, gain, axes, mode):
        assert (gain, axes, mode) == (0.1, [1], "sum")
        total = symbolic_helper._reducesum_helper(g, g.op("Mul", x, constant(g, gain)), axes_i=axes)
        return total if symbolic_helper._is_none(bias) else g.op("Add", total, bias)

    register("foreign::mix", symbolic)
    assert_matches_eager(lambda x: mix(x, None, 0.1, [1], "sum") * mix(x, x, 0.1, [1], "sum"), *INPUTS, opset=opset)


def test_unparsed_arguments_are_graph_values(register):
    def symbolic(g, x, bias, gain, axes, mode):
        assert all(isinstance(arg, torch._C.Value) for arg in (x, bias, gain, axes, mode))
        assert bias.node().mustBeNone() and not symbolic_helper._is_constant(x)
        assert gain.node().kind() == "onnx::Constant" and gain.node().t("value") == 2
        assert symbolic_helper._maybe_get_const(x, "t") is x
        assert symbolic_helper._get_const(mode, "s", "mode") == "sum"
        assert (x.type().scalarType(), x.type().sizes(), _get_tensor_sizes(x)) == ("Float", None, [None, 3])
        assert torch.onnx.JitScalarType.from_value(x).onnx_type() == onnx.TensorProto.FLOAT
        return g.op("ReduceSum", g.op("Mul", x, gain), axes)

    register("foreign::mix", symbolic)
    assert_matches_eager(lambda x: mix(x, None, 2.0, [1], "sum"), *INPUTS, opset=13)


def test_a_run_time_number_where_a_fixed_one_is_needed_names_the_axis(register):
    register("::reshape", parse_args("v", "is")(lambda g, x, *_: x))
    assert_refused(lambda x: x.reshape(x.size(0), 3), *INPUTS, match="x0_0")


def test_the_highest_registered_opset_applies_until_it_is_unregistered(register):
    register("::relu", lambda g, x: g.op("old::Relu", x), 1)
    register("aten::relu", lambda g, x: g.op("new::Relu", x), 13)
    domains = lambda opset: [n.domain for n in export(F.relu, INPUTS[0], opset_version=opset).graph.node]  # noqa: E731
    assert (domains(12), domains(13)) == (["old"], ["new"])
    torch_onnx_legacy.unregister_custom_op_symbolic("::relu", 13)
    assert domains(13) == ["old"]
    torch_onnx_legacy.unregister_custom_op_symbolic("aten::relu", 1)
    assert domains(13) == [""]


@pytest.mark.parametrize(
    "arguments", [("relu", abs, 9), ("onnx::Relu", abs, 9), ("a::", abs, 9), ("a::b", None, 9), ("a::b", abs, "9")]
)
def test_a_bad_registration_is_an_error(arguments):
    with pytest.raises(InvalidArgumentError):
        torch_onnx_legacy.register_custom_op_symbolic(*arguments)


@pytest.mark.parametrize("opsets", [["a"], {"": 1}, {"a": 0}, {"a": "1"}, {1: 1}])
def test_bad_custom_opsets_are_an_error(opsets):
    with pytest.raises(InvalidArgumentError, match="custom_opsets"):
        export(F.relu, INPUTS[0], custom_opsets=opsets)


def test_an_operator_of_onnx_runtime_runs(register):
    register("::gelu", lambda g, x, approximate: g.op("com.microsoft::Gelu", x).setType(x.type()))
    model = lambda x: F.gelu(x).view(x.size(0), 3, 1)  # noqa: E731
    proto = export(model, INPUTS[0], dynamic_axes={"x0": {0: "rows"}})
    assert imports(proto) == {"": 11, "com.microsoft": 1}
    assert [size.dim_param or size.dim_value for size in proto.graph.value_info[0].type.tensor_type.shape.dim] == [
        "rows",
        3,
    ]
    assert_runs_like(proto, model, *INPUTS)


def test_standard_nodes_take_a_result_without_a_type():
    def symbolic(g, x):
        untyped = unsqueeze(g, g.op("Neg", g.op("com.microsoft::Gelu", x)), 0)
        return g.op("Add", squeeze(g, untyped, 0), x), g.op("Cast", untyped, to_i=ours.cast_pytorch_to_onnx["Double"])

    model = function_of(lambda x: (x - F.gelu(x), -F.gelu(x)[None].double()), symbolic)
    proto = export(model, INPUTS[0], dynamic_axes={"x0": [0]})
    first, second = torch_onnx_legacy.export(model, INPUTS[0])(INPUTS[0])
    torch.testing.assert_close((first, second.float()), (INPUTS[0] - F.gelu(INPUTS[0]), -F.gelu(INPUTS[0])[None]))
    assert [value.type.tensor_type.elem_type for value in proto.graph.output] == [1, 11]


@pytest.mark.parametrize("base", [lambda x: x.type(), lambda x: torch._C.TensorType.get()])
def test_set_type_gives_dtype_and_sizes(base):
    symbolic = lambda g, x: g.op("v::Op", x).setType(base(x).with_dtype(torch.int32).with_sizes([None, 4, 1]))  # noqa: E731
    (output,) = export(function_of(lambda x: x, symbolic), INPUTS[0]).graph.output
    assert (output.type.tensor_type.elem_type, sizes(output)) == (onnx.TensorProto.INT32, [None, 4, 1])


def test_every_kind_of_attribute():
    def symbolic(g, x):
        tensors = [torch.ones(1), torch.zeros(2)]
        return g.op("v::Op", x, None, x, a_i=True, b_i=torch.Size([1, 2]), c_f=[1, 2], d_s=["x", b"y"], e_t=tensors)

    (node,) = export(function_of(lambda x: x, symbolic), INPUTS[0]).graph.node
    found = attributes(node)
    assert [tensor.dims for tensor in found.pop("e")] == [[1], [2]]
    assert found == {"a": 1, "b": [1, 2], "c": [1.0, 2.0], "d": [b"x", b"y"]}
    assert list(node.input) == ["x0", "", "x0"]


CALLS = {
    "select": (lambda x: x[:, [2, 0]], lambda g, x: select(g, x, 1, constant(g, [2, 0]))),
    "squeeze": (lambda x: x[:, 2], lambda g, x: squeeze(g, select(g, x, 1, constant(g, [2])), 1)),
    "slice": (lambda x: x[1:, :2], lambda g, x: _slice_helper(g, x, axes=[0, 1], starts=[1, 0], ends=[sys.maxsize, 2])),
    "_slice": (lambda x: x[:, ::2], lambda g, x: symbolic_opset10._slice(g, x, [1], [0], [3], steps=[2])),
    "mixed dtypes": (lambda x: x * 2 > 1, lambda g, x: g.op("Greater", g.op("Mul", x, constant(g, 2)), constant(g, 1))),
    "add": (lambda x: x + 3 * x, lambda g, x: symbolic_opset9.add(g, x, x, alpha=constant(g, 3))),
    "div": (lambda x: x / 2, lambda g, x: symbolic_opset9.div(g, x, constant(g, 2))),
    "softmax": (lambda x: x.softmax(0), lambda g, x: symbolic_opset13.softmax(g, x, 0)),
    "permute": (lambda x: x.T, lambda g, x: symbolic_opset9.permute(g, x, constant(g, [1, 0]))),
    "max": (lambda x: x.max(1)[1], lambda g, x: symbolic_opset9.max(g, x, constant(g, 1), constant(g, 0))[1]),
    "maximum": (lambda x: x.max(-x), lambda g, x: symbolic_opset9.max(g, x, symbolic_opset9.neg(g, x))),
    "clamp": (lambda x: x.clamp(min=0.5), lambda g, x: symbolic_opset11.clamp(g, x, 0.5, symbolic_opset9.unused(g))),
    "cat": (lambda x: x.repeat(2, 1), lambda g, x: symbolic_opset11.cat(g, g.op("prim::ListConstruct", x, x), 0)),
    "unbind": (lambda x: x[:, 1], lambda g, x: symbolic_opset11.unbind(g, x, 1, _outputs=3)[1]),
    "topk": (lambda x: x.topk(2, 1)[0], lambda g, x: symbolic_helper._topk_helper(g, x, constant(g, [2]), 1)[0]),
    "zeros": (torch.zeros_like, lambda g, x: symbolic_opset9.zeros(g, symbolic_opset9.size(g, x), 6, None, None)),
    "var": (lambda x: x.var(1, correction=2), lambda g, x: symbolic_opset9.var(g, x, [1], 2, False)),
    "to": (torch.Tensor.double, lambda g, x: symbolic_opset9.to(g, x, 7, False, False, None)),
    "repeat": (lambda x: x.repeat_interleave(2, 1), lambda g, x: symbolic_opset13.repeat_interleave(g, x, 2, 1)),
    "chunk": (lambda x: x[:, 2:], lambda g, x: symbolic_opset11.chunk(g, x, 2, 1)[1]),
    "attribute type": (lambda x: F.elu(x, 2), lambda g, x: g.op("Elu", x, alpha_i=2)),
    "gelu": (F.gelu, lambda g, x: torch.onnx.symbolic_opset9.gelu(g, x, "none")),
    "reshape": (
        lambda x: x.reshape(-1, len(x)),
        lambda g, x: symbolic_opset9.reshape(g, x, [-1, symbolic_helper._size_helper(g, x, constant(g, 0))]),
    ),
}


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("name", CALLS)
def test_calls_into_torchs_modules(name, opset):
    assert_matches_eager(function_of(*CALLS[name]), *INPUTS, opset=opset)


@pytest.mark.parametrize(
    ("symbolic", "name"),
    [
        (lambda g, x: symbolic_helper._embedding_bag_helper(g, x), "symbolic_helper._embedding_bag_helper"),
        (lambda g, x: symbolic_opset9._generic_rnn(g, x), "symbolic_opset9._generic_rnn"),
        (lambda g, x: symbolic_helper._unimplemented("custom", "no such mode"), "no such mode"),
        (lambda g, x: g.op("If", x), "subgraphs"),
        (lambda g, x: g.op("Plugin", x), "vendor::Plugin"),
        (lambda g, x: g.op("Softmax", x, axis_f=0.5), "'axis' is of the type INT"),
        (lambda g, x: g.op("Cast", x, to_i=onnx.TensorProto.FLOAT8E4M3FN), "type number 17"),
        (lambda g, x: g.op("v::Op", x, count_i=2**70), "count_i"),
        (lambda g, x: None, "returned None"),
        (lambda g, x: (x, x), "2 results"),
        (lambda g, x: torch.ones(1), "returned a Tensor"),
        (lambda g, x: x.uses(), "Value.uses"),
        (lambda g, x: g.block, "g.block"),
    ],
)
def test_what_is_not_supported_fails_by_name(symbolic, name):
    before = symbolic_helper._is_none.__code__
    with pytest.raises(torch_onnx_legacy.UnsupportedOperatorError, match=name):
        export(function_of(lambda x: x, symbolic), INPUTS[0])
    assert symbolic_helper._is_none.__code__ is before


def test_a_symbolic_can_use_sequences():
    symbolic = lambda g, x: g.op("SequenceAt", g.op("SplitToSequence", x), constant(g, 1))  # noqa: E731
    assert_matches_eager(function_of(lambda x: x[1:2], symbolic), *INPUTS)


def test_an_empty_list_keeps_its_type():
    (node,) = export(function_of(lambda x: x, lambda g, x: g.op("v::Op", x, a_f=[], b_i=[])), INPUTS[0]).graph.node
    assert [attribute.type for attribute in node.attribute] == [onnx.AttributeProto.FLOATS, onnx.AttributeProto.INTS]


def test_torchs_shape_operators_stay_dynamic():
    from torch.onnx import operators

    def model(x):
        shape = operators.shape_as_tensor(x)
        return operators.reshape_from_tensor_shape(x.T, shape), operators.reshape_from_tensor_shape(x, shape.flip(0))

    assert_matches_eager(model, *INPUTS)


def test_a_plug_in_without_a_domain_falls_through():
    model, kind = function_of(lambda x: x, lambda g, x: g.op("Plugin", x)), OperatorExportTypes.ONNX_FALLTHROUGH
    assert op_types(torch_onnx_legacy.export(model, INPUTS[0], operator_export_type=kind).model_proto) == ["Plugin"]


def test_a_result_that_the_symbolic_leaves_out_must_not_be_used(register):
    register("::sort", lambda g, x, *_: (g.op("TopK", x, constant(g, [3]), outputs=2)[0], None))
    assert_matches_eager(lambda x: x.sort(descending=True)[0], *INPUTS)
    assert_refused(lambda x: x.sort(descending=True)[1] + 1, *INPUTS, match="gives None")


@pytest.mark.parametrize("module", [symbolic_helper, ours], ids=["torch", "ours"])
def test_quantized_args(register, module):
    register("::relu", module.quantized_args(True)(lambda g, x: g.op("Relu", x)))
    model = lambda x: torch.quantize_per_tensor(x, 0.1, 100, torch.quint8).relu().dequantize()  # noqa: E731
    assert "Relu" in op_types(assert_matches_eager(model, *INPUTS))


def test_convolutions_go_by_the_built_in_exporters_name(register):
    register("::_convolution", lambda g, x, weight, *rest: g.op("v::Conv", x, weight, count_i=len(rest)))
    (node,) = export(torch.nn.Conv1d(2, 2, 1), torch.randn(1, 2, 3)).graph.node
    assert attributes(node) == {"count": 11}


@pytest.mark.parametrize(
    "name",
    [
        "cast_pytorch_to_onnx",
        "scalar_name_to_pytorch",
        "pytorch_name_to_type",
        "scalar_type_to_onnx",
        "scalar_type_to_pytorch_type",
    ],
)
def test_the_type_tables_are_torchs(name):
    assert getattr(ours, name) == getattr(symbolic_helper, name)


def test_our_own_symbolics_can_use_other_domains():
    @torch.library.custom_op("foreign::gelu", mutates_args=())
    def gelu(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x)

    ours.symbolic("foreign::gelu")(lambda g, x: g.declare(g.op("com.microsoft::Gelu", x), x.dtype, x.shape))
    proto = export(lambda x: gelu(x), INPUTS[0])
    assert sizes(proto.graph.output[0]) == [2, 3]
    assert_runs_like(proto, F.gelu, INPUTS[0])
