"""The package needs none of PyTorch's exporters."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
import torch
import torch.onnx

def gone(*args, **kwargs):
    raise AssertionError("a removed function was called")

sys.modules["onnxscript"] = None
torch._C.Graph._export_onnx = gone
del torch.onnx.export
removed = [name for name in dir(torch._C) if name.startswith("_jit_pass_onnx")]
for name in removed:
    delattr(torch._C, name)

import torch_onnx_legacy

layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
model = lambda x: torch.hstack([layer(x), x])
program = torch_onnx_legacy.export(model, torch.randn(2, 3, 8), dynamic_axes={"x": [0, 1]})
x = torch.randn(3, 5, 8)
torch.testing.assert_close(program(x), model(x))
"""


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parent.parent)


def test_export_works_with_pytorchs_exporters_taken_away():
    run(SCRIPT)


def test_importing_the_package_does_not_import_torch():
    run("import sys, torch_onnx_legacy; assert 'torch' not in sys.modules")
