"""A large file is prepared while the model is captured, and written while its weights are evaluated."""

import io
import os

import pytest
import torch
from torch import nn

from torch_onnx_legacy import CaptureError, WeightsChangedError, WriteError, export

X = torch.randn(2, 3, 1024)


@pytest.fixture(scope="module")
def model():
    """Its 40 MB are more than its file needs."""
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6)))
    layers[0].unused = nn.Parameter(torch.zeros(4 << 20))
    return layers


@pytest.mark.parametrize("external_data", [False, True])
def test_the_files_are_those_of_a_later_save(tmp_path, model, external_data):
    for name in ("now", "later"):
        (tmp_path / name).mkdir()
    program = export(model, X, tmp_path / "now" / "m.onnx", external_data=external_data)
    program.save(tmp_path / "later" / "m.onnx", external_data=external_data)
    now, later = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("now", "later"))
    assert now == later and len(now) == 1 + external_data
    program.save(buffer := io.BytesIO())
    assert external_data or now["m.onnx"] == buffer.getvalue()
    torch.testing.assert_close(program(X), model(X))


def test_a_failed_capture_leaves_the_folder_as_it_was(tmp_path, model):
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(CaptureError):
        export(model, torch.randn(3), path)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == b"old"


def test_an_error_of_the_writing_thread_reaches_the_caller(model):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb", buffering=0) as pipe, pytest.raises(WriteError, match="Broken pipe"):
        export(model, X, io.BufferedWriter(pipe))


def test_every_weight_has_its_checksum_once_the_file_is_written(tmp_path):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(2)))
    program = export(model, X, tmp_path / "m.onnx")
    model[1].bias.data[0] += 1
    with pytest.raises(WeightsChangedError):
        program.save(io.BytesIO())
