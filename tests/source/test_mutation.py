import random

import pytest
import torch

import torch_onnx_legacy
from tests.harness import assert_matches_eager, assert_refused, assert_stops, export
from tests.tables import cases, check, normal
from torch_onnx_legacy import FrozenValueError

SHAPES = [(4, 6), (7, 4)]
VIEWS = {
    "slice": lambda x: x[1:, ::2],
    "select": lambda x: x[:, -1],
    "narrow": lambda x: x.narrow(1, -3, 2),
    "reshape": lambda x: x.view(-1, 2)[:, 0],
    "transpose": lambda x: x.t()[1],
    "movedim": lambda x: x[None].movedim(0, 2)[1],
    "diagonal": lambda x: x.diagonal(1),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "unbind": lambda x: x.view(-1, 2).unbind(1)[1],
    "tensor_split": lambda x: x.tensor_split(3)[0],
    "row_of_expand": lambda x: x.expand(3, -1, -1)[0, 1],
    "window": lambda x: x.unfold(0, 3, 1)[0],
    "as_strided": lambda x: x[1].as_strided((2, 2), (3, 1)),
    "relabelled": lambda x: x[1:].t_().unsqueeze_(0)[0, 1],
    "data": lambda x: x.data[0],
}


@cases(VIEWS, 9, 11)
def test_a_view_and_its_base_see_each_others_writes(model, opset):
    def both_ways(x):
        base = x * 2
        view, other = model(base), base[1]
        view.add_(10)
        before = base.clone()
        base.mul_(3)
        return before, base, view, other

    check(both_ways, normal, SHAPES, opset)


def test_a_copy_is_not_written_back():
    def model(x):
        base = x + 1
        for copy in (base.clone(), base.double(), base[[0, 1]], base.flip(0), base.t().contiguous()):
            copy.zero_()
        return base

    assert_matches_eager(model, normal(3, 4))


def test_a_write_to_an_input_is_seen_by_later_reads():
    check(lambda x: (x + 0, x[0].zero_(), x + 0), normal, SHAPES, 11)


def test_a_write_keeps_the_dtype_of_its_target():
    def model(x):
        whole = x.long()
        whole[0] = x[1] * 3
        x[1] += x[0].double()
        return whole, x

    check(model, normal, SHAPES, 11)


@pytest.mark.parametrize(
    ("view", "example"),
    [(torch.t, (4, 6)), (torch.t, (1, 6)), (torch.t, (1, 1)), (torch.t, (0, 6)), (lambda x: x[:, :6], (4, 6))],
)
def test_a_write_that_a_size_could_reroute_is_guarded_or_refused(view, example):
    def model(x):
        base = x + 1
        view(base).reshape(-1).zero_()  # A view at some sizes, and a copy at others.
        return base

    if (view, example) == (torch.t, (4, 6)):
        assert_stops(assert_matches_eager(model, normal(*example), normal(3, 8)), normal(1, 6))
        return
    with pytest.raises(FrozenValueError, match="writes in place"):
        export(model, normal(*example), normal(3, 8))


def test_a_write_through_a_reshape_of_dense_rows_does_not_warn():
    check(lambda x: (x[1:, :].reshape(-1).zero_(), x), normal, [(2, 1), (3, 8)], 11)


def test_a_write_through_another_dtype_is_refused():
    assert_refused(lambda x: (x.view(torch.int32).zero_(), x)[1], normal(3), match="another dtype")


@pytest.mark.parametrize("cut", [iter, lambda x: x.split(2), lambda x: x.split([1, 2] * 7), lambda x: x.chunk(11)])
def test_writes_to_each_of_many_pieces(cut):
    def model(x):
        base = x + 1
        pieces = list(cut(base))
        base *= 2
        for index, piece in enumerate(pieces):
            piece += index + pieces[index - 1].sum()
        return base, pieces[3]

    assert_matches_eager(model, normal(21, 2), normal(21, 3), rtol=1e-3)


def test_writes_to_the_rows_of_a_dynamic_axis_are_refused():
    def model(x):
        rows = list(base := x + 1)
        base *= 2
        return [row.zero_() for row in rows] and base

    with pytest.raises(FrozenValueError):
        export(model, normal(12, 2), normal(13, 2))


STEPS = [torch.t, lambda v: v[:, :], lambda v: v[None][0], lambda v: v[1:] if len(v) > 2 else v.detach()]


@pytest.mark.parametrize("seed", range(12))
def test_writes_and_reads_along_a_deep_tree_of_views(seed):
    def model(x):
        choose, views, seen = random.Random(seed), [x + 1], []
        for step in range(60):
            view = views[-1] if choose.random() < 0.85 else choose.choice(views)
            views.append(choose.choice(STEPS)(view))
            (views[-1] if choose.random() < 0.85 else choose.choice(views)).add_(step)
            if choose.random() < 0.1:
                seen.append(choose.choice(views) * 1.5)
        return views[0], *seen

    assert_matches_eager(model, normal(9, 8))


