"""Build an environment for each runtime and tool chain that the tests and the probes run.

Usage: python tools/install/runtimes.py [TARGET ...]

The default is the old ONNX Runtime releases and the tool chains that are quick to install, and "all" adds the others.
An old Python is looked for on PATH, then in pyenv, then fetched from conda-forge.
"""

from __future__ import annotations

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

_RKNN = "protobuf==4.25.4 onnx==1.16.1 onnxruntime==1.19.2 numpy==1.26.4 opencv-python-headless<4.12 setuptools<80"
# For each target: its Python if not this one, the wheels that need no others, and those that come with what they need.
RECIPES = {
    "onnxruntime-1.2": ("3.7", "onnxruntime==1.2.0 numpy==1.21.6", ""),
    "onnxruntime-1.6": ("3.8", "onnxruntime==1.6.0 numpy==1.24.4", ""),
    "onnxruntime-1.10": ("3.8", "onnxruntime==1.10.0 numpy==1.24.4", ""),
    "opencv-4.5": ("3.8", "opencv-python-headless==4.5.5.64 numpy==1.24.4", ""),
    "opencv-4.14": ("", "opencv-python-headless==4.14.0.94 numpy", ""),
    "mnn-3.6": ("", "MNN==3.6.1 numpy", ""),
    "ncnn-2026.10": ("", "pnnx==20261020 ncnn==1.0.20261020 numpy", ""),
    "openvino-2021.4": ("3.8", "", "openvino==2021.4.2"),
    "qnn-2.7": ("", "", "onnxruntime-qnn==2.7.0"),
    "rknn-2.5": ("", "rknn-toolkit2==2.5.0", f"{_RKNN} psutil ruamel.yaml scipy tqdm fast-histogram"),
}
ONNX_RUNTIMES = [target for target in RECIPES if target.startswith("onnxruntime")]
TOOL_CHAINS = [target for target in RECIPES if target not in ONNX_RUNTIMES]
QUICK = [target for target in RECIPES if not target.startswith(("openvino", "qnn", "rknn"))]
FOLDER = Path(os.environ.get("TORCH_ONNX_LEGACY_RUNTIMES") or Path(__file__).resolve().parents[2] / ".runtimes")


def installed_python(target: str) -> Path | None:
    """The Python that has the runtime of `target`, or None if it has not been built."""
    ready = FOLDER / target / ".ready"
    if ready.exists() and ready.read_text().split() == " ".join(RECIPES[target][1:]).split():
        return FOLDER / target / "bin" / "python"
    return None


def _can_make_environments(python: Path | str) -> bool:
    # A pyenv shim is on PATH even for a version that is not selected, and fails when run.
    return subprocess.run([python, "-c", "import ensurepip, venv"], capture_output=True).returncode == 0


def create_with_conda(folder: Path, *packages: str) -> None:
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        sys.exit(f"This needs {' '.join(packages)} from conda-forge. Install micromamba or conda.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", "--yes", "--quiet", "--prefix", folder, *channel, *packages], check=True)


def _find_python(version: str) -> Path | str:
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    if shutil.which("pyenv"):
        pyenv = Path(subprocess.run(["pyenv", "root"], capture_output=True, text=True).stdout.strip() or pyenv)
    fetched = FOLDER / name / "bin" / name
    for candidate in [shutil.which(name), *pyenv.glob(f"versions/{version}.*/bin/{name}"), fetched]:
        if candidate and Path(candidate).exists() and _can_make_environments(candidate):
            return candidate
    create_with_conda(FOLDER / name, f"python={version}")
    return fetched


def _install(target: str) -> None:
    (version, alone, whole), home = RECIPES[target], FOLDER / target
    python = _find_python(version) if version else sys.executable
    subprocess.run([python, "-m", "venv", "--clear", home], check=True)
    pip = [home / "bin" / "python", "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
    for wheels, flags in ((whole, []), (alone, ["--no-deps"])):
        if wheels:
            subprocess.run([*pip, "--only-binary", ":all:", *flags, *wheels.split()], check=True)
    if target.startswith("openvino"):  # It links to libpython.
        for library in Path(os.path.realpath(home / "bin" / "python")).parents[1].glob("lib/libpython*"):
            (home / "lib" / library.name).symlink_to(library)
    if target.startswith("rknn"):  # It imports torch, which it gets from the Python that runs this.
        (next(home.glob("lib/*/site-packages")) / "torch.pth").write_text(site.getsitepackages()[0])
    (home / ".ready").write_text(f"{alone} {whole}")


def main() -> None:
    for target in RECIPES if sys.argv[1:] == ["all"] else sys.argv[1:] or QUICK:
        if installed_python(target) is None:
            _install(target)
        print(f"{target}: {installed_python(target)}")


if __name__ == "__main__":
    main()
