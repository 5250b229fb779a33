import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, assert_refused, op_types
from tests.tables import awkward, cases, check, huge, normal, tied, truths


def assign(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def indexed(make):
    """A tensor, repeated and negative indices into any of its axes, and as many that are not negative."""

    def example(count, *shape):
        index = torch.randint(-min(shape), min(shape), (count,))
        return make(*shape), index, index % min(shape)

    return example


ALL = slice(None)
SHAPES = [(4, 3, 4, 5), (9, 5, 2, 3), (0, 2, 2, 2)]
READS = {
    "advanced": lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[i[:, None], j, -1], x[..., None, i], x[[0, -1], 1:]),
    "masks": lambda x, i, j: (x[x > 0], x[:, x[0, :, 0] > 0], x[x[..., 0] > 0, -1], x.masked_select(x[0] > 9)),
    "gather": lambda x, i, j: (x.gather(1, j.expand(2, 1, -1).mT), x.take(i), x.index_select(-1, j)),
    "take_along_dim": lambda x, i, j: (x.take_along_dim(j[None, :, None], 1), x.take_along_dim(j)),
    "nonzero": lambda x, i, j: (x.nonzero(), *torch.where(x > 0), x[0, 0, 0].nonzero(), x.nonzero_static(size=20)),
    "diagonal": lambda x, i, j: (x.diagonal(1, 2, 0), x.diagonal(-3), x[0].trace(), x.triu(1), x.tril(-1)),
    "diag_embed": lambda x, i, j: (x[0].diag_embed(-1, 2, 0), i.diag(2), x.diagonal_scatter(-x.diagonal(1), 1)),
}
WRITES = {
    "assign": lambda x, i, j: (
        assign(x, i, 7),
        assign(x, (i, ALL, j), x[0, :, 0]),
        assign(x, (ALL, i, j), -x[:, i, j]),
    ),
    "masks": lambda x, i, j: (
        assign(x, x > 0, -x[x > 0]),
        assign(x, (ALL, x[0] > 0), 3),
        assign(x, x[..., 0] > 0, x[0, 0]),
    ),
    "masked_scatter": lambda x, i, j: x.masked_scatter(x[0] > 0, x.flip(0)),
    "index_fill": lambda x, i, j: (x.index_fill(1, i, 5), x.index_copy(2, j, -x[..., j]), x.put(i, -x.take(i))),
    "scatter": lambda x, i, j: (x.scatter(2, j[None, None], 4), x.scatter(0, (x[:1, :1] > 0).long(), -x)),
}
ACCUMULATES = {
    "index_put": lambda x, i, j: (x.index_put((i, j[:, None]), x[0, 0], True), x.index_put((x > 0,), x[0, 0, 0], True)),
    "index_add": lambda x, i, j: (x.index_add(1, j, x[:, i], alpha=2), x.put(i, x.take(j), True)),
    "scatter_add": lambda x, i, j: x.scatter_add(1, (x[1:] > 0).long(), x),
}


@cases(READS | WRITES, 9, 11)
@pytest.mark.as_script("does not compile", only="(assign|masks)-.*")
@pytest.mark.as_script("loses 1 case", only="(advanced|index_fill)-.*")
def test_reads_and_writes(model, opset):
    check(model, indexed(tied), SHAPES, opset)


@cases(ACCUMULATES, 10, 11, 16)
@pytest.mark.parametrize("make", [awkward, huge])
def test_repeated_indices_accumulate(model, make, opset):
    check(model, indexed(make), SHAPES, opset)


@cases(ACCUMULATES, 9)
def test_opset_9_accumulates_with_static_shapes(model, opset):
    check(model, indexed(normal), [(30, 3, 4, 5)] * 2, opset)


@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize(("make", "opset"), [(awkward, 11), (awkward, 18), (huge, 11), (huge, 18)])
def test_scatter_reduce(how, make, opset):
    def model(x, index, source):
        slices = index[:, :1].expand(-1, 3)
        return x.scatter_reduce(0, index, source, how), x.scatter_reduce(0, slices, source, how, include_self=False)

    def example(places, count):
        return make(places, 3), torch.randint(places, (count, 3)), make(count, 3)

    check(model, example, [(6, 8), (3, 20)], opset)


@pytest.mark.parametrize("how", ["sum", "prod", "mean", "max", "min"])
def test_segment_reduce(how):
    def model(x, lengths):
        offsets = lengths.cumsum(0).expand(2, -1).contiguous()
        return (
            torch.segment_reduce(x, how, lengths=lengths),
            torch.segment_reduce(x.t().contiguous(), how, offsets=offsets, axis=1, initial=1.5),
        )

    check(model, lambda *lengths: (normal(sum(lengths), 2), torch.tensor(lengths)), [(2, 1), (1, 0, 6, 2)], 11)


