"""In-place writes to the items of a list whose length depends on the inputs."""

import pytest
import torch
from torch import Tensor

from tests.capture.script.support import assert_script_matches, script
from tests.harness import assert_refused

torch.manual_seed(0)
INPUTS = [torch.randn(3, 4), torch.randn(6, 4), torch.randn(1, 4)]


def each(x):
    rows = [row * 2 for row in x]
    for i in range(len(rows)):
        rows[i] += i
    for row in rows:
        row.relu_().mul_(3)
    return rows


def while_growing(x):
    rows: list[Tensor] = []
    for row in x:
        rows.append(row * 2)
        rows[0] += row
        if row[0] > 0:
            rows[-1][1:] = 5.0
    return torch.stack(rows)


def of_pieces(x):
    rows = (x * 2).unbind(0)
    rows[-1] -= 1
    return torch.stack(rows)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("function", [each, while_growing, of_pieces])
def test_a_write_to_an_item_changes_the_list(function, opset):
    assert_script_matches(function, *INPUTS, opset=opset)


def repeated(x):
    first = x[0] * 2
    rows = [first for _ in x]
    rows[0] += 1
    return torch.stack(rows)


def expanded(x):
    rows = (x[0] * 2).expand_as(x).unbind(0)
    rows[0] += 1
    return torch.stack(rows)


def copied(x):
    rows = [row * 2 for row in x]
    others = rows[:]
    rows[0] += 1
    return torch.stack(others)


def named(x):
    rows = [row * 2 for row in x]
    last = rows[-1]
    rows[0] += 1
    return last


@pytest.mark.parametrize("function", [repeated, expanded, copied, named])
def test_a_write_that_may_reach_another_item_or_name_is_refused(function):
    assert_refused(script(function), *INPUTS, match=r"rows\[0\] \+= 1.*for some inputs")
