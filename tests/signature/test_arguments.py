"""How arguments and results become the file's inputs and outputs."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_onnx_legacy
from tests.harness import assert_matches_eager, randn
from torch_onnx_legacy import InvalidArgumentError, export

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    points: torch.Tensor
    label: str
    weight: float


def names(values):
    return [value.name for value in values]


def shapes(values):
    return [[size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim] for value in values]


def test_nested_arguments_take_their_parameters_names():
    def model(pair, views, sample, *rest, bias):
        return pair.left + pair.right + views["a"][1] * sample.weight + sample.points + rest[0] + bias

    def arguments():
        x = randn(*[(2,)] * 7)
        return (Pair(*x[:2]), {"a": list(x[2:4])}, Sample(x[4], "cat", 0.5), x[5]), {"bias": x[6]}

    args, kwargs = arguments()
    program = export(model, (*args, kwargs))
    assert names(program.model_proto.graph.input) == [
        *("pair.left", "pair.right", "views.a.0", "views.a.1", "sample.points", "sample.weight", "rest.0", "bias")
    ]
    args, kwargs = arguments()
    torch.testing.assert_close(program(*args, **kwargs), model(*args, **kwargs))


def test_results_nest_as_the_models_do():
    def model(x):
        return {"pair": Pair(x + 1, None), ("a", 1): [x.max(0), Sample(x * 2, "dog", 3.0)], "n": x.shape[0]}

    x = torch.randn(3, 2)
    result = export(model, torch.randn(3, 2))(x)
    assert list(result) == ["pair", ("a", 1), "n"]
    assert isinstance(result["pair"], Pair) and result["pair"].right is None
    peak, sample = result["a", 1]
    assert torch.equal(peak.indices, x.argmax(0)) and torch.equal(sample.points, x * 2)
    assert (sample.label, sample.weight.item(), result["n"].item()) == ("dog", 3.0, 3)


def test_a_program_takes_arguments_by_position_or_by_name():
    program = export(lambda a, b: a - b, randn((2,), (2,)))
    a, b = randn((2,), (2,))
    assert torch.equal(program(b=b, a=a), a - b) and torch.equal(program(a, b=b), a - b)
    with pytest.raises(InvalidArgumentError, match=r"\['a', 'b'\], but was given \['a'\]"):
        program(a)
    with pytest.raises(torch_onnx_legacy.RunError, match="invalid dimensions"):
        program(torch.ones(3), torch.ones(3))


def test_kwargs_follow_the_signature_and_names_follow_their_arguments():
    a, b = randn((2,), (3,))
    graph = export(lambda a, b: (a, b), kwargs={"b": b, "a": a}, input_names=["first", "second"]).model_proto.graph
    assert dict(zip(names(graph.input), shapes(graph.input))) == {"first": [2], "second": [3]}
    graph = export(lambda a, b: (a, b), ({"b": b, "a": a},), input_names=["a", "b"]).model_proto.graph
    assert dict(zip(names(graph.input), shapes(graph.input))) == {"a": [2], "b": [3]}


def test_an_empty_dict_lets_a_dict_be_the_last_positional_argument():
    assert_matches_eager(lambda table: table[1] + table[2], ({1: torch.ones(2), 2: torch.ones(2)}, {}))


def test_unused_repeated_and_returned_tensors_keep_their_places():
    x = torch.randn(2)
    proto = assert_matches_eager(lambda a, b, c: (a, a - b, a, torch.ones(2)), (x, x, x), randn((2,), (2,), (2,)))
    assert names(proto.graph.input) == ["x0", "x1", "x2"]
    assert names(proto.graph.output) == ["output_0", "output_1", "output_2", "output_3"]


def test_python_numbers_are_inputs_of_python_types():
    def model(x, count, scale, flag):
        return x[:count] * scale + flag, count * scale

    proto = assert_matches_eager(model, (torch.randn(6), 2, 0.5, True), (torch.randn(6), -1, 3.25, False))
    assert [value.type.tensor_type.elem_type for value in proto.graph.input] == [1, 7, 11, 9]
    assert shapes(proto.graph.input)[1:] == [[], [], []]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, flag, y: x + y if flag else x - y,
        lambda x, flag, y: x + y if flag is not False else x - y,
        lambda x, flag, y: x - y if isinstance(flag, bool) else x * flag,
        lambda x, flag, y: (x - y).sum(0, keepdim=flag),
    ],
)
def test_a_number_that_only_steers_keeps_its_name_but_is_left_out(model):
    proto = assert_matches_eager(model, (torch.randn(2), False, torch.randn(2)))
    assert names(proto.graph.input) == ["x0", "x2"]


def test_numbers_that_steer_and_numbers_that_compute_mix():
    def model(x, dim, scale, repeat, double):
        for _ in range(repeat):
            x = F.softmax(x * scale, dim)
        return x * 2 if double is True else x

    x = torch.randn(2, 3)
    proto = assert_matches_eager(model, (x, 1, 2.0, 2, True), (x, 1, -0.5, 2, True))
    assert names(proto.graph.input) == ["x0", "x2"]


def test_a_program_rejects_another_value_for_what_the_export_fixed():
    program = export(lambda x, mode, flip: -x if flip and mode == "on" else x, (torch.ones(1), "on", True))
    assert program(torch.ones(1), "on", True).item() == -1
    for other in (("off", True), ("on", False)):
        with pytest.raises(InvalidArgumentError, match="has fixed the argument"):
            program(torch.ones(1), *other)


def test_functions_methods_and_partials_name_the_weights_that_they_reach():
    layer, gain = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), nn.Parameter(torch.randn(2))
    registry = {"head": nn.Linear(2, 2)}
    for model, expected in [
        (lambda x: layer(x) * gain, {"layer.0.weight", "layer.0.bias", "gain"}),
        (layer.forward, {"0.weight", "0.bias"}),
        (functools.partial(F.linear, weight=layer[0].weight), {"weight"}),
        (lambda x: registry["head"](x), {"Linear.weight", "Linear.bias"}),
    ]:
        x = torch.randn(3, 2)
        program = export(model, x)
        assert layer.training
        assert set(program.weights) == expected
        layer.eval()
        torch.testing.assert_close(program(x), model(x))
        layer.train()


def test_outputs_get_their_inferred_shapes():
    def model(x, y):
        return x.sum(2), torch.cat([x, y], 1), x.reshape(-1, 4), x[:, ::2], x[x > 0]

    axes = {"x": {0: "batch", -2: "time"}, "y": [1]}
    graph = export(model, randn((2, 3, 4), (2, 5, 4)), dynamic_axes=axes).model_proto.graph
    assert shapes(graph.input) == [["batch", "time", 4], [2, "y_dynamic_axes_1", 4]]
    assert shapes(graph.output) == [
        ["batch", "time"],
        [2, "time + y_dynamic_axes_1", 4],
        ["batch*time", 4],
        ["batch", "(time + 1)//2", 4],
        ["output_4_dim_0"],
    ]


def test_names_given_to_output_axes_are_written():
    axes = {"x": {0: "rows"}, "y": {-2: "n"}}
    graph = export(lambda x: x + 1, torch.randn(2, 3), output_names=["y"], dynamic_axes=axes).model_proto.graph
    assert shapes(graph.output) == [["n", 3]]


def test_an_input_keeps_its_name_when_a_weight_has_it_too():
    layer, x = nn.Linear(2, 2), torch.randn(1, 2)
    program = export(layer, x, input_names=["weight"], output_names=["/Gemm_output_0"])
    assert set(program.weights) == {"weight_1", "bias"}
    torch.testing.assert_close(program(x), layer(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 29}, "opset_version must be an integer from . to 2., not 29"),
        ({"opset_version": 6}, "opset_version"),
        ({"opset_version": "11"}, "not '11'"),
        ({"input_names": "x"}, "must be a list of strings"),
        ({"input_names": [""]}, "not empty"),
        ({"input_names": ["a", "b"]}, r"has 1 input: \['b'\] would name nothing"),
        ({"input_names": ["a"], "output_names": ["a"]}, "'a' is a duplicate"),
        ({"dynamic_axes": {"imgae": [0]}}, "'imgae', which is no input or output.*Did you mean 'image'"),
        ({"dynamic_axes": {"image": [2]}}, "axis 2 of 'image', which has only 2 axes"),
        ({"dynamic_axes": {"image": {1: "a", -1: "b"}}}, "axis 1 of 'image' twice"),
        ({"dynamic_axes": {"image": {"batch": 0}}}, "'batch' where an axis's number belongs"),
        ({"dynamic_axes": {"image": {0: None}}}, "None where an axis's name belongs"),
        ({"dynamic_axes": {"image": 0}}, "list of axes or a dict"),
        ({"dynamic_axes": [0]}, "must be a dict"),
        ({"metadata": {"epoch": 3}}, "'epoch': 3"),
        ({"training": "eval"}, "training must be"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"f": 3}, "a path or a binary file"),
        ({"f": "no/such/folder/model.onnx"}, "The folder 'no/such/folder' does not exist"),
        ({"f": "."}, "is a folder"),
        ({"args": np.ones(2)}, "torch.from_numpy"),
    ],
)
def test_bad_arguments_are_rejected_before_the_model_runs(options, message):
    def model(image):
        pytest.fail("the model ran")

    with pytest.raises(InvalidArgumentError, match=message):
        export(model, **{"args": torch.ones(2, 3), **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_names": ["a", "b"]}, "has 1 output"),
        ({"dynamic_axes": {"output_3": [0]}}, "'output_3', which is no input or output"),
        ({"dynamic_axes": {"output": [1]}}, "axis 1 of 'output'"),
    ],
)
def test_bad_output_names_and_axes_are_rejected(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        export(torch.relu, torch.ones(2), **options)


@pytest.mark.parametrize("model", [nn.ReLU, {"weight": 1}, None])
def test_only_modules_and_functions_are_models(model):
    with pytest.raises(InvalidArgumentError, match="must be a module or a function"):
        export(model, torch.ones(2))


def test_every_error_has_one_base_class():
    errors = [getattr(torch_onnx_legacy, name) for name in torch_onnx_legacy.__all__ if name.endswith("Error")]
    assert len(errors) > 5 and all(issubclass(error, torch_onnx_legacy.ExportError) for error in errors)
