"""Files, buffers and programs: the same bytes everywhere, and nothing lost when a write fails."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from parameterized import parameterized
from torch import nn

from tests.harness import assert_matches_eager, assert_refused, session
from torch_onnx_legacy import InvalidArgumentError, WriteError, export
from torch_onnx_legacy.encoding import writer
from torch_onnx_legacy.support import progress

X = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(3, 40, 5), nn.BatchNorm1d(40), nn.Linear(28, 33), nn.GELU()).eval()


def assert_runs(source):
    (result,) = session(source).run(None, {"input": X.numpy()})
    np.testing.assert_allclose(result, network()(X).detach(), atol=1e-5)


@parameterized.expand([(9, 4), (10, 5), (11, 6), (12, 7), (14, 7), (15, 8), (18, 8), (19, 9), (20, 9)])
def test_the_ir_version_is_the_lowest_for_the_opset(opset, ir_version):
    assert assert_matches_eager(network(), X, opset=opset).ir_version == ir_version


def test_a_path_a_buffer_and_the_proto_hold_the_same_bytes(tmp_path):
    path, buffer = tmp_path / "modèle 1.onnx", io.BytesIO()
    program = export(network(), X, path, metadata={"author": "Zoë", "note": "a\nb"})
    program.save(buffer)
    assert path.read_bytes() == buffer.getvalue() == program.model_proto.SerializeToString()
    assert os.listdir(tmp_path) == [path.name]
    assert {entry.key: entry.value for entry in onnx.load(path).metadata_props} == {"author": "Zoë", "note": "a\nb"}
    assert program.model_proto.opset_import[0].version == 11
    assert_runs(str(path))


def test_another_process_in_another_folder_writes_the_same_bytes(tmp_path):
    code = "from tests.encoding.test_files import *; export(network(), X, 'm.onnx', dynamic_axes={'input': [0]})"
    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        check=True,
        env={**os.environ, "PYTHONPATH": str(root), "PYTHONHASHSEED": "7"},
    )
    written = (tmp_path / "m.onnx").read_bytes()
    assert written == export(network(), X, dynamic_axes={"input": [0]}).model_proto.SerializeToString()
    assert b".py" not in written and os.fsencode(root) not in written


def test_deferred_weights_are_evaluated_on_demand_and_saved_later(tmp_path):
    model = network()
    program = export(model, X, defer_weight_export=True)
    tensors = program.model_proto.graph.initializer
    assert [tensor.name for tensor in tensors] == list(program.weights)
    assert not any(tensor.raw_data for tensor in tensors)
    assert all(program.weights[tensor.name].shape == tuple(tensor.dims) for tensor in tensors)
    program.weights["2.bias"][:] = 7  # A copy.
    np.testing.assert_array_equal(program.weights["2.bias"], network()[2].bias.detach())
    program.save(tmp_path / "late.onnx")
    assert (tmp_path / "late.onnx").read_bytes() == export(model, X).model_proto.SerializeToString()


def test_a_program_without_weights_still_runs():
    torch.testing.assert_close(export(network(), X, export_params=False)(X), network()(X))


def test_external_data_is_one_aligned_file_beside_the_model(tmp_path):
    export(network(), X, tmp_path / "m.onnx", external_data=True)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]
    tensors = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph.initializer
    places = [{entry.key: entry.value for entry in tensor.external_data} for tensor in tensors if tensor.external_data]
    assert places == [
        {"location": "m.onnx.data", "offset": str(4096 * index), "length": str(length)}
        for index, length in enumerate((132, 2400, 160, 3696))
    ]
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert_runs(str(tmp_path / "m.onnx"))


def test_a_model_over_the_limit_gets_a_data_file_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_MESSAGE", 5000)
    program = export(network(), X, tmp_path / "m.onnx")
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]
    assert_runs(str(tmp_path / "m.onnx"))
    torch.testing.assert_close(program(X), network()(X))
    with pytest.raises(InvalidArgumentError, match="at most 2 GB"):
        program.save(buffer := io.BytesIO())
    assert not buffer.getvalue()


def test_two_gigabytes_for_a_buffer_are_refused_before_the_trace():
    model = nn.Module()  # It has no forward, which a trace would find.
    model.weight = nn.Parameter(torch.zeros(1).expand(2**29 + 1))
    with pytest.raises(InvalidArgumentError, match=r"at most 2 GB\. Save it to a path"):
        export(model, X, io.BytesIO())


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [(io.StringIO(), {}, "mode 'wb'"), (io.BytesIO(), {"external_data": True}, "must be a path")],
)
def test_unsuitable_files_are_rejected(f, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        export(network(), X, f, **options)


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["write", "rename"])
def test_a_failed_write_leaves_existing_files_whole(tmp_path, monkeypatch, external_data, fault, step):
    before = {"m.onnx": b"old model", "m.onnx.data": b"old data"}
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    write, replace = writer.write, os.replace

    def write_half(parts, *args):
        write(parts[:2], *args)
        raise fault

    def rename_all_but_the_model(source, target):
        if Path(target).name == "m.onnx":
            raise fault
        replace(source, target)

    monkeypatch.setattr(
        *((writer, "write", write_half) if step == "write" else (os, "replace", rename_all_but_the_model))
    )
    with pytest.raises(WriteError if isinstance(fault, OSError) else KeyboardInterrupt):
        export(network(), X, tmp_path / "m.onnx", external_data=external_data)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_replacing_a_file_keeps_its_mode_and_follows_its_link(tmp_path):
    target, link = tmp_path / "real.onnx", tmp_path / "link.onnx"
    target.touch(0o640)
    link.symlink_to(target)
    export(network(), X, link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert_runs(str(target))


def test_strided_and_empty_weights_are_written_in_order():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), nn.Flatten(2), nn.Linear(4, 600_000)
    )
    assert_matches_eager(model, torch.randn(1, 3, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(700, 301), (70_000, 3), (3, 70_000)])
def test_a_transposed_weight_has_each_element_in_its_place(dtype, shape):
    layer = nn.Linear(shape[1], shape[0], bias=False, dtype=dtype)
    [weight] = export(layer, torch.zeros(1, 1, shape[1], dtype=dtype)).model_proto.graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), layer.weight.detach().t().numpy())


def test_a_long_export_shows_progress_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    for is_terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda answer=is_terminal: answer
        export(network(), X, io.BytesIO())
        assert ("Converting" in screen.getvalue(), "Writing" in screen.getvalue()) == (is_terminal, is_terminal)


def test_the_text_form_has_a_line_for_each_part(capsys):
    program = export(nn.Sequential(nn.Linear(2, 3)), torch.ones(1, 2), input_names=["my\ninput"], verbose=True)
    assert capsys.readouterr().out == f"{program}\n"
    assert str(program).splitlines() == [
        "ONNX model, opset 11, IR version 6",
        'input "my\\ninput": float32[1, 2]',
        "weight 0.weight: float32[3, 2]",
        "weight 0.bias: float32[3]",
        '  output = Gemm("my\\ninput", 0.weight, 0.bias, transB=1)',
        "output output: float32[1, 3]",
    ]


def test_float16_exports_as_it_is():
    model = nn.Sequential(network(), nn.LayerNorm(33)).half()
    proto = assert_matches_eager(model, X.half() * 300, rtol=2e-3, atol=4e-3)  # A few float16 steps.
    assert {tensor.data_type for tensor in proto.graph.initializer} == {onnx.TensorProto.FLOAT16}


def test_bfloat16_is_refused_below_13_and_runs_from_there():
    model, x = nn.Linear(32, 4).bfloat16(), X.bfloat16()
    assert_refused(model, x, match=r"model\.float\(\).*opset_version=13")
    torch.testing.assert_close(export(model, x, opset_version=13)(x), model(x), rtol=2e-2, atol=1e-2)


@pytest.mark.gpu
def test_a_model_on_the_gpu_gives_the_same_file():
    assert export(network().cuda(), X.cuda()).model_proto == export(network(), X).model_proto
