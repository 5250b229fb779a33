"""`dynamic_shapes`, and what happens to a dynamic axis that the model does not leave free."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from torch_onnx_legacy import (
    CaptureError,
    InvalidArgumentError,
    export,
)

X = torch.randn(6, 4)


def shapes(program):
    inputs = program.model_proto.graph.input
    return [[size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim] for value in inputs]


def joins(x, more, *, bias):
    return torch.cat([x, more["y"], *more["rest"]]) + bias


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize("by_name", [False, True])
def test_dynamic_shapes_mirror_the_arguments(capture, by_name):
    n = Dim("n", max=64)
    given = ({0: n}, {"y": (2 * n, Dim.STATIC), "rest": [{0: "m", 1: 4}, [Dim.DYNAMIC, None]]}, None)

    def call(a, b, c):
        more = {"y": torch.randn(2 * a, 4), "rest": [torch.randn(b, 4), torch.randn(c, 4)]}
        return (torch.randn(a, 4), more), {"bias": torch.randn(4)}

    args, kwargs = call(1, 2, 3)
    given = dict(zip(["x", "more"], given)) if by_name else given
    program = export(joins, args, kwargs=kwargs, dynamic_shapes=given, capture=capture, input_names=["a"])
    assert shapes(program) == [["n", 4], ["2*n", 4], ["m", 4], ["more.rest.1_dim_0", 4], [4]]
    args, kwargs = call(5, 1, 2)
    torch.testing.assert_close(program(*args, **kwargs), joins(*args, **kwargs))


def test_a_shapes_collection_and_a_dynamic_integer():
    collection = torch.export.ShapesCollection()
    collection[X] = {0: Dim("rows")}
    assert shapes(export(nn.ReLU(), X, dynamic_shapes=collection, capture="export")) == [["rows", 4]]
    program = export(lambda x, n, m: x[:n] * m, (X, 2, 3), dynamic_shapes=(None, Dim.DYNAMIC, None), capture="export")
    assert shapes(program) == [[6, 4], []]
    torch.testing.assert_close(program(X, 5, 3), X[:5] * 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": {0: Dim("n")}}, "'y', which is none of the arguments"),
        (({0: Dim("n")}, None), "2 entries"),
        ({"input": {2: Dim("n")}}, r"whose shape is \[6, 4\]"),
        ({"input": {0: 1.5}}, "axis 0 of 'input'"),
        ({"input": {0: Dim("n", max=5)}}, "allows 0 to 5"),
        ("batch", "must be a tuple"),
    ],
)
def test_bad_dynamic_shapes(given, message):
    with pytest.raises(InvalidArgumentError, match=message):
        export(nn.ReLU(), X, dynamic_shapes=given, capture="export")


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / len([0] * x.shape[0]),
        lambda x: x / len(range(x.shape[0] // 4)),
        lambda x: sum(x[i] for i in range(len(x))),
        lambda x: x.view(24),
        lambda x: x + torch.ones(6, 4),
        lambda x: x * 2 if x.shape[0] == 6 else x,
        lambda x: torch.stack([row.sin() for row in x.unbind()]),
    ],
)
@pytest.mark.parametrize("option", [{"dynamic_axes": {"x": {0: "batch"}}}, {"dynamic_shapes": ({0: Dim("batch")},)}])
def test_a_specialized_axis_is_an_error_that_names_it(model, option, tmp_path):
    with pytest.raises(CaptureError, match=r"(?s)axis 0 \('batch'\) of 'x' is fixed at 6.*test_axes.py:\d+ +lambda"):
        export(model, X, tmp_path / "model.onnx", capture="export", **option)
    assert not list(tmp_path.iterdir())


def branches(x):
    return x * 2 if x.shape[0] > 4 else x


def test_a_branch_on_a_size_is_guarded_whatever_range_is_declared():
    program = export(branches, X, capture="export", dynamic_shapes=({0: Dim("n", min=5)},))
    torch.testing.assert_close(program(X[:5]), X[:5] * 2)
    assert [guard.condition for guard in program.guards] == ["n > 4"]


def test_a_shortcut_for_size_one_is_guarded_or_refused():
    def model(x):
        return x * 2 if x.shape[0] == 1 else x

    [guard] = export(model, X, capture="export", dynamic_axes={"x": {0: "n"}}).guards
    assert guard.condition == "n != 1"
    with pytest.raises(CaptureError, match="fixed at 1"):
        export(model, X[:1], capture="export", dynamic_axes={"x": [0]})


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Linear(4, 2), ["x_dim_0", 4]),
        (branches, [6, "x_dim_1"]),
        (lambda x: x.flatten() @ torch.ones(24), [6, 4]),
        (lambda x: x.T.split(4, 1), [6, "x_dim_1"]),
    ],
)
def test_an_automatic_axis_is_static_where_it_must_be(model, expected):
    program = export(model, X, capture="export", input_names=["x"], dynamic_shapes=([Dim.AUTO, Dim.AUTO],))
    assert shapes(program) == [expected]