def test_a_write_to_an_input_is_no_read_of_it():
    def model(x, rows):
        x[1:3] = rows
        return x.mul_(2)

    assert_matches_eager(model, (normal(3, 4), normal(2, 4)), (normal(5, 4), normal(2, 4)))


@pytest.mark.parametrize("capture", ["trace", "export"])
def test_views_of_a_buffer_that_was_copied_into(capture):
    class Scratch(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scratch", torch.zeros(2, 2))

        def forward(self, x):
            return self.scratch.copy_(x * 2).flatten() + self.scratch.t().reshape(-1).to(x)

    assert_matches_eager(Scratch(), normal(2, 2), capture=capture)


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize("copy", [torch.flatten, lambda piece: piece.contiguous()[0], lambda piece: piece.reshape(-1)])
def test_a_write_to_the_copy_of_a_piece_leaves_the_whole_alone(capture, copy):
    def model(x):
        x = x * 2
        copy(x.chunk(2, -1)[0])[1] = 9
        return x

    proto = assert_matches_eager(model, normal(3, 4), normal(5, 6), capture=capture)
    assert_stops(proto, normal(1, 4))  # Of a single row it would be a view.


def test_a_write_that_crosses_a_resize_is_refused():
    def model(x, writes_view):
        y = x + 1
        view = y[:2]
        y.resize_(3)
        (view if writes_view else y).add_(10)
        return view, y

    for writes_view in (False, True):
        assert_refused(lambda x, flag=writes_view: model(x, flag), torch.randn(6), match=r"add_\(10\).*another name")


def test_a_resize_keeps_earlier_views_and_does_not_reach_behind_its_tensor():
    def model(x):
        view = (y := x + 1)[:2]
        return y.resize_(2, 2), view

    assert_matches_eager(model, torch.randn(6))
    with pytest.raises(torch_onnx_legacy.CaptureError, match="behind the tensor"):
        export(lambda x: (x + 1)[:2].resize_(4), torch.randn(6))


@pytest.mark.parametrize("capture", ["trace", "export"])
def test_as_strided_of_a_weight_that_is_a_slice(capture):
    class Window(torch.nn.Module):
        def __init__(self, offset):
            super().__init__()
            self.register_buffer("part", torch.arange(9.0)[2:6])
            self.offset = offset

        def forward(self, x):
            return x + self.part.as_strided([2], [1], self.offset)

    assert_matches_eager(Window(3), torch.randn(2), capture=capture)
    for offset in (1, 5):
        assert_refused(Window(offset), torch.randn(2), match="belongs to no tensor", capture=capture)


def test_a_tensor_that_is_contiguous_only_on_the_example_is_still_read():
    def model(x):
        turned = x.t()
        return turned.contiguous().relu(), turned * 2

    def writes(x):
        return x.t().contiguous().relu_()

    for function in (model, writes):
        check(function, normal, [(1, 4), (3, 4)], 11)


def test_a_write_to_a_result_that_is_contiguous_only_on_the_example_is_refused():
    def model(x):
        places = x.nonzero()
        places.contiguous().add_(1)
        return places

    with pytest.raises(FrozenValueError, match="writes in place"):
        export(model, torch.eye(1, 3))


@pytest.mark.parametrize("derive", [torch.diff, torch.Tensor.contiguous])
def test_a_new_shape_for_what_is_sometimes_another_tensor_is_refused(derive):
    def model(x):
        turned = x.t()
        return derive(turned).unsqueeze_(0), turned

    assert_matches_eager(model, normal(3, 4))
    assert_matches_eager(lambda x: model(x)[0], normal(3, 4), normal(5, 4))
    for function in (model, lambda x: (derive(turned := x.t()), turned.unsqueeze_(0))):
        with pytest.raises(FrozenValueError, match="writes in place"):
            export(function, normal(3, 4), normal(5, 4))


@pytest.mark.parametrize(
    ("combine", "rows"), [(lambda x, y: torch.einsum("...i,...i", y, x), (1, 4)), (lambda x, y: y + x.mT, (4, 1))]
)
def test_a_write_through_a_flatten_of_what_sizes_lay_out_is_refused(combine, rows):
    def model(x, y):
        result = combine(x, y)
        result.flatten()[-1] = 1
        return result

    example, other = ((normal(2, 3, 4, 4), normal(count, 4)) for count in rows)
    assert_matches_eager(model, example)
    with pytest.raises(FrozenValueError, match="writes in place"):
        export(model, example, other)


def test_a_layout_that_sizes_decide_is_handed_on():
    def model(x, y):
        result = torch.ones_like(torch.einsum("...i,...i", y, x).sort(stable=True)[1])
        result.flatten()[-1] = 2
        return result

    proto = assert_matches_eager(model, (normal(5, 3, 4, 5), normal(4, 5)), (normal(2, 3, 4, 3), normal(4, 3)))
    assert_stops(proto, (normal(2, 3, 4, 1), normal(4, 1)))
