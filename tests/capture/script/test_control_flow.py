"""Branches and loops in scripted code."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_onnx_legacy
from tests.capture.script.support import all_op_types, assert_script_matches, script
from tests.harness import assert_matches_eager, assert_refused, assert_stops, export, run

torch.manual_seed(0)
# Positive and negative, long and short, so that each condition below goes both ways.
INPUTS = [torch.rand(3, 4) + 0.1, -torch.rand(5, 4) - 0.1, torch.randn(1, 4), torch.randn(8, 4), torch.rand(2, 4) * 9]


def on_values(x):
    if x.sum() > 0:
        y = x * 2
    elif x.min() < -1:
        y = x.abs()
    else:
        y = x - 1
    return y


def on_a_size(x):
    if x.size(0) > 3 and x.size(0) % 2 == 1:
        return x + x.size(0)
    return x


def early_returns(x):
    for i in range(x.size(0)):
        if x[i].sum() > 3:
            return x * i
        x = x + 0.25
    return -x


def break_and_continue(x):
    total = torch.zeros(4)
    for i in range(x.size(0)):
        if i % 2 == 1:
            continue
        if total.sum() > 3:
            break
        total = total + x[i]
    return total


def nested(x):
    count = 0
    total = x[0]
    for i in range(x.size(0)):
        for j in range(i, x.size(0), 2):
            if x[i, 0] > x[j, 1]:
                total = total + x[j]
                count += 1
    return total, count


def doubling(x):
    steps = 0
    while x.abs().sum() < 20:
        x = x * 2
        steps += 1
    return x, steps


def writes_in_blocks(x):
    y = torch.zeros_like(x)
    column = y[:, 1]
    for i in range(x.size(0)):
        y[i] = x[i] * i
        if x[i, 0] > 0:
            y[i, 1] += 5
            column.mul_(2)
    if x.sum() < 0:
        y.neg_()
    return y, column


def accumulates_in_place(x):
    total = torch.zeros(4)
    before = total
    for row in x:
        total += row
        fresh = torch.tensor([1.0, 2.0, 3.0, 4.0])
        fresh *= 2
        total -= fresh
    return before


def residual(x):
    h = x
    for _ in range(x.size(0)):
        y = h * 0.5
        y += h
        y.relu_()
        h = y - h.mean()
    return h


def scalars(x):
    scale, n = 1.0, x.size(0)
    for i in range(n):
        scale = scale * 0.5 + float(x[i, 0]) + math.log(i + 1) + math.sqrt(n)
    whole, rest = divmod(-n, 3)
    return x * scale + n**2 + max(n, 3) / 2 + whole * rest + abs(n - 4) + int(n * 0.7) + (n & 6)


def fails_on_the_other_branch(x):
    if x.size(0) > 4:
        return x[4] + x[:4].view(2, 8).sum(0)[:4] + x[5:].sum()
    return x[0] / (x.size(0) - 5) + 12 // (x.size(0) - 5)


def no_trip_on_the_example(x):
    total = x[0]
    for i in range(x.size(0) - 3):
        total = total + x[i + 3] * 2
    return total


def largest_if_any(x):
    kept = x[x > 2]
    if kept.numel() == 0:
        return torch.zeros(())
    return kept.max()


def convolves_only_long_inputs(x):
    y = x.t()[None]
    if x.size(0) >= 5:
        y = F.conv1d(y, torch.ones(4, 4, 5), padding=0).mean(2, keepdim=True) + y
    return y * (2 if x.size(0) >= 4 else 3)


def optional_best(x):
    best: Tensor | None = None
    for row in x:
        if best is None or row.sum() > best.sum():
            best = row
    assert best is not None
    return best


def containers(x):
    state = {"sum": x[0], "last": x[0]}
    pair = (x[0], 0)
    for i in range(1, x.size(0)):
        state["sum"] = state["sum"] + x[i]
        pair = (pair[0] * x[i], pair[1] + i)
    sizes = [1, 4] if x.sum() > 0 else [1, 1]
    return state, pair, x[0].sum() * sizes[1]


def counts_down_in_place(x):
    left = torch.tensor(x.size(0))
    while int(left) > 0:
        x = x + int(left)
        left -= 1
    return x


def compares(x):
    if torch.equal(x, x.abs()) or torch.allclose(x, x * 0):
        return x * 3
    return x


FLOWS = [
    *(on_values, on_a_size, early_returns, break_and_continue, nested, doubling, writes_in_blocks),
    *(accumulates_in_place, residual, scalars, fails_on_the_other_branch, no_trip_on_the_example, largest_if_any),
    *(convolves_only_long_inputs, optional_best, containers, counts_down_in_place, compares),
]


@pytest.mark.parametrize("opset, first", [(9, 0), (11, 1), (17, 2)])
@pytest.mark.parametrize("function", FLOWS)
def test_control_flow_holds_for_other_inputs(function, opset, first):
    proto = assert_script_matches(function, *INPUTS[first:], *INPUTS[:first], opset=opset)
    assert {"If", "Loop"} & set(all_op_types(proto))


@pytest.mark.parametrize("function", [on_a_size, scalars, fails_on_the_other_branch, no_trip_on_the_example, residual])
def test_static_sizes_leave_no_control_flow(function):
    assert not {"If", "Loop"} & set(all_op_types(assert_script_matches(function, INPUTS[0])))


def test_a_static_axis_folds_beside_a_dynamic_one():
    def function(x):
        y = F.linear(x, torch.ones(3, 4)).unsqueeze(1)
        if y.size(1) == 1 and y.dim() == 3:
            y = y.squeeze(1)
        return [y * i for i in range(y.size(1))]

    assert not {"If", "Loop"} & set(all_op_types(assert_script_matches(function, *INPUTS, opset=9)))


def test_a_long_static_loop_is_not_unrolled():
    def function(x):
        for i in range(1000):
            x = x * 0.5 + i % 3
        return x

    assert all_op_types(assert_script_matches(function, INPUTS[0])).count("Loop") == 1


def test_branches_may_differ_in_size_from_opset_11():
    def function(x):
        y = x[:1] if x.sum() > 0 else torch.cat([x, x])
        return y.view(-1, 2), y.size(0)

    assert_script_matches(function, *INPUTS)
    assert_refused(script(function), *INPUTS, opset=10, match="different shapes.*opset 11")


def test_a_loop_may_grow_a_tensor():
    def function(x):
        grown = x[:0]
        for i in range(x.size(0)):
            grown = torch.cat([grown, x[i:] + grown.size(0)])
        return grown

    sizes = assert_script_matches(function, *INPUTS).graph.output[0].type.tensor_type.shape.dim
    assert [size.dim_value for size in sizes] == [0, 4]


def test_a_first_trip_that_changes_the_rank_is_guarded():
    def function(x):
        rows = torch.empty(0)
        for row in x:
            rows = torch.cat([rows, row[None] * 2])
        return rows

    assert_stops(assert_matches_eager(script(function), *INPUTS), INPUTS[0][:0])


def test_numbers_and_flags_become_inputs():
    def function(x, n: int, negate: bool, scale: float = 2.0):
        for _ in range(n):
            x = x * scale
        return -x if negate else x

    x = INPUTS[0]
    assert_script_matches(function, (x, 2, False, 1.5), (x, 0, True, 3.0), (x, 5, True, 0.5))


def test_assertions_are_dropped_but_hold_for_the_example():
    def function(x):
        assert x.size(0) < 4, f"{x.size(0)} rows are too many"
        if x.sum() < 0:
            raise ValueError("negative")
        return x + 1

    proto = export(script(function), *INPUTS)
    assert "If" not in all_op_types(proto)
    torch.testing.assert_close(run(proto, INPUTS[1])[0], INPUTS[1] + 1)
    with pytest.raises(torch_onnx_legacy.CaptureError, match=r"(?s)test_control_flow.py:\d+ .*5 rows are too many"):
        export(script(function), INPUTS[1])


def test_branches_of_different_ranks_or_dtypes_are_refused_by_line():
    def ranks(x):
        if x.size(0) == 1:
            x = x.squeeze(0)
        return x * x.dim()

    def dtypes(x):
        return x if x.sum() > 0 else x.long()

    assert_refused(script(ranks), *INPUTS[2:], match=r"prim::If.*if x.size\(0\) == 1:.*rank 1.*rank 2.*axis 0")
    assert_refused(script(dtypes), INPUTS[0], match="float32.*int64")


def test_a_write_that_reaches_a_tensor_on_some_paths_only_is_refused():
    def function(x):
        a = x + 1
        b = a if x.sum() > 0 else a * 2
        b.add_(1)
        return a

    assert_refused(script(function), INPUTS[0], match=r"b.add_\(1\).*for some inputs")


def test_a_result_that_is_none_on_some_paths_is_refused():
    def function(x) -> tuple[Tensor, Tensor | None]:
        return x, (x * 2 if x.sum() > 0 else None)

    for example in INPUTS[:2]:
        assert_refused(script(function), example, match="x.sum.. > 0 else None.*None for some inputs")


def test_a_change_that_reaches_a_list_on_some_paths_only_is_refused():
    def function(x):
        first = [x]
        second = first if x.sum() > 0 else [x, x]
        second.append(x)
        return torch.cat(first)

    with pytest.raises(torch_onnx_legacy.CaptureError, match=r"(?s)torch.cat\(first\).*through another name"):
        export(script(function), INPUTS[0])


def test_an_unsupported_operator_in_a_block_names_its_line():
    def function(x):
        for _ in range(x.size(0)):
            if x.sum() < 0:
                x = torch.unique(x)[:1] + x
        return x

    assert_refused(script(function), *INPUTS, opset=9, match=r"1 use.*torch.unique.*opset 10")


def test_avoided_operators_are_avoided_in_subgraphs():
    proto = assert_script_matches(residual, *INPUTS, avoid_ops=["Relu"])
    assert "Relu" not in all_op_types(proto)
    assert_refused(script(residual), *INPUTS, avoid_ops=["Loop"], match="Loop, which is in avoid_ops")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1), nn.Linear(4, 4))

    def forward(self, x):
        h = x[:, None]
        for _ in range(x.size(0)):
            h = self.step(h).tanh() if h.sum() > 0 else self.step(-h)
        return h


def test_weights_of_subgraphs_are_folded_and_stored_once_in_the_main_graph():
    proto = assert_script_matches(Recurrent(), *INPUTS)
    assert len(proto.graph.initializer) == 4 and "BatchNormalization" not in all_op_types(proto)
    text = str(torch_onnx_legacy.export(script(Recurrent()), INPUTS[0], dynamic_axes={"x": [0]}, verify=True))
    assert "then_branch" in text and "/step/step.0/Conv_output_0" in text


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(9, 8), nn.GRUCell(8, 8), nn.Linear(8, 9)

    def forward(self, h):
        token = torch.zeros(h.size(0), dtype=torch.long)
        tokens: list[Tensor] = []
        for _ in range(12):
            h = self.cell(self.embed(token), h)
            token = self.head(h * 4).argmax(-1)
            tokens.append(token)
            if bool((token == 3).any()):
                break
        return torch.stack(tokens, 1), len(tokens)


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_a_greedy_decoder_stops_where_pytorch_does(opset):
    torch.manual_seed(1)
    model = script(Decoder())
    by_length = {model(h)[1]: h for h in (torch.randn(1 + i % 2, 8) * 3 for i in range(200))}
    assert len(by_length) >= 4 and {1, 12} <= set(by_length)
    assert all_op_types(assert_matches_eager(model, *by_length.values(), opset=opset)).count("Loop") == 1


def test_a_branch_of_another_rank_for_no_rows_is_guarded():
    def function(x):
        if x.size(0) == 0:
            return torch.zeros(0)
        return x * 2

    assert_stops(assert_matches_eager(script(function), *INPUTS), INPUTS[0][:0])


def test_a_return_from_a_loop_runs_at_opset_9():
    def function(x):
        for i in range(100):
            x = x * 1.5
            if i % 2 == 0 and x.size(0) > 1:
                continue
            if x.abs().max() > 20:
                return x
        return -x

    assert_script_matches(function, *INPUTS, opset=9)


def test_powers_and_logarithms_of_ints():
    def function(a: int, b: int):
        return a**b, math.pow(2, b), math.log(a, 3), math.gcd(a, b), math.degrees(b)

    assert_script_matches(function, (4, 2), (6, -3), (5, 0))


def test_a_number_that_cannot_be_an_input_is_fixed_with_a_warning():
    def function(x, n: int, scale: float):
        first = [x]
        second = first if n > 0 else [x, x]
        second.append(x * n)
        return torch.cat(first) * scale

    with pytest.warns(torch_onnx_legacy.FrozenValueWarning, match="(?s)'x1' is fixed.*another name") as caught:
        proto = assert_script_matches(function, (INPUTS[0], 2, 1.5), (INPUTS[0], 2, 3.0))
    assert [entry.name for entry in proto.graph.input] == ["x0", "x2"]
    assert not any("'x2'" in str(warning.message) for warning in caught)


def test_branches_may_differ_in_rank_dtype_or_text_if_what_follows_agrees():
    def function(x):
        total = x.clone()
        for row in x:
            step = row.long() if row[0] > 0 else row.sum()
            total += step
        mode = "mean" if x.sum() > 0 else "sum"
        if x.size(0) == 1:
            x = x[0]
        total[0] += x.dim()
        return total, F.mse_loss(x, x * 2, reduction=mode)

    assert_script_matches(function, *INPUTS)
    assert_script_matches(function, *INPUTS[2:], INPUTS[0])


def test_a_branch_for_no_rows_is_kept_if_what_follows_agrees():
    def function(x):
        rows = x[x[:, 0] > 0]
        middle = torch.ones(()) if rows.size(0) == 0 else rows.mean(0)
        return x - middle

    assert_script_matches(function, *INPUTS)