@pytest.mark.parametrize("make", [truths, lambda *shape: tied(*shape).abs().byte()])
def test_a_triangle_offset_does_not_take_the_dtype(make):
    check(lambda x: (x.tril(2), x.triu(-1)), make, [(4, 5), (7, 6)], 11)


def test_fill_diagonal():
    def model(x):
        cube = x.expand(3, -1, -1)[:, :3].clone()
        return x.clone().fill_diagonal_(7), x.clone().fill_diagonal_(7, wrap=True), cube.fill_diagonal_(7)

    check(model, normal, [(3, 3), (9, 3)], 9)


def test_scatter_reduce_of_bools():
    def model(x, index, source):
        return [x.scatter_reduce(0, index, source, how, include_self=False) for how in ("sum", "amin")]

    assert_matches_eager(model, (truths(6), torch.randint(5, (9,)), truths(9)))


def test_runs_of_every_length_add_up():
    def example(*lengths):
        index = torch.repeat_interleave(torch.tensor(lengths))
        return torch.zeros(len(lengths)), index[torch.randperm(len(index))], tied(len(index))

    lengths = [(2, 1), (0, 1, 4, 5, 63, 64, 65, 16384, 16385, 40000)]
    check(lambda x, index, source: x.index_add(0, index, source), example, lengths, 11, rtol=0, atol=0)


def test_a_huge_element_affects_only_its_own_place():
    args = torch.zeros(4), torch.tensor([0, 2, 1, 2, 3, 3]), torch.tensor([1e30, 1e-9, math.inf, 2e-9, 0.5, 0.25])
    assert_matches_eager(lambda x, index, source: x.scatter_add(0, index, source), args, atol=0)


@pytest.mark.parametrize("opset", [9, 11])
def test_fixed_indices_are_sorted_at_export(opset):
    index = torch.tensor([2, 0, 2, 2, 1, 2, 2, 2])
    proto = check(lambda x: x.index_add(0, index, x[:1].expand(8, -1)), normal, [(3, 2), (4, 5)], opset)
    assert not {"TopK", "NonZero"} & set(op_types(proto))


def test_native_reductions_are_used_from_their_opset():
    args = normal(4), torch.tensor([0, 2, 0]), normal(3)
    proto = assert_matches_eager(lambda x, index, source: x.scatter_add(0, index, source), args, opset=16)
    assert op_types(proto) == ["ScatterElements"]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("opset", [11, 18])
def test_embedding_bag(mode, opset):
    def model(weight, words, offsets):
        factors = words.float() if mode == "sum" else None
        return (
            F.embedding_bag(words, weight, offsets, mode=mode, padding_idx=-2, per_sample_weights=factors),
            F.embedding_bag(words, weight, offsets, mode=mode, include_last_offset=True),
            F.embedding_bag(words.view(2, -1), weight, mode=mode),
        )

    def example(*offsets):
        return normal(5, 3), torch.randint(5, (offsets[-1],)), torch.tensor(offsets)

    check(model, example, [(0, 2, 6), (0, 0, 1, 1, 9, 12)], opset)


def test_embedding_bag_refuses_the_results_kept_for_backward():
    args = normal(5, 3), torch.tensor([1, 2]), torch.tensor([0])
    assert_refused(lambda *args: torch.embedding_bag(*args)[2] + 1, args, match="Only the first result")


@pytest.mark.as_script("does not compile")
def test_embedding_with_max_norm():
    model = torch.nn.Embedding(6, 4, max_norm=1.5, norm_type=3)
    check(model, lambda *shape: torch.randint(6, shape), [(1, 2), (3, 4)], 11)


STRIDED = {
    "plain": lambda x: x.as_strided((x.shape[0], 2), (1, 3), 1),
    "of_a_view": lambda x: (x[1:, 2].as_strided((2, 2), (1, 2)), x.t()[1].as_strided((3,), (2,), 0)),
    "of_a_transposed_result": lambda x: (x.t() * 2).as_strided((2, 3), (3, 1)),
    "of_itself": lambda x: x.as_strided((4,), (2,), 3).as_strided((2,), (1,)),
    "copy": lambda x: torch.as_strided_copy(x[1], (2, 2), (1, 1)).add_(1) + x[1, 0],
    "scatter": lambda x: (x.t() + 1).as_strided_scatter(x[:2, :2], (2, 2), (1, 4), 2),
}


@cases(STRIDED, 9, 13)
def test_as_strided_reads_memory(model, opset):
    check(model, normal, [(3, 4), (5, 6)], opset)


def test_as_strided_refuses_a_stored_tensor_with_gaps():
    table = normal(6)[::2]
    assert_refused(lambda x: x + table.as_strided((2,), (1,)), normal(2), match="contiguous")
