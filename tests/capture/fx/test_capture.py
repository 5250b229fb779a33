"""`capture="export"` takes the models that the trace takes, and gives files with the same names."""

import copy
import dataclasses
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import harness
from tests.capture.isolation.test_state import Restless, torch_state
from tests.harness import op_types, randn
from torch_onnx_legacy import (
    CaptureError,
    FrozenValueError,
    InvalidArgumentError,
    TrainingMode,
    UnsupportedOperatorError,
    export,
)

assert_matches_eager = functools.partial(harness.assert_matches_eager, capture="export")
SIZES = torch.randn(2, 7), torch.randn(1, 90), torch.randn(3, 3)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList([nn.Sequential(nn.LayerNorm(4), nn.ReLU())])
        self.register_buffer("scale", torch.rand(4))
        self.register_buffer("shift", torch.rand(4), persistent=False)

    def forward(self, ids):
        return self.head(self.blocks[0](self.blocks[0](self.embed(ids) * self.scale + self.shift)))


def test_weights_and_nodes_have_the_names_that_the_trace_gives():
    model, ids = Tied(), torch.randint(9, (2, 5))
    exported = assert_matches_eager(model, ids, torch.randint(9, (1, 8)), opset=17).graph
    traced = harness.export(model, ids, torch.randint(9, (1, 8)), opset=17).graph
    assert [x.name for x in exported.initializer] == [x.name for x in traced.initializer]
    assert [x.name for x in exported.node] == [x.name for x in traced.node]
    assert "/blocks.0/blocks.0.1/Relu" in [x.name for x in exported.node]


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def test_arguments_and_results_nest_as_the_model_s_do():
    layer, gain = nn.Linear(3, 3), nn.Parameter(torch.rand(3))

    def model(pair, mask=None, *, extra, mode):
        return {"sum": Pair(layer(pair.first) * gain + extra["b"], pair.second), "none": mask, "n": pair.first.shape[0]}

    def call(n):
        x = torch.randn(n, 3)
        return (Pair(x, x),), {"mode": "fast", "extra": {"b": torch.randn(3)}}

    args, kwargs = call(2)
    program = export(model, args, kwargs=kwargs, capture="export", dynamic_axes={"pair.first": [0], "pair.second": [0]})
    args, kwargs = call(5)
    got, want = program(*args, **kwargs), model(*args, **kwargs)
    torch.testing.assert_close(vars(got["sum"]), vars(want["sum"]))
    assert got["none"] is None and got["n"] == 5
    assert set(program.weights) == {"layer.weight", "layer.bias", "gain"}


def test_numbers_are_inputs_unless_they_steer_python():
    def model(x, count, scale, repeats, flag):
        for _ in range(repeats):
            x = x.sin()
        return x[:count] * scale if flag else x

    proto = assert_matches_eager(model, (SIZES[0][0], 2, 0.5, 2, True), (SIZES[0][1], 5, -3.25, 2, True))
    assert [value.name for value in proto.graph.input] == ["x0", "x1", "x2"]


def checks(x):
    assert x.shape[1] < 100, f"too long: {x.shape[1]:3d}"
    if torch.isnan(x).any():
        raise ValueError("bad input")
    assert x[x > 100].numel() == 0
    return x + 1


def assigns(x):
    table = torch.zeros(8, 3)
    table[: x.shape[0]] = x
    return table


def writes(x):
    y = x.mul_(2) + 1
    y[:, 1:] += x[:, :-1]
    y.data[0] = 3
    return x, y


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:, math.ceil(x.shape[1] / 4) : round(x.shape[1] / 2)] * x.shape[1] ** -0.5,
        lambda x: x[:, :5].sum(1) / x[:, :5].shape[1],
        lambda x: x[:, max(x.shape[1] - 5, 0) : min(x.shape[1], 8, 20)] + divmod(x.shape[1], 4)[1],
        lambda x: x * 2 if isinstance(x.shape[1], int) else x,
        lambda x: (torch.tensor([x.shape[0], 1]), x.shape[1] / 2, torch.sym_sum([x.shape[0], x.shape[1], 1])),
        lambda x: (y := F.max_pool1d(x, 2, ceil_mode=True)).sum(1) / y.shape[1],
        lambda x: (x[x > 0].sum(), x.nonzero().shape[0], torch.arange((x > 0).sum().item()), x.round().unique()),
        lambda x: (kept := x[:, x[0] > 0]).new_ones(kept.shape[1] + 1) * x.max().item(),
        checks,
        writes,
    ],
)
def test_sizes_and_data_dependent_sizes_follow_the_input(model):
    assert_matches_eager(model, *SIZES)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), [(1, 1, 3), (3, 7, 3)]),
        (nn.GRU(3, 4), [(5, 1, 3), (2, 4, 3)]),
        (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), [(1, 1, 4), (3, 5, 4)]),
        (nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten()), [(1, 2, 9, 9), (2, 2, 12, 7)]),
        (nn.Sequential(nn.Upsample(scale_factor=1.5), nn.GroupNorm(1, 2)), [(1, 2, 4, 4), (2, 2, 5, 3)]),
        (lambda x: (torch.broadcast_tensors(x, x[-1:])[1], x.sum_to_size(1, 3), x * 2), [(1, 3), (5, 3)]),
        (lambda x: torch.zeros(8, 3).slice_scatter(x, 0, 0, x.shape[0]) + assigns(x), [(1, 3), (5, 3)]),
        (lambda x: (y := torch.kron(x, x)) / y.shape[0], [(1, 3), (4, 2)]),
    ],
)
def test_axes_stay_free_where_export_alone_would_fix_them(model, shapes):
    assert_matches_eager(model, *randn(*shapes))


