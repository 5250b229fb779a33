import onnx
import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, assert_stops
from tests.tables import cases, check, huge, normal, truths

MOVES = {
    "flip": lambda x: (x.flip(0, -1), x.fliplr(), *(x.rot90(turns, (2, 0)) for turns in range(-1, 3))),
    "roll": lambda x: (x.roll(-1, 0), x.roll((-7, 5), (1, 2)), x.roll(3), x.roll(x.shape[0], 1)),
    "repeat": lambda x: (x.tile(2), x.repeat(2, 1, 0, 1), x.repeat_interleave(2, 1), x.repeat_interleave(x.shape[0])),
    "split": lambda x: (*x.tensor_split(3, 1), *x.tensor_split([1, -1, 9]), *x.dsplit([2]), *x.hsplit([1])),
    "slice": lambda x: (x[1:], x[:, -3:-1], x[..., 1::2], x[5:2], x[:, : x.shape[0] - 2], x[:, x.shape[0] - 3 :]),
    "stack": lambda x: [join([x, x]) for join in (torch.hstack, torch.vstack, torch.dstack, torch.column_stack)],
    "reshape": lambda x: (x.flatten(), x.flatten(1), x.movedim(0, -1), x[:, None].expand(-1, 2, -1, -1), x.mT),
    "copies": lambda x: (torch.permute_copy(x, (2, 0, 1)), torch.slice_copy(x, 1, 1), torch.view_copy(x, (-1,))),
    "meshgrid": lambda x: torch.meshgrid(x.flatten(), x.flatten()[:2], x.flatten()[:3], indexing="xy"),
    "constant_pad": lambda x: (F.pad(x, (1, 2, 0, 1, 2, 0), value=3), F.pad(x, (x.shape[0], 0))),
}


@cases(MOVES, 9, 11, 18)
@pytest.mark.as_script("loses 1 case", only="constant_pad-.*")
def test_elements_move_at_any_size(model, opset):
    check(model, normal, [(3, 4, 5), (1, 7, 2), (2, 0, 3)], opset)


@cases(MOVES, 11)
@pytest.mark.parametrize("make", [huge, truths])
@pytest.mark.as_script("loses 1 case", only=".*-constant_pad-.*")
def test_other_dtypes_move_unchanged(model, make, opset):
    check(model, make, [(3, 4, 5), (1, 7, 2)], opset)


IMAGES = {
    "shuffles": lambda x: (
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        F.channel_shuffle(x, 2),
        F.pixel_shuffle(x[0], 2),
    ),
    "unfold": lambda x: (x.unfold(2, 3, 2), x.unfold(-1, x.shape[0], 1), x[0, 0, 0, 0].unfold(0, 1, 1)),
    "chunk": lambda x: (*x.chunk(2, 2), *x.split([1, x.shape[2] - 1], 2), *x.unbind(1)),
    **{
        mode: lambda x, mode=mode: [
            F.pad(x, pads, mode) for pads in ((1, 3, 2, 0), (-1, 2, 1, -1), (x.shape[0], 0, 0, 1))
        ]
        for mode in ("constant", "reflect", "replicate", "circular")
    },
}


@cases(IMAGES, 9, 11)
@pytest.mark.parametrize("make", [normal, huge])
def test_images_of_any_size(model, make, opset):
    check(model, make, [(2, 8, 4, 6), (3, 8, 10, 4)], opset)


@pytest.mark.parametrize("opset", [9, 11])
def test_repeat_interleave_by_a_tensor(opset):
    def model(x, counts):
        return x.repeat_interleave(counts, 0), torch.repeat_interleave(counts), x.repeat_interleave(counts[:1], 1)

    check(
        model, lambda *counts: (normal(len(counts), 2), torch.tensor(counts)), [(1, 2), (0, 3, 0, 0, 1, 0), (0,)], opset
    )


def test_zero_dimensional_tensors():
    def model(x):
        return x.flip(0), x.roll(1), x.flatten(), x.squeeze(0), x.t(), x.repeat(2), torch.atleast_3d(x), x.tile(())

    assert_matches_eager(model, torch.tensor(2.0), torch.tensor(3.0))


@pytest.mark.parametrize("opset", [11, 14])
def test_a_reshape_beside_an_empty_axis(opset):
    check(lambda x: x.unflatten(0, (-1, 1)), normal, [(2, 3), (0, 5), (4, 0)], opset)


def test_opset_10_does_not_imply_that_a_slice_keeps_its_size():
    proto = onnx.shape_inference.infer_shapes(check(lambda x: x[1:].sin(), normal, [(5,), (3,)], 10))
    assert "x0_0" not in [size.dim_param for x in proto.graph.value_info for size in x.type.tensor_type.shape.dim]


def test_a_count_of_pieces_that_follows_a_size_is_guarded():
    assert_stops(assert_matches_eager(lambda x: x.chunk(4), normal(8), normal(7), normal(0)), normal(5))
    assert_stops(assert_matches_eager(lambda x: x.split(x.shape[0] // 2), normal(4), normal(6)), normal(5))


@pytest.mark.parametrize("opset", [11, 14])
def test_reshape_to_several_counts_that_may_be_zero(opset):
    def model(x):
        high, low = x[x > 0], x[x < 0]
        return high.diag(), torch.outer(high, low).flatten().view(high.shape[0], 1, low.shape[0])

    x = torch.tensor([1.0, -2, 3, -4, 5])
    assert_matches_eager(model, x, x.abs(), -x.abs(), x * 0, opset=opset)
