"""The nodes of common layers without any option: few, and in the forms that NPUs and mobile runtimes read rightly."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, op_types, randn

IMAGES = randn((2, 4, 10, 10), (3, 4, 10, 10))
IDS = torch.randint(8, (2, 6)), torch.randint(8, (3, 6))


def attributes(proto, op_type):
    [node] = [node for node in proto.graph.node if node.op_type == op_type]
    return {attribute.name: attribute for attribute in node.attribute}


@pytest.mark.parametrize("opset", [9, 11, 17])
@pytest.mark.parametrize(("kind", "count"), [(nn.GRUCell, 14), (nn.LSTMCell, 13)])
def test_a_recurrent_cell_splits_its_gates_once(kind, count, opset):
    x, state = randn((2, 8), (2, 4))
    nodes = op_types(
        assert_matches_eager(kind(8, 4), (x, state if kind is nn.GRUCell else (state, -state)), opset=opset)
    )
    assert len(nodes) == count and not {"Slice", "Concat"} & set(nodes)


def test_a_written_piece_is_not_joined_and_cut_again():
    def model(x):
        a, b = (x + 1).chunk(2, 1)
        return a.sigmoid_() * b.tanh_()

    nodes = collections.Counter(op_types(assert_matches_eager(model, *IMAGES)))
    assert nodes == {"Add": 1, "Slice": 2, "Sigmoid": 1, "Tanh": 1, "Mul": 1}


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("model", "examples", "nodes"),
    [
        (lambda x: x.flip(2, -1), IMAGES, "Slice"),
        (lambda x: x.var(1, correction=0), IMAGES, "ReduceMean Sub Mul ReduceMean"),
        (nn.Upsample(scale_factor=0.5), IMAGES, "Resize"),
        (nn.Upsample(scale_factor=1.35), IMAGES, "Resize"),
        (nn.Upsample(scale_factor=(1.35, 0.75), mode="bilinear"), IMAGES, "Resize"),
        (nn.Upsample(scale_factor=1.35, mode="bicubic"), IMAGES, "Resize"),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGES, "Pad AveragePool Mul"),
        (nn.GELU("tanh"), IMAGES, "Mul Mul Mul Add Mul Tanh Mul Add Mul"),
        (lambda x: F.one_hot(x, 8), IDS, "OneHot"),
        (lambda x: x.sign(), IDS, "Sign"),
        *((nn.EmbeddingBag(8, 4, mode=mode), IDS, f"Gather Reduce{mode.title()}") for mode in ("sum", "mean")),
    ],
)
def test_nodes(model, examples, nodes, is_dynamic):
    assert op_types(assert_matches_eager(model, *examples[: 1 + is_dynamic])) == nodes.split()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    ("kind", "node"), [(nn.CrossEntropyLoss, "SoftmaxCrossEntropyLoss"), (nn.NLLLoss, "NegativeLogLikelihoodLoss")]
)
def test_a_loss_over_classes_is_one_node(kind, node, reduction):
    loss = kind(torch.rand(8), ignore_index=-100, reduction=reduction)
    labels = torch.tensor([[1, -100, 7], [0, 3, 3]])
    assert op_types(assert_matches_eager(loss, (torch.randn(2, 8, 3), labels), opset=17)) == [node]


def test_several_new_axes_and_a_read_of_every_element_are_reshapes():
    assert op_types(assert_matches_eager(lambda x: x[:, None, None], torch.randn(2, 3))) == ["Reshape"]
    assert op_types(assert_matches_eager(lambda x: x[torch.arange(6).view(1, 2, 3)], torch.randn(6))) == ["Reshape"]
    assert op_types(assert_matches_eager(lambda x: x[torch.arange(6).view(2, 3).T], torch.randn(6))) == ["Gather"]


def test_uneven_padding_stays_before_a_convolution_of_one_axis_and_is_no_raw_bytes():
    proto = assert_matches_eager(nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(2, 2, 3)), torch.randn(1, 2, 5))
    assert op_types(proto) == ["Pad", "Conv"]
    assert attributes(proto, "Constant")["value"].t.int64_data == [0, 0, 2, 0, 0, 0]


def test_a_static_gru_names_its_initial_state():
    proto = assert_matches_eager(nn.GRU(3, 4), torch.randn(5, 2, 3))
    assert [len(node.input) for node in proto.graph.node if node.op_type == "GRU"] == [6]
