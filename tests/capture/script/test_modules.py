"""Scripted modules, methods and functions, alone and within a traced model."""

import enum
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_onnx_legacy
from tests.capture.script.support import all_op_types, assert_script_matches, freeze, script, trace
from tests.harness import assert_matches_eager, export, op_types, randn

torch.manual_seed(0)
INPUTS = [torch.rand(3, 4), -torch.rand(5, 4)]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, gain: float = 2.0):
        return self.up(x) * gain if x.sum() > 0 else self.down(x)

    @torch.jit.export
    def both(self, x):
        return self.up(x) + self.down(x)


class Outer(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.first, self.gate = nn.Identity(), gate

    def forward(self, x):
        return self.gate(self.first(x), gain=3.0).relu_() + self.gate(x)


def image_network():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout()
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    "make", [script, lambda m: freeze(script(m.eval())), lambda m: trace(m.eval(), randn((2, 3, 8, 8)))]
)
def test_a_scripted_network_gives_the_traced_one_s_operators(make):
    model, inputs = image_network(), randn((2, 3, 8, 8), (3, 3, 12, 10))
    assert op_types(assert_matches_eager(make(model), *inputs)) == op_types(export(model, *inputs))


def test_names_are_those_of_the_traced_model():
    def names(model):
        graph = torch_onnx_legacy.export(model, torch.randn(2, 3, 8, 8)).model_proto.graph
        return [[item.name for item in field] for field in (graph.input, graph.initializer, graph.node)]

    assert names(script(model := image_network())) == names(model)


def test_a_scripted_submodule_keeps_its_branch_and_its_names():
    proto = assert_matches_eager(Outer(script(Gate())), *INPUTS)
    assert [node.name for node in proto.graph.node if node.op_type == "If"] == ["/gate/If", "/gate_1/If"]
    assert {tensor.name for tensor in proto.graph.initializer} == set(Outer(Gate()).state_dict())


def test_a_method_can_be_the_model_or_be_called_by_it():
    gate = script(Gate())
    assert {t.name for t in assert_matches_eager(gate.both, *INPUTS).graph.initializer} == set(gate.state_dict())
    hidden = [gate.both]
    assert_matches_eager(lambda x: hidden[0](x) + 1, *INPUTS)


def repeat_rows(x, count: int):
    for _ in range(count):
        x = x + torch.tensor([1.0, 2.0, 3.0, 4.0]) * max(count, 2)
    return F.interpolate(F.conv1d(x[None], torch.ones(1, x.size(0), 1)), scale_factor=2.0)


def test_script_if_tracing_compiles_its_function_during_the_trace():
    lazy = torch.jit._trace._script_if_tracing(repeat_rows)
    assert "Loop" in all_op_types(assert_matches_eager(lambda x: lazy(x, x.size(0)), *INPUTS))
    torch.testing.assert_close(script(repeat_rows)(INPUTS[0], 2), repeat_rows(INPUTS[0], 2))


def test_a_script_s_writes_and_numbers_reach_the_python_code():
    @script
    def bump(x):
        if x.sum() > 0:
            x[0] += 1
        return x.size(0) * 2

    def model(x):
        y = x.clone()
        view = y.t()
        return torch.ones(bump(y)), view

    assert_matches_eager(model, *INPUTS)


class Counting(nn.Module):
    history: list[Tensor]
    last: Tensor | None

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.last = 0, [], None
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        if x.sum() > 0:
            self.calls += 1
            self.total += x[0]
        self.history.append(x[0])
        self.last = x
        return F.dropout(x, 0.5, self.training) + self.total * self.calls + len(self.history)


def test_attributes_follow_the_script_and_are_left_as_they_were():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = script(Counting())

        def forward(self, x):
            return self.inner(x) + self.inner(x * 2) + self.inner.last

    assert_matches_eager(model := Twice(), *INPUTS, verify=True, state=False)
    inner = model.inner
    assert (inner.calls, inner.history, inner.last, inner.training) == (0, [], None, True) and not inner.total.any()


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class Result(NamedTuple):
    value: Tensor
    rows: int


