"""TorchScript archives: as the model, on the command line, and written by `save_archive`."""

import io
import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_onnx_legacy
from tests.capture.script.support import load, script
from torch_onnx_legacy import InvalidArgumentError, save_archive
from torch_onnx_legacy.cli.main import main

OLD = Path(__file__).with_name("archives")
RESULTS = json.loads((OLD / "results.json").read_text())


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        while x.abs().max() > 1:
            x = x / 2
        return self.layer(x)


@pytest.fixture
def archive(tmp_path):
    save_archive(script(Halving()), path := tmp_path / "model.pt")
    return path


@pytest.mark.parametrize("name", [name for name in RESULTS if name != "input"])
def test_archives_of_pytorch_1_13_give_what_that_release_gave(name):
    axes = {"x": {0: "batch"} if "dynamic" in name else {0: "batch", 2: "height", 3: "width"}}
    program = torch_onnx_legacy.export(
        OLD / f"{name}.pt", torch.randn(2, 1, 6, 4), input_names=["x"], dynamic_axes=axes
    )
    # Quantized kernels round differently, by a step of the output's grid.
    tolerance = {"atol": 0.02, "rtol": 0} if "quantized" in name else {}
    torch.testing.assert_close(program(torch.tensor(RESULTS["input"])), torch.tensor(RESULTS[name]), **tolerance)
    assert ("QuantizeLinear" in str(program)) == ("quantized" in name)


def test_a_path_is_a_model_for_export_and_verify(archive):
    program = torch_onnx_legacy.export(str(archive), torch.rand(2, 4), dynamic_axes={"x": [0]})
    assert set(program.weights) == {"layer.weight", "layer.bias"}
    assert torch_onnx_legacy.verify(program, archive, torch.rand(2, 4), inputs=[torch.randn(3, 4) * 50]).passed


def test_a_refusal_names_the_line_that_the_archive_was_made_from(archive):
    with pytest.raises(torch_onnx_legacy.UnsupportedOperatorError, match=r"test_archives.py:\d+ +while x.abs"):
        torch_onnx_legacy.export(archive, torch.rand(2, 4), avoid_ops=["Loop"])


def test_the_command_line_takes_an_archive(archive, tmp_path, capsys):
    output = tmp_path / "model.onnx"
    assert main(["export", str(archive), "-o", str(output), "--input", "x:float32[n=2,4]", "--verify"]) == 0
    assert torch_onnx_legacy.verify(output, archive, torch.randn(5, 4) * 9).passed
    assert main(["export", str(archive), "-o", str(archive), "--input", "x:float32[2,4]"]) == 2
    assert main(["export", str(archive), "-o", str(output)]) == 2
    assert "overwrite" in capsys.readouterr().err


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_files_are_turned_away_unread(archive, tmp_path):
    torch.save({"weight": Trap(tmp_path / "ran")}, tmp_path / "checkpoint.pt")
    (tmp_path / "cut.pt").write_bytes(archive.read_bytes()[:900])
    with zipfile.ZipFile(tmp_path / "hollow.pt", "w") as hollow:
        hollow.writestr("hollow/constants.pkl", b"?")
    messages = {
        "checkpoint": "A checkpoint holds no program",
        "cut": "truncated",
        "hollow": "could not load",
        "absent": "Could not read",
    }
    for name, message in messages.items():
        with pytest.raises(InvalidArgumentError, match=message):
            torch_onnx_legacy.export(tmp_path / f"{name}.pt", torch.rand(2, 4))
    assert not (tmp_path / "ran").exists()


def double(x):
    return x * 2


@pytest.mark.parametrize("model", [Halving(), double])
def test_save_archive_writes_what_pytorch_loads(model):
    save_archive(script(model), file := io.BytesIO(), {"labels.txt": "cat", "table": b"\0\1"})
    extra, x = {"labels.txt": "", "table": ""}, torch.randn(2, 4) * 5
    torch.testing.assert_close(load(io.BytesIO(file.getvalue()), _extra_files=extra)(x), model(x))
    assert extra == {"labels.txt": b"cat", "table": b"\0\1"}


class InPython(nn.Module):
    @torch.jit.ignore
    def helper(self, x):
        return x

    def forward(self, x):
        return self.helper(x)


def test_save_archive_leaves_the_file_when_it_fails(archive):
    before = archive.read_bytes()
    for module, extra, message in (
        (Halving(), None, "must be scripted"),
        (script(double), {"a": 1}, "extra_files"),
        (script(InPython()), None, "could not serialize"),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            save_archive(module, archive, extra)
    assert archive.read_bytes() == before


def test_a_binary_file_is_a_model(archive):
    x = torch.randn(2, 4) * 9
    with archive.open("rb") as file:
        for source in (file, io.BytesIO(archive.read_bytes())):
            torch.testing.assert_close(torch_onnx_legacy.export(source, x, verify=True)(x), load(archive)(x))
    for source, message in ((io.BytesIO(b"?"), "not a TorchScript archive"), (io.StringIO(), "'rb'")):
        with pytest.raises(InvalidArgumentError, match=message):
            torch_onnx_legacy.export(source, x)
