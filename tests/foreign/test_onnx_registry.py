"""`OnnxRegistry` takes symbolics and ONNX functions, for the one export that is given it."""

import onnx
import pytest
import torch

from tests.harness import assert_matches_eager, assert_refused, export, op_types, run
from torch_onnx_legacy import ExportOptions, InvalidArgumentError, OnnxRegistry, dynamo_export

SIZES = torch.randn(2, 3, 4), torch.randn(3, 5, 4)


@torch.library.custom_op("registry_test::mix", mutates_args=())
def mix(x: torch.Tensor, gain: float, dim: int) -> torch.Tensor:
    return x.softmax(dim) * gain + x.mean(-1, keepdim=True).clamp(max=0.5)


mix.register_fake(lambda x, gain, dim: torch.empty_like(x))


def function(opset, text):
    return onnx.parser.parse_function(f'<domain: "local", opset_import: ["": {opset}]> {text}')


MIX = function(
    18,
    """Mix <dim, gain> (x) => (y) {
        p = Softmax <axis: int = @dim> (x)
        g = Constant <value_float: float = @gain> ()
        like = CastLike (g, x)
        scaled = Mul (p, like)
        axes = Constant <value_ints = [-1]> ()
        mean = ReduceMean (x, axes)
        most = Constant <value_float = 0.5> ()
        clipped = Clip (mean, , most)
        y = Add (scaled, clipped)
    }""",
)


def holding(function, *name, **options):
    registry = OnnxRegistry()
    registry.register_op(function, *name, **options)
    return registry


def test_it_is_a_view_of_the_one_table_with_private_additions():
    registry = OnnxRegistry(13)
    assert registry.opset_version == 13 and OnnxRegistry().opset_version == 11
    assert registry.is_registered_op("aten", "add", "Tensor") and registry.is_registered_op("aten", "max")
    assert not registry.is_registered_op("registry_test", "mix") and not registry.get_op_functions("aten", "nothing")
    registry.register_op(own := lambda g, x: g.op("Max", x, 0), "aten", "relu", "default")
    assert [(x.onnx_function is own, x.is_custom) for x in registry.get_op_functions("aten", "relu")] == [
        (False, False),
        (True, True),
    ]
    program = dynamo_export(torch.relu, SIZES[0], export_options=ExportOptions(onnx_registry=registry))
    assert op_types(program.model_proto) == ["Max"] and program.model_proto.opset_import[0].version == 13
    torch.testing.assert_close(program(SIZES[0]), SIZES[0].relu())
    assert op_types(dynamo_export(torch.relu, SIZES[0]).model_proto) == ["Relu"]
    assert len(OnnxRegistry().get_op_functions("aten", "relu")) == 1


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize("opset", [9, 11, 13, 18])
def test_a_function_of_another_opset_means_the_same(opset, capture):
    registry = holding(MIX, "registry_test", "mix")
    assert_matches_eager(lambda x: mix(x, 2, 1), *SIZES, opset=opset, onnx_registry=registry, capture=capture)


@pytest.mark.parametrize("opset", [9, 12, 18])
@pytest.mark.parametrize(
    ("own", "body"),
    [
        (11, "y = Softmax <axis = 1> (x)"),
        (
            11,
            "a = ReduceSum <axes = [1], keepdims = 0> (x) b = Unsqueeze <axes = [1]> (a) y = Add (x, b)",
        ),
        (18, "a, b = Split <axis = -1, num_outputs = 2> (x) y = Concat <axis = -1> (b, a)"),
        (18, "i = Constant <value_ints = [-1, 0, 2, -3]> () y = Gather <axis = -1> (x, i)"),
        (
            18,
            "s = Constant <value_ints = [-1]> () e = Constant <value_ints = [99]> () a = Slice (x, s, e, s) "
            "n = Shape <start = 0> (x) y = Expand (a, n)",
        ),
        (9, "y = Clip <min = 0.25> (x)"),
    ],
)
def test_operators_whose_form_changed_are_restated(own, body, opset):
    registry = holding(function(own, f"F (x) => (y) {{ {body} }}"), "aten", "sin")
    proto = export(torch.sin, *SIZES, opset=opset, onnx_registry=registry)
    text = f'<ir_version: 8, opset_import: ["": {own}]> g (float[a, b, 4] x) => (float[a, b, 4] y) {{ {body} }}'
    reference = onnx.parser.parse_model(text.replace("(x", "(x0").replace(" x)", " x0)"))
    for x in SIZES:
        torch.testing.assert_close(run(proto, x), run(reference, x))


def test_what_cannot_be_restated_is_refused():
    registry = holding(
        function(12, "F (x) => (y) { y = MaxPool <kernel_shape = [1], dilations = [2]> (x) }"), "aten", "sin"
    )
    assert_refused(torch.sin, *SIZES, opset=9, onnx_registry=registry, match="MaxPool differs.*opset_version=12")
    registry = holding(function(13, "F (a, b) => (y) { y = Add (a, b) }"), "aten", "add", "Tensor")
    assert_matches_eager(lambda x: x + 2, *SIZES, onnx_registry=registry)
    assert_refused(lambda x: x.add(x, alpha=2), *SIZES, onnx_registry=registry, match="argument 'alpha'")


def test_a_complex_function_gets_pairs_and_only_complex_calls():
    registry = holding(function(13, "F (x) => (y) { a = Add (x, x) y = Sub (x, a) }"), "aten", "neg", is_complex=True)
    proto = assert_matches_eager(lambda z: (-z, -z.real), torch.randn(3, dtype=torch.cfloat), onnx_registry=registry)
    assert op_types(proto).count("Neg") == 1 and "Sub" in op_types(proto)


def test_onnxscript_functions():
    onnxscript = pytest.importorskip("onnxscript")
    op, local = onnxscript.opset18, onnxscript.values.Opset("local", 1)

    @onnxscript.script(local, default_opset=op)
    def level(x):
        return op.Min(op.ReduceMean(x, [-1]), 0.5)

    @onnxscript.script(local, default_opset=op)
    def mixed(x, gain: float, dim: int = 0):
        return op.Softmax(x, axis=dim) * gain + level(x)

    @onnxscript.script(local, default_opset=op)
    def branches(x):
        if op.ReduceSum(x, keepdims=0) > 0:
            y = op.Abs(x)
        else:
            flipped = -x
            y = op.Abs(flipped)
        return y

    assert_matches_eager(lambda x: mix(x, 3.0, 1), *SIZES, onnx_registry=holding(mixed, "registry_test", "mix"))
    registry = holding(branches, "aten", "abs")
    program = dynamo_export(torch.abs, SIZES[0], export_options=ExportOptions(18, onnx_registry=registry))
    torch.testing.assert_close(program(SIZES[0]), SIZES[0].abs())
    assert_refused(torch.abs, SIZES[0], onnx_registry=registry, match="written for opset 18")


@pytest.mark.parametrize(
    "arguments", [(3, "aten", "relu"), (MIX, "aten::relu", "relu"), (MIX, "aten", ""), (onnx.FunctionProto(), "a", "b")]
)
def test_bad_registrations(arguments):
    with pytest.raises(InvalidArgumentError):
        OnnxRegistry().register_op(*arguments)
