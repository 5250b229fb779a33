"""`torch.cond`, `while_loop`, `scan` and `map` become If and Loop."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_onnx_legacy as legacy
from tests.harness import export, guards_of, op_types, run

INPUTS = torch.rand(3, 4) + 0.5, -torch.rand(6, 4), torch.rand(1, 4) + 0.5


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        (y := x * 2)[:, 0] += 1
        return torch.cond(x.sum() > 0, lambda y: self.first(y).relu_(), lambda y: self.second(y) + x, (y,))


def gate(model, x):
    (y := x * 2)[:, 0] += 1
    return model.first(y).relu() if x.sum() > 0 else model.second(y) + x


def nested(x):
    def inner(x):
        return torch.cond(x.shape[0] > 2, lambda x: (x + 1, x.sum()), lambda x: (x - 1, x.mean()), (x,))

    return torch.cond(x.sum() > 0, inner, lambda x: (x[:1].clone(), x.max()), (x,))


def plain_nested(x):
    return ((x + 1, x.sum()) if len(x) > 2 else (x - 1, x.mean())) if x.sum() > 0 else (x[:1], x.max())


def doubles(x):
    return while_loop(lambda n, y: y.abs().sum() < 9, lambda n, y: (n + 1, y * 2 + x), (torch.tensor(0), x.clone()))


def plain_doubles(x):
    n, y = torch.tensor(0), x
    while y.abs().sum() < 9:
        n, y = n + 1, y * 2 + x
    return n, y


def sums(x):
    return scan(lambda total, row: (total + row, total * row), torch.zeros(4), x, reverse=True)


def plain_sums(x):
    return x.sum(0), (x.flip(0).cumsum(0).flip(0) - x) * x


GATE = Gate()
CASES = {
    "cond": (GATE, lambda x: [gate(GATE, x)], "If"),
    "nested": (nested, plain_nested, "If"),
    "while_loop": (doubles, plain_doubles, "Loop"),
    "scan": (sums, plain_sums, "Loop"),
    "map": (lambda x: map_rows(lambda row, y: row * y.sum(), x, x.clone()), lambda x: [x * x.sum()], "Loop"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_file_takes_the_way_that_each_input_decides(name):
    model, plain, op_type = CASES[name]
    proto = export(model, *INPUTS, capture="export")
    assert op_type in op_types(proto)
    for x in INPUTS:
        torch.testing.assert_close(run(proto, x), list(plain(x)))


def test_control_flow_is_verified_and_the_trace_says_what_it_needs():
    for model in GATE, doubles, sums:
        assert legacy.export(model, INPUTS[0], capture="export", op_level_debug=True).verification.passed
    with pytest.raises(legacy.CaptureError, match=r'(?s)return torch.cond.*Pass capture="export"'):
        legacy.export(GATE, INPUTS[0])


def test_a_branch_on_a_size_is_noticed_inside_a_branch_on_data():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x * (2 if x.shape[0] > 4 else 3), lambda x: -x, (x,))

    assert guards_of(export(model, *INPUTS, capture="export")) == ["x0_0 <= 4"]


def test_a_program_with_a_branch_keeps_its_weights_names():
    program = torch.export.export(GATE, INPUTS[:1], dynamic_shapes=({0: torch.export.Dim("n")},))
    proto = export(program, *INPUTS)
    assert {x.name for x in proto.graph.initializer} == set(GATE.state_dict())
    for x in INPUTS:
        torch.testing.assert_close(run(proto, x), [gate(GATE, x)])


def test_nodes_in_branches_have_their_module_paths_and_lines():
    proto = export(nn.Sequential(Gate()), INPUTS[0], capture="export", strip_doc_string=False)
    branches = [branch.g for node in proto.graph.node if node.op_type == "If" for branch in node.attribute]
    products = [node for branch in branches for node in branch.node if node.op_type == "Gemm"]
    assert sorted(node.name for node in products) == ["/0/first/Gemm", "/0/second/Gemm"]
    assert all("torch.cond(" in node.doc_string for node in products)


def test_branches_may_shrink_dynamic_images():
    first, second = nn.Conv2d(2, 3, 3, stride=2), nn.Conv2d(2, 3, 2)
    images = torch.rand(2, 2, 8, 9), -torch.rand(1, 2, 5, 12)

    def model(x):
        return torch.cond(x.sum() > 0, lambda x: first(x), lambda x: second(x), (x,)).flatten(1)

    proto = export(model, *images, capture="export")
    for x, layer in zip(images, (first, second)):
        torch.testing.assert_close(run(proto, x), [layer(x).flatten(1)])


def test_torch_keeps_neither_the_model_nor_its_symbols():
    def kept():
        gc.collect()
        return sum(type(x) is ShapeEnv for x in gc.get_objects()) + len(torch.fx.graph_module._loader.eval_cache)

    def exported():
        export(model := Gate(), *INPUTS, capture="export")
        return weakref.ref(model)

    exported()
    before, model = kept(), exported()
    assert kept() <= before and model() is None
