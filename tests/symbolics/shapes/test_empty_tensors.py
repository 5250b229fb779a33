"""Operators at sizes where one axis is empty, or several are."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, assert_refused, assert_stops, op_types
from tests.tables import cases, check, normal

RESHAPES = {
    "flatten": lambda x: (x.flatten(0, 1), x.flatten(1), x.repeat_interleave(2, 2)),
    "ones": lambda x: (x.flatten().view_as(x), x.view(x.shape[0], 1, 3, x.shape[2]), x.unflatten(0, (1, -1))),
    "einsum": lambda x: torch.einsum("...i,...i", x, x),
    "diagonal": lambda x: x.diagonal_scatter(x.diagonal(0, 0, 1) * 2, 0, 0, 1),
}


@cases(RESHAPES, 9, 11, 17)
def test_several_axes_may_be_empty_at_once(model, opset):
    check(model, normal, [(2, 3, 4), (0, 3, 0), (0, 3, 2), (5, 3, 0)], opset)


@pytest.mark.parametrize("opset", [11, 17])
def test_the_optimizer_keeps_a_computed_size_beside_an_empty_batch(opset):
    check(lambda x: F.unfold(x, 2, padding=1), normal, [(2, 3, 4, 5), (0, 3, 2, 1)], opset)


def test_a_transformers_view_stays_one_reshape():
    proto = check(
        lambda x: x.flatten(0, 1).sin().view(x.shape[0], x.shape[1], 4), normal, [(2, 3, 4), (0, 2, 4), (5, 0, 4)], 11
    )
    assert op_types(proto).count("Reshape") == 1


def test_an_axis_of_one_expands_to_nothing():
    check(lambda x: x[None].expand(0, -1, -1).flip(2), normal, [(2, 3)], 11)


def test_an_adaptive_pool_may_have_no_windows():
    check(lambda x: F.adaptive_avg_pool1d(x, x.shape[0] - 2), normal, [(4, 5), (2, 3)], 11)


def test_the_difference_of_an_empty_example_leaves_its_argument_alone():
    check(lambda x: (x.diff(), torch.diff(x), x * 2), normal, [(0,), (3,)], 11)


@pytest.mark.parametrize("model", [lambda x: F.pad(x, (-2, 2), "circular"), lambda x: F.pad(x, (1, -2), "circular")])
def test_a_circular_pad_needs_what_it_repeats(model):
    assert_stops(assert_matches_eager(model, normal(1, 5), normal(1, 4)), normal(1, 2))
    assert_refused(model, normal(1, 2), match="uninitialized")


def test_an_empty_axis_repeats_a_negative_number_of_times():
    check(lambda x: x.repeat(x.shape[0] - 2), normal, [(4,), (0,)], 11)


def test_padding_may_take_all_of_a_transposed_convolution():
    def model(x, weight):
        return F.conv_transpose2d(x, weight, padding=1)

    weight = normal(3, 2, 1, 2)
    assert_matches_eager(model, (normal(2, 3, 4, 5), weight), (normal(2, 3, 2, 5), weight))


@pytest.mark.parametrize("opset", [11, 17])
def test_a_layer_norm_over_nothing(opset):
    check(lambda x: F.layer_norm(x, x.shape[-1:]), normal, [(2, 5), (3, 0)], opset)


def test_the_average_of_an_empty_image_is_nan():
    def model(x):
        return F.adaptive_avg_pool2d(x, [1, 1]), F.adaptive_avg_pool2d(x, [x.shape[0], 1])

    check(model, normal, [(2, 3, 4, 5), (1, 3, 4, 0)], 11)


def test_einsum_broadcasts_a_nan_against_an_empty_axis():
    check(lambda x: torch.einsum("bi,bi->b", x, x.mean(1, keepdim=True)), normal, [(2, 3), (4, 0)], 11)
