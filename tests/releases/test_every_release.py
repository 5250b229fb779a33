"""Each capability once, in words that every supported release of PyTorch, onnx and ONNX Runtime knows."""

import io
import os
import pickle
import pkgutil
import subprocess
import sys
import tarfile
from typing import Optional

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.ao import quantization

import torch_onnx_legacy
from tests.harness import assert_matches_eager, assert_stops, export, op_types, randn, run
from tests.rewrites.support import assert_matches_on
from tools.probes.example_blocks import BLOCKS, chain
from torch_onnx_legacy import (
    CaptureError,
    FrozenValueError,
    InvalidArgumentError,
    StateError,
    UnsatisfiedDependencyError,
    VerificationError,
)

ROWS = randn((2, 5, 8), (3, 7, 8))
FIRST_AND_MASK = [(x, torch.arange(x.shape[1]) > torch.arange(len(x))[:, None] + 2) for x in ROWS]


def write_through_views(x):
    y = x * 2
    y.transpose(1, 2)[:, 0].add_(1)
    y.reshape(-1)[::2] = 0
    return y, y.contiguous().mul_(3)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, x, is_padding):
        return self.encoder(x, src_key_padding_mask=is_padding)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += 1
        return x * self.total


@pytest.mark.parametrize("start", range(0, len(BLOCKS), 8))
def test_blocks(start):
    blocks = nn.ModuleList(chain([name])[0] for name in list(BLOCKS)[start : start + 8]).eval()
    assert_matches_eager(lambda x: [block(x) for block in blocks], *randn((1, 4, 6, 5)))


@pytest.mark.parametrize(
    "model",
    [
        write_through_views,
        lambda x: x.reshape(len(x), -1)[:, : int(x.shape[1] * 0.7)],
        lambda x: torch.view_as_real(torch.fft.rfft(x)),
        lambda x: torch.ops.aten.hardswish_backward(x, x),  # It has no symbolic, so it is decomposed.
        lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :1] > x[..., 1].unsqueeze(1) + 1),
        lambda x: F.binary_cross_entropy(x.sigmoid(), x.cos().abs(), x[0].exp()),
        nn.GRU(8, 3, batch_first=True),
    ],
)
def test_dynamic_axes(model):
    assert_matches_eager(model, *ROWS)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_attention_leaves_its_fast_path():
    assert_matches_eager(Masked(), *FIRST_AND_MASK)


def test_large_products_are_skipped_unless_python_reads_them():
    layer, x = nn.Linear(512, 512).requires_grad_(False), torch.randn(512, 512)
    assert_matches_eager(layer, x)
    assert_matches_eager(lambda x: x * layer(layer.weight).max().item(), x)


def test_bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    assert_matches_eager(lambda ids: bert(ids)[0], torch.randint(9, (2, 5)), torch.randint(9, (3, 8)))


def test_python_that_reads_sizes_values_or_state():
    assert_stops(export(lambda x: x + 1 if x.shape[1] < 9 else x, *ROWS), torch.ones(1, 9, 8))
    with pytest.raises(FrozenValueError, match=r"x.sum\(\) > 0"):
        export(lambda x: x if x.sum() > 0 else -x, ROWS[0])
    with pytest.raises(StateError, match="total"):
        export(model := Counting(), ROWS[0])
    assert model.total == 0


def test_torchscript(tmp_path):
    def halve(x: torch.Tensor, bias: Optional[torch.Tensor] = None):  # noqa: UP045
        while x.abs().max() > 0.5:
            x = x / 2
        return x if bias is None else x + bias

    assert_matches_eager(torch.jit._script.script(halve), *ROWS)
    torch.jit._script.script(model := nn.Sequential(nn.Linear(8, 2), nn.GELU())).save(str(tmp_path / "m.pt"))
    torch.testing.assert_close(run(export(tmp_path / "m.pt", *ROWS), ROWS[1])[0], model(ROWS[1]))


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_quantized_models(form):
    model, x = quantization.QuantWrapper(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())).eval(), torch.randn(2, 3, 6, 6)
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(model, inplace=True)(x)
    quantization.convert(model, inplace=True)
    assert_matches_eager(model, x, quantization=form, rtol=0, atol=model.module[0].scale * 1.01)


@pytest.mark.parametrize("target", ["onnxruntime-1.2", "opencv-4.14"])
def test_targets(target):
    assert_matches_on(target, *chain(["windows", "lstm"]))


def test_verification(register):
    assert torch_onnx_legacy.export(nn.Tanh(), ROWS[0], dynamic_axes={"input": [0]}, verify=True).verification.passed
    register("aten::tanh", lambda g, x: g.op("Sigmoid", x))
    with pytest.raises(VerificationError, match="aten::tanh"):
        torch_onnx_legacy.export(nn.Tanh(), ROWS[0], op_level_debug=True)


