"""Arithmetic on sizes means what it means in eager Python, and what Python freezes is reported."""

import copy
import math
import re
import warnings
from collections.abc import Iterable

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager, assert_stops, export, op_types
from torch_onnx_legacy import CaptureError, ExportWarning, FrozenValueError, FrozenValueWarning

aten = torch.ops.aten
SIZES = [torch.randn(2, length) for length in (7, 90, 3)]


def counts_up(x):
    length = total = x.shape[1]
    total += 1
    total /= 2
    return x * length + total


def checks_its_input(x):
    assert x.shape[1] < 100 and len(x) > 0, f"too long: {x.shape}"
    assert x.shape[1] > 5 or x.shape[0] == 2
    if x.shape[1] > 1000 or torch.isnan(x).any():
        raise ValueError("bad input")
    torch._check(x.shape[1] != 50)
    if x.shape[1] > 500:
        warnings.warn("this will be slow", stacklevel=1)
    message = f"got {x.shape}"
    torch._assert(x.shape[1] > 0, message)
    training = False
    if x.shape[1] > 5 and training:
        x = x * 2
    return x + 1


@pytest.mark.parametrize("opset", [11, 14])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:, : math.floor(x.shape[1] * 0.7)],
        lambda x: x[:, math.ceil(x.shape[1] / 4) : round(x.shape[1] / 2)],
        lambda x: x * x.shape[1] ** -0.5 + 2 / x.shape[1],
        lambda x: x + (4 - x.shape[1]) // 3 + (4 - x.shape[1]) % 3 + -x.shape[1] // -2,
        lambda x: x.sum().int() * x.numel() ** 2,
        lambda x: x.double() * (x.shape[1] / 3),
        lambda x: F.pad(x, (0, -x.shape[1] % 4)).view(2, -1, 4),
        lambda x: x.split(x.shape[1] - 1, 1),
        lambda x: x.sum(1) / x.data.size(1),
        lambda x: x * (x.shape[1] > 5),
        lambda x: torch.arange(x.shape[1] - 1, -1, -2) + torch.full((1,), x.shape[1]),
        lambda x: x[:, x.shape[1] - 2] + x[:, -x.shape[1]],
        lambda x: x[:, 4 - x.shape[1] :],
        lambda x: F.interpolate(x[None], scale_factor=0.7, recompute_scale_factor=True),
        lambda x: (x.shape[1], x.shape[1] / 2, x.shape),
        lambda x: x[:, : (x[0] > 0).sum().item()] * x.max().item(),
        lambda x: (torch.tensor([[x.shape[1] * 0.7], [1]]), torch.as_tensor(x.shape), x.new_tensor(x.shape[1])),
        lambda x: (x.roll(x.shape[1] // 2, 1), x.unfold(1, x.shape[1] - 1, 1), F.max_pool1d(x, x.size(1))),
        lambda x: (torch.full(x.shape, True), (x > 0) & True, torch.where(x > 0, False, x)),
        lambda x: aten.view.default(x, [aten.sym_size.int(x, 1), -1]) / aten.sym_numel(x),
        lambda x: aten.leaky_relu(aten.slice(x, 1, end=x.shape[1] // 2), 1 / x.shape[1]),
        lambda x: x[:, max(x.shape[1] - 5, 0) : min(x.shape[1], 8, 20)] * max(x.shape),
        lambda x: x * 2 if isinstance(x.shape[1], int) and not isinstance(x.shape[1], Iterable) else x,
        lambda x: x * x.shape[1] ** -1 + divmod(x.shape[1], 4)[1] + divmod(100, x.shape[1])[0],
        lambda x: (x.new(x.shape[1], 7).fill_(1), x.new().resize_as_(x).zero_(), x.clone().resize_(x.shape[1] - 1)),
        lambda x: (copy.deepcopy(x).add_(1), copy.copy(x)),
        lambda x: x.as_strided((2, 2), (x.stride(0), x.stride()[-1])),
        counts_up,
        checks_its_input,
    ],
)
def test_sizes_compute_as_python_numbers(model, opset):
    assert_matches_eager(model, *SIZES, opset=opset)


def test_a_tensor_stays_itself_after_an_operator_has_returned_it_unchanged():
    def model(x):
        last = x[-1:]
        return torch.broadcast_tensors(x, last)[1], last, x.sum_to_size(1, 3), x * 2

    assert_matches_eager(model, torch.randn(1, 3), torch.randn(5, 3))


def test_a_frozen_size_has_pythons_value_and_not_float32s():
    proto = assert_matches_eager(lambda x: x[: int(x.shape[0] * 0.7)], torch.randn(90))
    assert proto.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 62


def test_static_shapes_leave_no_shape_arithmetic():
    def model(x):
        rows, columns = x.shape
        return x.view(rows * 2, columns // 2) * math.sqrt(columns) + torch.arange(int(columns) // 2)

    assert op_types(assert_matches_eager(model, torch.randn(3, 4))) == ["Reshape", "Mul", "Add"]


def branches_around_a_check(x):
    if x.shape[1] > 5:
        if x.dim() == 3:
            raise ValueError("bad input")
        x = x * 2
    return x


def test_a_branch_round_a_check_is_guarded():
    assert_stops(assert_matches_eager(branches_around_a_check, *SIZES[:2]), SIZES[2])


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (lambda x: torch.cat([x[:, i : min(i + 99, n)] for n in x.shape[1:] for i in range(0, n, 99)], 1), "range"),
        (lambda x: x[:, : x.shape[1]] * len([0] * x.shape[1]), "[0] *"),
        (lambda x: x * 2 if x.shape[1] == 7 else x, "== 7"),
        (lambda x: sum(x[:, i] for i in range(x.shape[1])), "range"),
        (lambda x: sum(column for column in x.T), "for column in"),
        (lambda x: x * torch.Tensor([x.shape[1], 1])[0], "torch.Tensor"),
        (lambda x: x * (x.shape[1] in {7, 8}), "in {7, 8}"),
        (lambda x: x * {7: 2, 9: 3}[x.shape[1]] * x.shape[1].bit_length(), "{7: 2, 9: 3}"),
        (lambda x: F.max_pool1d(x, x.shape[1] - 6), "max_pool1d"),
    ],
)
def test_an_axis_that_python_pins_is_refused_with_the_line(model, line):
    message = rf"(?s)test_sizes.py:\d+ [^\n]*{re.escape(line)}.*axis 1 \('x0_1'\) of 'x0'.*Make that axis static"
    with pytest.raises(FrozenValueError, match=message):
        export(model, *SIZES)
    with pytest.warns(FrozenValueWarning, match=message):
        export(model, *SIZES, allow_frozen_values=True)
    assert_matches_eager(model, SIZES[0])  # With static axes it is right, and silent.


def test_a_list_of_indices_that_the_tracer_would_misread_is_refused():
    with pytest.raises(CaptureError, match=r"(?s)does not give PyTorch's result.*x\[\[0, x.shape"):
        export(lambda x: x[[0, x.shape[0] - 1]], SIZES[0])
    assert "min" not in globals()


def test_freezing_a_static_axis_is_silent():
    assert_matches_eager(lambda x: x / int(x.size(0)) * len(x) if x.shape[0] == 2 else x, *SIZES)


def test_a_table_cached_on_an_earlier_call_warns():
    class Positions(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(x.shape[1]).float()
            return x + self.table

    model = Positions()
    assert_matches_eager(model, *SIZES[:1], dynamic_axes={"x0": [1]})
    model(SIZES[0])
    with pytest.warns(ExportWarning, match=r"(?s)return x \+ self.table.*fixed size 7"):
        export(model, *SIZES)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * math.log(x.max()),
        lambda x: x * x[0].tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x if torch.equal(x, x.abs()) else -x,
        lambda x: x if (x > 0).any().item() else -x,
    ],
)
def test_reading_an_inputs_values_is_refused_unless_allowed(model):
    with pytest.raises(FrozenValueError, match=r"(?s)test_sizes.py:\d+.*allow_frozen_values=True"):
        export(model, SIZES[0])
    with pytest.warns(FrozenValueWarning, match="the values of an input"):
        assert_matches_eager(model, SIZES[0], allow_frozen_values=True)


def test_reading_weights_and_printing_are_silent(capsys):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gate", torch.tensor(0.5))

        def forward(self, x):
            print(x, x.shape, f"{x.shape[1]:3d} {x.mean().item():.2f}")
            return x * self.gate.item() if self.gate > 0 else x

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_matches_eager(Gated(), *SIZES)
    assert "  7 " in capsys.readouterr().out


def test_a_size_as_a_negative_exponent_gives_a_float():
    assert_matches_eager(lambda x: x * 2 ** (2 - x.size(0)), torch.ones(4), torch.ones(7), torch.ones(1))
    proto = assert_matches_eager(lambda x: x * 2 ** (x.size(0) - 3), torch.ones(4), torch.ones(7))
    assert_stops(proto, torch.ones(2))


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d, F.adaptive_avg_pool3d])
def test_an_adaptive_pool_takes_one_size_for_all_axes(pool):
    assert_matches_eager(lambda x: pool(x, x.size(-1) // 2), torch.randn(2, 3, 4, 6), torch.randn(2, 3, 7, 5))
