"""The commands that read a file or list what is supported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch

from torch_onnx_legacy import export
from torch_onnx_legacy.options.targets.loading import shipped_targets

ROOT = Path(__file__).parent.parent.parent
READERS = ("inspect", "inspect --json", "check --target onnxruntime-1.2")


def write(**options):
    model = torch.nn.Sequential(torch.nn.Linear(100, 50), torch.nn.Hardswish())
    export(model, torch.randn(2, 100), "m.onnx", input_names=["x"], dynamic_axes={"x": {0: "batch"}}, **options)


def test_inspect_needs_no_external_data(cli):
    write(external_data=True, opset_version=14)
    os.remove("m.onnx.data")
    summary = json.loads(cli("inspect m.onnx --json").out)
    assert (summary["opset"], summary["operators"], summary["weight_bytes"]) == (14, {"Gemm": 1, "HardSwish": 1}, 20200)
    assert summary["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 100]}]
    assert summary["weights"][0]["external"] == "m.onnx.data"
    assert all(words in cli("inspect m.onnx").out for words in ("float32[batch,50]", "HardSwish", "20.2 kB"))


def test_check_exits_with_1_if_it_finds_anything(cli):
    write(opset_version=14)
    result = cli("check m.onnx --target onnxruntime-1.2")
    assert result.status == 1 and "opset 14" in result.out and "HardSwish" in result.out
    write(target="onnxruntime-1.2")
    assert cli("check m.onnx --target onnxruntime-1.2").status == 0
    cli("check m.onnx --target onnxruntime-1.3").assert_one_line("onnxruntime-1.2")


@pytest.mark.parametrize("command", READERS)
def test_a_bad_file_gets_one_line(cli, command):
    write()
    whole = Path("m.onnx").read_bytes()
    for contents in (b"", b"\x08\x06", b"hello", b"PK\x03\x04" * 9, whole[:40], whole[:9000], whole[:-1]):
        Path("bad.onnx").write_bytes(contents)
        cli(command, "bad.onnx").assert_one_line("is truncated" if contents else "is empty")
    cli(command, "absent\n\x1b[2J").assert_one_line("No such file")
    cli(command, "zoo").assert_one_line("Could not read")


@pytest.mark.parametrize("command", READERS)
def test_names_stay_text(cli, command):
    write()
    proto = onnx.load("m.onnx")
    proto.producer_name = proto.graph.node[0].op_type = proto.graph.input[0].name = "a\nforged\x1b[2J\x9b@@"
    Path("m.onnx").write_bytes(proto.SerializeToString().replace(b"\x9b@@", b"\x9b\xff\xfe"))
    result = cli(command, "m.onnx")
    assert "forged" in result.out and not result.err
    assert all(line.isprintable() and not line.startswith("forged") for line in result.out.split("\n"))


def test_ops_lists_by_opset_and_pattern(cli):
    assert "aten::conv2d" in cli("ops").out
    assert "quantized::conv2d" in cli("ops --opset 10 CONV").out
    assert "quantized::conv2d" not in cli("ops --opset 9 conv").out
    names = [line.split()[0] for line in cli("ops max_pool?d").out.splitlines()]
    assert "aten::max_pool2d" in names and all(name.endswith("d") and "::max_pool" in name for name in names)
    assert cli("ops no_such_operator")[:2] == (1, "")
    cli("ops --opset 3").assert_one_line("from 7 to 2")


def test_targets_lists_the_profiles(cli):
    assert [line.split()[0] for line in cli("targets").out.splitlines()] == shipped_targets()


@pytest.mark.parametrize("command", ["", "frobnicate", "check m.onnx", "ops --opset x", "targets --\x1b[2J"])
def test_bad_usage_gets_one_line(cli, command):
    cli(command).assert_one_line("--help")


@pytest.mark.parametrize(
    "command", ["--help", "export --help", "targets", "inspect m.onnx", "check m.onnx --target onnxruntime-1.10"]
)
def test_these_commands_do_not_import_torch(cli, command):
    write()
    python = [sys.executable, "-X", "importtime", "-m", "torch_onnx_legacy", *command.split()]
    done = subprocess.run(python, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout
    assert "torch_onnx_legacy.cli.main" in imported and "torch" not in imported
