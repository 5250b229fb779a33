"""An export does not import `torch.onnx`, and still answers a model that does."""

import subprocess
import sys

SCRIPT = """
import sys, torch, torch_onnx_legacy

def model(x):
    from torch.onnx import is_in_onnx_export
    return x + 1 if is_in_onnx_export() else x - 1

finders, x = list(sys.meta_path), torch.zeros(2)
torch_onnx_legacy.export(torch.relu, x)
assert "torch.onnx" not in sys.modules
assert torch_onnx_legacy.export(model, x)(x).tolist() == [1, 1]
assert model(x).tolist() == [-1, -1] and sys.meta_path == finders
"""


def test_a_model_that_is_the_first_to_import_torch_onnx_sees_the_export():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
