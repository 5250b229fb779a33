"""`int`, `float`, `len` and `math.sqrt` of a size or of a tensor's element stay in the graph."""

import math
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, guards_of, randn


def scaled(size):
    return int(size * 0.7)


def uses_int_as_a_type(x):
    n = int(x.size(0))
    assert isinstance(n, int) and isinstance(2, (int, float)) and int("3") == 3 and len([1]) == 1
    return x[: int(n / 2)] + torch.from_numpy(np.zeros(1, int)) + {int: 1}[int]


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[: scaled(x.size(0))],
        lambda x: x / math.sqrt(x.size(0)) + float(x.size(0)),
        lambda x: x / sqrt(len(x)) / math.pow(len(x), 0.25),
        lambda x: x.view(len(x), 1) / torch.numel(x),
        lambda x: F.interpolate(x[None, None], [*map(int, [x.size(0) * 1.5])]),
        lambda x: x.new_zeros(int((x > 0).sum()) + 1) + float(x.max()),
        lambda x: x[: max(1, int(len(x) * 0.3))] + x.topk(min(5, len(x)))[0].sum(),
        uses_int_as_a_type,
    ],
)
def test_the_result_follows_the_input(model, capture):
    assert guards_of(assert_matches_eager(model, *randn(7, 90, 3), capture=capture)) == []
    assert not {"int", "float", "len"} & globals().keys() and sqrt is math.sqrt and type(sqrt) is type(len)


def checks_and_describes(x):
    with torch.no_grad():
        if x.isnan().any():
            raise ValueError("NaN")
    message = "the shape is " + str(x.shape)
    return x + len(message[:3])


@pytest.mark.parametrize("capture", ["trace", "export"])
def test_a_check_or_a_message_fixes_nothing(capture):
    assert guards_of(assert_matches_eager(checks_and_describes, *randn(7, 900), capture=capture)) == []


def test_a_count_of_bytes_follows_the_input():
    assert_matches_eager(lambda x: x * (x.nbytes // 1000), *randn(7, 900))
