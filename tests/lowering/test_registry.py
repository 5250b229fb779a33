"""Users' symbolics, the helpers that they use, and the error for operators that have none."""

import pytest
import torch
from torch import nn

from tests.custom_operators import define
from tests.harness import assert_matches_eager, assert_refused, export, op_types
from torch_onnx_legacy import ExportWarning, InvalidArgumentError, UnsupportedOperatorError, symbolic
from torch_onnx_legacy import symbolic_helper as helper


def test_an_export_takes_the_highest_since_not_above_its_opset():
    op, name = define("(Tensor x) -> Tensor", lambda x: x * 2)
    symbolic(name, since=10)(lambda g, x: x + x)
    symbolic(name, since=13)(lambda g, x: x * 2)
    forms = [op_types(assert_matches_eager(op, torch.randn(2), opset=opset)) for opset in (10, 12, 13, 20)]
    assert forms == [["Add"], ["Add"], ["Mul"], ["Mul"]]
    assert_refused(op, torch.randn(2), opset=9, match="Supported from opset 10: pass opset_version=10")


def test_parse_args_converts_each_kind():
    signature = "(Tensor x, int i, int[] ints, float f, float[] fs, bool b, str s, Tensor t, "
    signature += "ScalarType d, Scalar v, int? n) -> Tensor"
    op, name = define(signature, lambda x, *_: x + 1)
    seen = []

    @symbolic(name)
    @helper.parse_args("v", "i", "is", "f", "fs", "b", "s", "t", "dtype", "v", "none")
    def lower(g, x, *others):
        seen.extend(others)
        return g.op("Add", x, g.op("Constant", value_t=torch.tensor(1.0)))

    def model(x):
        return op(x, x.shape[0], [1, x.shape[0]], 2, [1, 2.5], True, "a", torch.ones(1), torch.int8, 3, None)

    assert_matches_eager(model, torch.randn(4))
    *plain, tensor, dtype, value, nothing = seen
    assert plain == [4, [1, 4], 2.0, [1.0, 2.5], True, "a"]
    assert (tensor.tolist(), dtype, helper.constant_of(value).item(), nothing) == ([1], torch.int8, 3, None)
    with pytest.raises(InvalidArgumentError, match="no descriptor 'x'"):
        helper.parse_args("x")


def test_queries_describe_the_arguments():
    op, name = define("(Tensor[] xs) -> Tensor", lambda xs: xs[0].clone())
    seen = {}

    @symbolic(name)
    def lower(g, xs):
        x, weight, constant = helper.unpack_list(xs)
        seen.update(rank=helper.rank_of(x), sizes=helper.sizes_of(x), dtype=helper.dtype_of(constant))
        seen.update(fixed=[helper.is_constant(v) for v in xs], complex=helper.is_complex_value(x))
        seen.update(same=[helper.args_have_same_dtype(pair) for pair in ([x, weight], [x, constant])])
        return x

    weight = nn.Parameter(torch.ones(1))
    assert_matches_eager(lambda x: op([x, weight, torch.arange(2)]), torch.randn(2, 3), torch.randn(4, 3))
    assert seen == {
        "rank": 2,
        "sizes": [None, 3],
        "dtype": torch.int64,
        "fixed": [False, False, True],
        "complex": False,
        "same": [True, False],
    }


def test_promotion_is_applied_before_the_symbolic():
    op, name = define("(Tensor a, Scalar b) -> Tensor", lambda a, b: a * b)
    symbolic(name, promote=helper.common(0, 1))(lambda g, a, b: a * b)
    assert_matches_eager(lambda x: (op(x, 0.5), op(x, 2)), torch.arange(3, dtype=torch.int32))


def test_a_training_flag_against_the_exports_mode_warns():
    op, name = define("(Tensor x) -> Tensor", lambda x: x.clone())
    symbolic(name)(lambda g, x: helper.check_training_mode(True, "noise") or x)
    with pytest.warns(ExportWarning, match="noise runs in training mode"):
        export(op, torch.ones(1))


@pytest.mark.parametrize(
    ("lower", "message"),
    [
        (lambda g, x: g.cast(x, torch.int64), "PyTorch's is torch.float32"),
        (lambda g, x: g.unsqueeze(x, [0]), r"the shape \[1, 2\], and PyTorch's \[2\]"),
        (lambda g, x: g.op("Relu", x, alpha_f=1), "no attribute 'alpha'"),
        (lambda g, x: g.op("Bernoulli", x), "no Bernoulli operator at this opset.*opset_version=15"),
        (lambda g: None, "does not fit"),
        (lambda g, x: helper.require_opset(g, 16, "Warping"), "Warping has no exact form.*opset_version=16"),
    ],
)
def test_a_faulty_symbolic_is_refused_and_not_written(lower, message):
    op, name = define("(Tensor x) -> Tensor", lambda x: x.clone())
    symbolic(name)(lower)
    with pytest.raises(UnsupportedOperatorError, match=f"(?s){message}"):
        export(op, torch.ones(2))


def test_all_unsupported_operators_come_in_one_error():
    (warp, first), (blur, second) = (define("(Tensor x) -> Tensor", lambda x: x + 1) for _ in range(2))

    class Head(nn.Module):
        def forward(self, x):
            flow = warp(warp(x).relu())
            return blur(flow.view(x.shape[0], -1))

    error = assert_refused(
        nn.Sequential(nn.ReLU(), Head()), torch.ones(2, 2), match="2 operators cannot be exported at opset 11"
    )
    line = Head.forward.__code__.co_firstlineno + 1
    assert error.operators == (first, second)
    assert str(error).splitlines()[1:4] == [
        f"  {first} (2 uses), first in 1",
        f"    {__file__}:{line}  flow = warp(warp(x).relu())",
        "    Supported at no opset: use other operators here, or register a symbolic with "
        f'@torch_onnx_legacy.symbolic("{first}", since=11).',
    ]


def test_an_operator_without_a_symbolic_goes_through_its_definition():
    def definition(x, y):
        return (x.sin() * y).sum(1) / x.shape[1]

    op, _ = define("(Tensor x, Tensor y) -> Tensor", definition, "CompositeImplicitAutograd")
    examples = [(torch.randn(rows, columns), torch.randn(rows, columns)) for rows, columns in ((1, 3), (4, 4), (2, 1))]
    assert_matches_eager(op, *examples)


@pytest.mark.parametrize(
    "special", [lambda x: x.shape[0] > 3, lambda x: x.shape[0] % 2 == 0, lambda x: x.shape[0] == 5]
)
def test_a_definition_that_branches_on_a_dynamic_size_is_refused(special):
    op, _ = define("(Tensor x) -> Tensor", lambda x: x * 2 if special(x) else x + 1, "CompositeImplicitAutograd")
    assert_matches_eager(op, torch.randn(4))
    assert_refused(op, torch.randn(4), torch.randn(5), match="axis 0 .* of 'x0'. Make that static")
