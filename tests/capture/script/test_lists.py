"""Lists whose length, or an index into which, depends on the inputs."""

import pytest
import torch
from torch import Tensor

import torch_onnx_legacy
from tests.capture.script.support import all_op_types, assert_script_matches, script
from tests.harness import assert_matches_eager, assert_refused
from torch_onnx_legacy import FrozenValueError

torch.manual_seed(0)
INPUTS = [torch.rand(3, 4) + 0.1, -torch.rand(6, 4) - 0.1, torch.randn(2, 4), torch.randn(7, 4)]


def stacked(x):
    rows = []
    for i in range(x.size(0)):
        rows.append(x[i] * i)
    return torch.stack(rows, 1), torch.cat(rows), torch.vstack(rows), torch.hstack(rows), rows[-1], rows[1], len(rows)


def uneven(x):
    parts = [x[: i + 1] for i in range(x.size(0))]
    columns = [part.t() for part in parts]
    return torch.cat(parts), torch.cat(columns, -1), parts[len(parts) // 2]


def returned(x):
    return [x[i:] + i for i in range(x.size(0))], [row * 2 for row in x], [row.sum() for row in x]


def filtered(x):
    kept: list[Tensor] = []
    for row in x:
        if row[0] > 0:
            kept.append(row)
    return kept, len(kept)


def differs_between_branches(x):
    items = [x]
    if x.sum() > 0:
        items.append(x * 2)
        items += [x * 3]
    return torch.stack(items).sum(0), items


def edited(x):
    rows = [row + 1 for row in x]
    rows.insert(1, x[0] * 10)
    last = rows.pop()
    rows[-2] = last * 2
    del rows[0]
    rows.extend(rows[::2])
    rows.reverse()
    return torch.stack(rows + rows[1:-1])


def feeds_on_itself(x):
    states = [x[0]]
    for row in x:
        states.append(states[-1] * 0.5 + row)
    return torch.stack(states[1:])


def pieces(x):
    total = x[0]
    for piece in x.split(2):
        total = total + piece.mean(0)
    return total, x.split(2), x.unbind(0), x.chunk(4), torch.stack(x.unbind(0), 1)


def picks(x):
    choices = [x, x[:1] * 2, x + 3]
    rows = [x[0], x[1], x[0] * 2]
    rows[x.size(0) % 3] = x[-1]
    return choices[x.size(0) % 3], [4, 5, 6][x.size(0) % 3], rows


def numbers(x):
    places: list[int] = []
    values: list[float] = x[:, 0].tolist()
    for i, value in enumerate(values):
        if value > 0:
            places.append(i)
    return torch.tensor(places), torch.tensor(values), sum(places), 2 in places, places


LISTS = [stacked, uneven, returned, filtered, differs_between_branches, edited, feeds_on_itself, pieces, picks, numbers]


@pytest.mark.parametrize("opset, first", [(11, 0), (12, 1), (13, 1), (16, 0)])
@pytest.mark.parametrize("function", LISTS)
def test_lists_hold_for_other_inputs(function, opset, first):
    assert_script_matches(function, *INPUTS[first:], *INPUTS[:first], opset=opset)


@pytest.mark.parametrize("function", [stacked, uneven, returned, edited, feeds_on_itself, pieces, picks])
def test_static_lists_unroll(function):
    operators = all_op_types(assert_script_matches(function, INPUTS[0], opset=9))
    assert not [name for name in operators if "Sequence" in name or name == "Loop"]


def test_loops_carry_sequences_from_opset_13():
    assert {"SequenceInsert", "ConcatFromSequence"} <= set(
        all_op_types(assert_script_matches(stacked, *INPUTS, opset=13))
    )


def test_a_growing_list_is_refused_below_opset_11():
    error = assert_refused(script(stacked), *INPUTS, opset=10, match=r"test_lists.py.*no sequences.*opset_version=11")
    assert len(error.operators) == 1


def test_a_list_of_tuples_cannot_grow():
    def function(x):
        return [(row, 1) for row in x][-1]

    assert_refused(script(function), *INPUTS, match="only one of tensors or numbers")


def test_a_program_gives_and_verifies_a_sequence_as_a_list():
    program = torch_onnx_legacy.export(script(filtered), INPUTS[0], dynamic_axes={"x": [0]}, verify=True)
    assert program.verification.passed and program.model_proto.graph.output[0].type.HasField("sequence_type")
    for x in INPUTS:
        kept, count = program(x)
        torch.testing.assert_close((kept, int(count)), filtered(x))


def test_python_code_may_pass_a_list_on_but_not_count_it():
    make = script(filtered)

    @script
    def total(rows: list[Tensor], start):
        for row in rows:
            start = start + row
        return start

    assert_matches_eager(lambda x: (make(x)[0], total(make(x * 2)[0], x[0])), *INPUTS)
    for uses in (lambda x: torch.cat(make(x)[0]), lambda x: x * len(make(x)[0])):
        with pytest.raises(FrozenValueError):
            assert_matches_eager(uses, INPUTS[0])


def test_a_write_to_a_tensor_in_a_growing_list_is_refused():
    def function(x):
        rows, h = [], x[0] + 1
        for row in x:
            h += row
            rows.append(h)
        return torch.stack(rows)

    assert_refused(script(function), *INPUTS, match=r"h \+= row.*from a list")


@pytest.mark.parametrize("opset", [11, 13])
def test_a_tensor_is_split_by_sizes_from_the_inputs(opset):
    def function(x, lengths):
        sizes: list[int] = lengths.tolist()
        return [piece * piece.size(1) for piece in x.split(sizes, 1)]

    examples = [(torch.randn(2, sum(sizes)), torch.tensor(sizes)) for sizes in ([1, 2], [3, 0, 1, 2], [4])]
    assert_script_matches(function, *examples, opset=opset)


def test_lists_of_numbers_are_searched():
    def function(x):
        sums = [float(row.sum()) for row in x]
        signs = [int(total > 0) for total in sums]
        ends = [sums[0], sums[-1]]
        return sums.index(max(sums)), signs.index(signs[-1]), signs.count(1), ends.index(min(ends))

    assert_script_matches(function, *INPUTS)