def test_convert():
    model = nn.Sequential(nn.LayerNorm(8), nn.Hardswish(), nn.Softmax(1))
    program = torch_onnx_legacy.convert(export(model, *ROWS, opset=17), opset_version=9, verify=True)
    torch.testing.assert_close(run(program.model_proto, ROWS[1])[0], model(ROWS[1]))


def test_the_patch():
    with torch_onnx_legacy.patch_torch():
        torch.onnx.export(model := nn.Linear(8, 2), ROWS[0], file := io.BytesIO(), input_names=["x0"])
    proto = onnx.load_from_string(file.getvalue())
    assert proto.producer_name == "torch_onnx_legacy"
    torch.testing.assert_close(run(proto, ROWS[0])[0], model(ROWS[0]))


def test_the_patch_takes_a_symbolic_that_is_registered_with_torch():
    torch.onnx.register_custom_op_symbolic("::tanh", lambda g, x: g.op("Softsign", x), 9)
    try:
        with torch_onnx_legacy.patch_torch():
            torch.onnx.export(nn.Tanh(), ROWS[0], file := io.BytesIO())
    finally:
        torch.onnx.unregister_custom_op_symbolic("::tanh", 9)
    assert op_types(onnx.load_from_string(file.getvalue())) == ["Softsign"]


def test_the_command_streams_a_checkpoint(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef make():\n    return torch.nn.Linear(8, 2)")
    torch.save((model := nn.Linear(8, 2)).state_dict(), tmp_path / "w.pt")
    words = "-m torch_onnx_legacy export net.py:make --input x0:float32[2,5,8] --meta --weights w.pt -o m.onnx".split()
    subprocess.run([sys.executable, *words], cwd=tmp_path, check=True)
    torch.testing.assert_close(run(onnx.load(str(tmp_path / "m.onnx")), ROWS[0])[0], model(ROWS[0]))


@pytest.mark.parametrize("kind", ["script", "tar", "pickle"])
def test_a_checkpoints_code_never_runs(kind, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, contents = tmp_path / "w.pt", pickle.dumps(Marker(), 2)
    if kind == "tar":
        with tarfile.open(path, "w") as archive:
            (entry := tarfile.TarInfo("storages")).size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))
    elif kind == "script":
        torch.jit._script.script(nn.Linear(8, 2)).save(str(path))
    else:
        torch.save(Marker(), path)
    with pytest.raises(InvalidArgumentError, match="run code"):
        torch_onnx_legacy.export(nn.Linear(8, 2), ROWS[0]).apply_weights(path)
    assert not (tmp_path / "ran").exists()


def test_torch_export_says_which_release_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", min(torch.__version__, type(torch.__version__)("2.8.0")))
    with pytest.raises(UnsatisfiedDependencyError, match=r'^capture="export" needs PyTorch 2.13 or later, not 2\.'):
        export(nn.ReLU(), ROWS[0], capture="export")


@pytest.mark.parametrize(
    ("model", "error", "match"),
    [
        (lambda x, gradient=torch.gradient: gradient(x, spacing=[2.0], dim=[1]), CaptureError, "list of numbers"),
        (lambda x: x.sin().retain_grad(), UnsatisfiedDependencyError, "calls autograd"),
        (lambda x: x.sin().register_hook(print), UnsatisfiedDependencyError, "calls autograd"),
    ],
)
def test_what_stops_the_tracer_is_named(model, error, match, monkeypatch):
    monkeypatch.setattr(torch, "__version__", min(torch.__version__, type(torch.__version__)("2.8.0")))
    with pytest.raises(error, match=match):
        export(model, ROWS[0])


def test_export_by_name_says_which_transformers_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", min(transformers.__version__, "4.57.1"))
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UnsatisfiedDependencyError, match=r"needs transformers 5 or later, not 4\."):
        torch_onnx_legacy.export_pretrained(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch._C", "_create_graph_by_tracing"),
        ("torch.nn:Module", "_slow_forward"),
        ("torch._dynamo.source", "ConstantSource"),  # Where a decomposition's other errors are passed over.
    ],
)
def test_a_private_name_that_is_gone_gives_one_line(module, name, monkeypatch):
    export(model := lambda x: torch.ops.aten.hardswish_backward(x, x), ROWS[0])  # Torch's own imports come first.
    monkeypatch.delattr(pkgutil.resolve_name(module), name)
    with pytest.raises(UnsatisfiedDependencyError, match=f"^PyTorch .* lacks a name .*{name}.* are tested.$"):
        export(model, torch.ones(11, 1, 2))
