"""Exports leave nothing behind, and their work grows with the model and not with its square."""

import gc
import io
import sys
import weakref

import pytest
import torch
from torch import nn

from torch_onnx_legacy import FrozenValueError, export


def build(width=4):
    return nn.Sequential(nn.Conv1d(3, width, 1), nn.BatchNorm1d(width), nn.Linear(5, 5)).eval()


def test_a_model_s_memory_goes_with_the_program_at_once():
    model = build()
    expected = model[2].bias.detach().clone()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in model.state_dict().values()]
    gc.disable()
    try:
        weights = export(model, torch.randn(2, 3, 5), io.BytesIO()).weights
        del model
        assert torch.equal(torch.from_numpy(weights["2.bias"]), expected)
        del weights
        assert [storage() for storage in storages] == [None] * len(storages)
    finally:
        gc.enable()


def test_two_hundred_exports_leave_no_objects():
    def count_after(widths):
        for width in widths:
            export(build(width), torch.randn(2, 3, 5), io.BytesIO(), dynamic_axes={"input": [0]})
        gc.collect()
        return len(gc.get_objects())

    before = count_after(range(2, 5))
    assert count_after(range(5, 205)) - before < 200


def by_index(x, n):
    buffer = x.new_zeros(n, 4)
    for index in range(n):
        buffer[index] = x * index
    return buffer


def by_row(x, n):
    buffer = x.new_zeros(n, 4)
    for row in buffer:
        row += x
    return buffer


def by_piece(x, n):
    buffer = x.new_zeros(n, 4)
    for piece in buffer.split(1):
        piece += x
    return buffer


def along_a_chain(x, n):
    x = x.clone()
    for _ in range(n):
        x = x.add_(1).view(-1, 4)
    return x


def count_calls(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("writes", [by_index, by_row, by_piece, along_a_chain])
def test_writes_to_one_buffer_take_calls_in_proportion(writes):
    def calls(n):
        return count_calls(lambda: export(lambda x: writes(x, n), torch.randn(4)))

    calls(10)
    assert calls(160) < 4.5 * calls(40)


class Nested(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.inner = Nested(depth - 1) if depth else nn.Linear(2, 2)

    def forward(self, x):
        return self.inner(x) + (1 if torch.jit.is_tracing() else self.shift)


def test_a_model_that_is_nested_as_deep_as_python_allows_is_exported_and_checked(monkeypatch):
    model, x, limit = Nested(200), torch.randn(3, 2), sys.getrecursionlimit()
    monkeypatch.setattr(Nested, "shift", 1, raising=False)
    torch.testing.assert_close(export(model, x)(x), model(x))
    monkeypatch.setattr(Nested, "shift", 2)
    with pytest.raises(FrozenValueError):
        export(model, x)
    assert sys.getrecursionlimit() == limit


@pytest.mark.parametrize("join", [torch.cat, sum])
def test_many_dynamic_axes_take_calls_in_proportion(join):
    def calls(n):
        names, inputs = [f"x{i}" for i in range(n)], tuple(torch.randn(n, 2, 3))
        options = {"input_names": names, "dynamic_axes": {name: [0] for name in names}}
        return count_calls(lambda: export(lambda *xs: join(xs).relu(), inputs, **options))

    calls(2)
    assert calls(256) < 4.5 * calls(64)