class Box:
    def __init__(self, value: Tensor):
        self.value = value

    def grow(self, by: Tensor):
        self.value = self.value + by


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.mode, self.steps = Mode.MEAN, nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Tanh()})

    @torch.jit.ignore
    def in_python(self, x: Tensor) -> Tensor:
        return x * x.shape[0]

    def forward(self, given: dict[str, Tensor], pair: tuple[Tensor, Tensor], bias: Tensor | None = None):
        box = Box(given["x"])
        for name, step in self.steps.items():
            if name.startswith("a") or box.value.sum() > 0:
                box.grow(step(box.value))
        with torch.no_grad():
            later = torch.jit._async.fork(torch.relu, self.in_python(box.value))
        value = torch.jit._async.wait(later) + pair[0] * pair[1] + (0.0 if bias is None else float(bias.sum()))
        print("never in the file")
        return {"result": Result(value.mean(0) if self.mode == Mode.MEAN else value.sum(0), value.size(0))}


def test_classes_enums_forks_and_ignored_methods():
    model, examples = script(Features()), [({"x": x}, (x, x[0]), None) for x in INPUTS]
    program = torch_onnx_legacy.export(model, examples[0], dynamic_axes={"given.x": [0], "pair.0": [0]})
    assert [value.name for value in program.model_proto.graph.input] == ["given.x", "pair.0", "pair.1"]
    for example in examples:
        torch.testing.assert_close(program(*example)["result"].value, model(*example)["result"].value)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True), nn.GRU(8, 4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        self.decoder = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        y, (h, _) = self.lstm(x)
        z = self.encoder(self.gru(y)[0])
        return self.decoder(x, z), self.attention(z, z, z), h


def test_recurrent_and_attention_layers():
    assert "If" not in all_op_types(assert_script_matches(Layers(), *randn((2, 3, 4), (3, 5, 4))))


class Fused(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x, padding):
        y = self.layer(x, src_key_padding_mask=padding)
        return y, self.attention(y, y, y, key_padding_mask=padding), self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "norm_first": True}])
def test_a_frozen_module_s_fused_attention(options):
    examples = [(torch.randn(n, n + 1, 4), torch.ones(n, n + 1).triu(2).bool()) for n in (2, 3)]
    assert_matches_eager(freeze(script(Fused(**options).eval())), *examples)


def test_a_traced_module_s_sizes_stay_dynamic():
    def function(x):
        return x.view(x.size(0) * 2, x.size(1) // 2) * 2.5 + 1, x.long() * 1.5

    proto = assert_matches_eager(trace(function, INPUTS[0]), *INPUTS)
    assert [size.dim_param or size.dim_value for size in proto.graph.output[0].type.tensor_type.shape.dim] == [
        "2*x0_0",
        2,
    ]


@pytest.mark.parametrize(
    "args, message",
    [((), "'x' is missing"), ((INPUTS[0], 1.0, 2), "too many arguments"), (("text",), "must be Tensor, not str")],
)
def test_wrong_arguments_are_named(args, message):
    with pytest.raises(torch_onnx_legacy.CaptureError, match=message):
        torch_onnx_legacy.export(script(Gate()), args)


def test_an_error_on_the_example_names_the_script_s_line():
    with pytest.raises(torch_onnx_legacy.CaptureError, match=r"(?s)test_modules.py:\d+ +return self.up.*shapes"):
        torch_onnx_legacy.export(script(Gate()), torch.rand(2, 5))


def test_a_module_without_a_forward_is_turned_away():
    with pytest.raises(torch_onnx_legacy.InvalidArgumentError, match="no forward method"):
        torch_onnx_legacy.export(script(nn.LSTM(4, 4)), INPUTS[0])


def doubled_input(module, given: tuple[Tensor]) -> tuple[Tensor]:
    return (given[0] * 2,)


def shifted_output(module, given: tuple[Tensor], result: Tensor) -> Tensor:
    return result + 1


def test_scripted_hooks_run():
    for module in (model := nn.Sequential(nn.Linear(4, 4)), model[0]):
        module.register_forward_pre_hook(doubled_input)
        module.register_forward_hook(shifted_output)
    torch.testing.assert_close(torch_onnx_legacy.export(script(model), INPUTS[0])(INPUTS[0]), model(INPUTS[0]))


def test_weights_can_be_inputs_and_operators_can_be_compared():
    model = script(Gate())
    program = torch_onnx_legacy.export(model, INPUTS[0], export_params=False, op_level_debug=True)
    assert [value.name for value in program.model_proto.graph.input] == ["x", *model.state_dict()]
    torch.testing.assert_close(program(-INPUTS[0]), model(-INPUTS[0]))
