"""A graph needs no simplifier afterwards."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, export, op_types, randn


def reshapes(x):
    return x.reshape(x.size(0), 3, 8).unsqueeze(1).flatten(2).view(x.size(0), 2, 12).unsqueeze(-1)


@pytest.mark.parametrize("opset", [9, 13, 14])
@pytest.mark.parametrize("others", [[], [(5, 24), (0, 24)]])
def test_reshapes_merge(opset, others):
    assert op_types(assert_matches_eager(reshapes, *randn((2, 24), *others), opset=opset)) == ["Reshape"]


@pytest.mark.parametrize(
    "there_and_back",
    [
        lambda x: x.flatten(0, 1).view(x.shape),
        lambda x: x[None].squeeze(0),
        lambda x: x.permute(1, 2, 0).transpose(0, 2).mT,
        lambda x: x.double().float(),
        lambda x: x * 1 / 1,
    ],
)
def test_steps_that_cancel_leave_nothing(there_and_back):
    proto = assert_matches_eager(lambda x: there_and_back(x).relu(), *randn((2, 3, 4), (5, 6, 4)))
    assert op_types(proto) == ["Relu"]


def test_steps_that_only_seem_to_cancel_stay():
    x = torch.tensor([-0.0, 1.0001, 2**24 + 2])
    assert_matches_eager(
        lambda x: (1 / (x + 0), x.half().float(), (x.int() + 1).float().int(), 1 - x), x, atol=0, rtol=0
    )


def test_the_nodes_that_are_left_keep_their_names():
    proto = export(lambda x: (x.view(6, 4).view(4, 6) * 1 * 2).view(24).relu(), torch.randn(2, 12))
    assert [node.name for node in proto.graph.node if node.op_type != "Constant"] == [
        "/Reshape_1",
        "/Mul_1",
        "/Reshape_2",
        "/Relu",
    ]


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.parametrize(
    ("pad", "folds"),
    [
        (nn.ZeroPad2d((0, 1, 2, 3)), True),
        (nn.ConstantPad2d(1, 0.5), False),
        (nn.ReflectionPad2d(1), False),
        (nn.ConstantPad3d((1, 1, 1, 1, 1, -1), 0.0), False),
    ],
)
def test_zero_padding_folds_into_a_convolution(pad, folds, opset):
    model = nn.Sequential(pad, nn.Conv2d(2, 3, 3, stride=2, padding=1), nn.BatchNorm2d(3))
    proto = assert_matches_eager(model, *randn((1, 2, 6, 7), (2, 2, 9, 5)), opset=opset)
    assert (op_types(proto) == ["Conv"]) == folds


class Fixed(nn.Module):
    def __init__(self, compute, *shape):
        super().__init__()
        self.compute, self.weight = compute, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.compute(x, self.weight)


@pytest.mark.parametrize(
    ("compute", "shape"),
    [
        (lambda x, w: torch.cat([w.expand(x.size(0), -1, -1), x], 1), (1, 1, 8)),
        (lambda x, w: x + F.interpolate(w, (4, 8), mode="bicubic")[0], (1, 1, 9, 9)),
        (lambda x, w: x * F.softplus(F.linear(torch.ones(4, 3), w)).softmax(0), (8, 3)),
    ],
)
def test_nothing_foldable_is_left(compute, shape):
    assert len(op_types(assert_matches_eager(Fixed(compute, *shape), torch.randn(2, 4, 8)))) == 1


def test_a_table_of_relative_positions_folds():
    distances = (torch.arange(100) - torch.arange(100)[:, None]).abs()
    model = Fixed(lambda x, w: x + w[distances].permute(2, 0, 1), 100, 2)
    assert op_types(assert_matches_eager(model, torch.randn(2, 100, 100))) == ["Add"]


@pytest.mark.parametrize(
    ("compute", "operators"),
    [
        (lambda x, w: x + torch.full(x.shape, 2.0), ["Add"]),
        (lambda x, w: w[0].expand(x.shape) * x, ["Mul"]),
        (lambda x, w: x + F.embedding(torch.zeros(x.shape[:2], dtype=torch.int64), w), ["Add"]),
        (lambda x, w: torch.cat([x, torch.ones_like(x), w[:1].expand_as(x)]), ["Expand", "Expand", "Concat"]),
        (lambda x, w: x[:1] + torch.ones_like(x), ["Expand", "Add"]),
    ],
)
def test_a_large_broadcast_is_not_blown_up(compute, operators):
    proto = assert_matches_eager(Fixed(compute, 2, 64), torch.randn(4, 128, 64))
    assert op_types(proto)[-len(operators) :] == operators and proto.ByteSize() < 2048


def test_a_table_folds_into_a_mask_of_attention():
    distances = torch.arange(9) - torch.arange(9)[:, None] + 8
    model = Fixed(lambda x, w: F.scaled_dot_product_attention(x, x, x, w[distances].permute(2, 0, 1)), 17, 3)
    assert "Gather" not in op_types(assert_matches_eager(model, torch.randn(2, 3, 9, 4)))


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.parametrize(
    ("index", "is_lean"),
    [
        (lambda rows, columns: (rows[:, None, None], columns), True),
        (lambda rows, columns: (rows[:, None], (columns[:2] * 2 + 1)[None, None]), True),
        (lambda rows, columns: (rows[:, None] - 1, -columns), False),
        (lambda rows, columns: (rows, columns[:, None]), False),
        (lambda rows, columns: (rows, rows), False),
    ],
)
def test_indexing_by_ranges_needs_no_arithmetic(index, is_lean, opset):
    def model(x):
        return x[index(*map(torch.arange, x.shape))]

    operators = op_types(assert_matches_eager(model, *randn((2, 4), (3, 7), (0, 5)), opset=opset))
    assert not is_lean or not {"Where", "Flatten"} & set(operators)


def test_equal_chunks_are_one_node_from_opset_18():
    assert op_types(assert_matches_eager(lambda x: x.chunk(3, 1), *randn((2, 6), (0, 6)), opset=18)) == ["Split"]
    assert_matches_eager(lambda x: x.chunk(3, 1), *randn((2, 5), (2, 8)), opset=18)


@pytest.mark.parametrize(
    ("sizes", "axis", "operators"),
    [
        ((3, 4), 2, ["Split"]),
        ((2, 3, 2), -3, ["Split", "Reshape", "Reshape"]),
        ((6, 2), 3, ["Reshape", "Split", "Squeeze", "Squeeze"]),
    ],
)
def test_the_parts_of_a_view_are_cut_from_its_source(sizes, axis, operators):
    examples = randn((2, 3, 12), (4, 5, 12), (0, 0, 12))
    assert op_types(assert_matches_eager(lambda x: x.unflatten(2, sizes).unbind(axis), *examples)) == operators
