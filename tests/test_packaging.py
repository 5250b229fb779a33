"""A wheel holds all that an export needs, and works outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SCRIPT = """
import sys, torch, torch_onnx_legacy
x = torch.randn(2, 3)
assert torch.equal(torch_onnx_legacy.export(torch.nn.ReLU(), x)(x), x.relu())
assert sys.modules["torch_onnx_legacy.symbolics"].__file__.startswith(sys.argv[1])
"""


def test_the_wheel_exports_beside_a_users_own_symbolics_module(tmp_path):
    source, site, project = (tmp_path / name for name in ("source", "site", "project"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    (wheel,) = (source / "dist").iterdir()
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "torch_onnx_legacy" / "py.typed").is_file()
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["torch_onnx_legacy"]
    project.mkdir()
    (project / "symbolics.py").write_text("raise ImportError('the wrong module')")
    subprocess.run(
        [sys.executable, "-c", SCRIPT, site], cwd=project, env={**os.environ, "PYTHONPATH": str(site)}, check=True
    )
