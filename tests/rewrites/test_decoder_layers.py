import pytest
import torch

from tests.harness import assert_matches_eager, op_types


def attend(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
    return (q @ k.transpose(2, 3)).softmax(-1) @ v


def heads(batch, queries, keys, shared=False):
    return torch.randn(batch, 6, queries, 4), *torch.randn(2, 1 if shared else batch, 2, keys, 4).clone().unbind()


@pytest.mark.parametrize("opset", [9, 14])
def test_grouped_queries_copy_no_heads(opset):
    others = heads(2, 1, 7), heads(2, 0, 3)
    assert "Expand" not in op_types(assert_matches_eager(attend, heads(2, 3, 5), *others, opset=opset))
    assert "Expand" not in op_types(assert_matches_eager(attend, heads(4, 2, 3, shared=True), opset=opset))


def test_heads_that_are_tiled_keep_their_order():
    def tiled(q, k, v):
        return q @ k[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2).transpose(2, 3)

    assert_matches_eager(tiled, heads(2, 3, 5), heads(3, 1, 7))


@pytest.mark.parametrize(("axis", "opset", "divides"), [(-1, 11, True), (-1, 18, True), (1, 11, False)])
def test_an_rms_norm_over_the_last_axis_divides(axis, opset, divides):
    weight = torch.randn(4)

    def norm(x):
        return weight * (x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1))

    proto = assert_matches_eager(norm, torch.randn(2, 4, 4), torch.randn(3, 4, 4), opset=opset)
    assert ("Div" in op_types(proto)) == divides