def test_sizes_that_broadcast_on_the_example_are_both_free():
    examples = [randn((a, 2), (b, 2)) for a, b in [(3, 1), (1, 4), (5, 5)]]
    assert_matches_eager(lambda x, y: (z := x + y) / z.shape[0], *examples)


def test_a_decoder_s_step_of_one_token_serves_for_longer_ones():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes)).eval()

    def step(ids, mask, past):
        (cache := transformers.DynamicCache()).update(past[0], past[1], 0)
        return model(ids, mask, past_key_values=cache).logits

    def call(batch, past, new):
        return torch.randint(20, (batch, new)), torch.ones(batch, past + new).long(), torch.randn(2, batch, 2, past, 8)

    assert_matches_eager(step, call(1, 3, 1), call(2, 5, 3), call(3, 2, 1))


@pytest.mark.parametrize("training", [TrainingMode.EVAL, TrainingMode.TRAINING])
@pytest.mark.parametrize("fail", [None, "in Python"])
def test_the_model_its_inputs_and_torch_stay_as_they_were(fail, training):
    export(nn.ReLU(), SIZES[0], capture="export")  # Its imports add functions to torch.
    model, x = Restless(), torch.randn(4, 3)
    before = dict(vars(model)), copy.deepcopy(model.state_dict()), x.clone(), torch_state()
    if fail:
        with pytest.raises(CaptureError, match=r"(?s)test_state.py:\d+ +raise KeyError"):
            export(model, (x, fail), training=training, capture="export")
    else:
        program = export(model, x, training=training, capture="export", state=False)
        torch.testing.assert_close(program(x), copy.deepcopy(model).train(training is TrainingMode.TRAINING)(x.clone()))
    assert vars(model).keys() == before[0].keys() and not model.history and model.total.tolist() == [1, 1, 1]
    torch.testing.assert_close((model.state_dict(), x), before[1:3])
    assert torch_state() == before[3]


@pytest.mark.parametrize(("training", "drops"), [(TrainingMode.EVAL, False), (TrainingMode.PRESERVE, True)])
def test_the_training_mode_decides_on_dropout(training, drops):
    proto = harness.export(nn.Dropout(), SIZES[0], opset=13, training=training, capture="export")
    assert (op_types(proto) != ["Identity"]) == drops


def test_the_model_knows_that_it_is_exported():
    program = export(lambda x: x + torch.onnx.is_in_onnx_export(), torch.zeros(1), capture="export")
    assert program(torch.zeros(1)).item() == 1


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 7)

    def forward(self, x):
        with torch.enable_grad():
            x = x.sin()
        with torch.autocast("cpu", torch.float16):
            y = self.linear(x)
            with torch.autocast("cpu", enabled=False):
                z = self.linear(y.float())
        return y, z


def test_regions_of_grad_mode_and_autocast_are_followed():
    assert_matches_eager(Regions(), SIZES[0], rtol=5e-3, atol=5e-3)  # Those of float16.


def test_errors_name_the_user_s_line_and_module():
    def helper(x):
        return torch.linalg.eigvals(x).real

    class Inner(nn.Module):
        def forward(self, x):
            return helper(x)

    with pytest.raises(UnsupportedOperatorError, match=r"(?s)in 0.0\n.*test_capture.py:\d+ +return torch.linalg.eig"):
        export(nn.Sequential(nn.Sequential(Inner())), SIZES[2], capture="export")
    with pytest.raises(FrozenValueError, match=r"(?s)test_capture.py:\d+ .*x.sum\(\) > 0.*torch.cond"):
        export(lambda x: x if x.sum() > 0 else -x, SIZES[0], capture="export")
    with pytest.raises(InvalidArgumentError, match="capture must be"):
        export(helper, SIZES[2], capture="dynamo")


def test_a_model_on_the_meta_device_gets_its_weights_later():
    real, ids = Tied().eval(), torch.randint(9, (2, 5))
    absent = copy.deepcopy(real).to("meta")
    absent.head.weight, absent.shift = absent.embed.weight, real.shift
    program = export(absent, ids.to("meta"), capture="export")
    program.apply_weights(real.state_dict())
    torch.testing.assert_close(program(ids), real(ids))


def test_a_module_with_two_names_keeps_the_paths_of_the_trace():
    shared = nn.Sequential(nn.Linear(7, 7), nn.ReLU())
    protos = [harness.export(nn.Sequential(shared, shared), SIZES[0], capture=x) for x in ("trace", "export")]
    assert [node.name for node in protos[1].graph.node] == [node.name for node in protos[0].graph.node]


@pytest.mark.parametrize("join", [torch.add, lambda x, y: torch.where(x > 0, y, x).relu()])
def test_the_size_of_a_broadcast_is_read_from_its_result(join):
    def model(x, y):
        return (z := join(x, y)) / z.size(0) + z.numel()

    examples = [(torch.randn(a), torch.randn(b)) for a, b in [(4, 4), (1, 5), (5, 1)]]
    assert_matches_eager(model, *examples, capture="export")
