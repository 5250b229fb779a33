"""Exports leave nothing behind, and their work grows with the model and not with its square."""

import gc
import io
import sys
import weakref

import pytest
import torch
from torch import nn

from torch_onnx_legacy import export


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


@pytest.mark.parametrize("writes", [by_index, by_row, by_piece, along_a_chain])
def test_writes_to_one_buffer_take_calls_in_proportion(writes):
    def calls(n):
        count = 0

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            export(lambda x: writes(x, n), torch.randn(4))
        finally:
            sys.setprofile(None)
        return count

    calls(10)
    assert calls(160) < 4.5 * calls(40)
