"""Build an environment for each old runtime that the tests and the kernel probe run.

Usage: python tools/install/runtimes.py [FOLDER]

Each needs an old Python, which is looked for on PATH, then in pyenv, then fetched from conda-forge.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

# For each target: its Python, and the wheels that inference needs.
RECIPES = {
    "onnxruntime-1.2": ("3.7", ["onnxruntime==1.2.0", "numpy==1.21.6"]),
    "onnxruntime-1.6": ("3.8", ["onnxruntime==1.6.0", "numpy==1.24.4"]),
    "onnxruntime-1.10": ("3.8", ["onnxruntime==1.10.0", "numpy==1.24.4"]),
    "opencv-4.5": ("3.8", ["opencv-python-headless==4.5.5.64", "numpy==1.24.4"]),
}
FOLDER = Path(os.environ.get("TORCH_ONNX_LEGACY_RUNTIMES") or Path(__file__).resolve().parents[2] / ".runtimes")


def installed_python(target: str, folder: Path = FOLDER) -> Path | None:
    """The Python that has the runtime of `target`, or None if it has not been built."""
    ready = folder / target / ".ready"
    if ready.exists() and ready.read_text().split() == RECIPES[target][1]:
        return folder / target / "bin" / "python"
    return None


def _can_make_environments(python: Path | str) -> bool:
    # A pyenv shim is on PATH even for a version that is not selected, and fails when run.
    return subprocess.run([python, "-c", "import ensurepip, venv"], capture_output=True).returncode == 0


def _find_python(version: str, folder: Path) -> Path | str:
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    if shutil.which("pyenv"):
        pyenv = Path(subprocess.run(["pyenv", "root"], capture_output=True, text=True).stdout.strip() or pyenv)
    fetched = folder / name / "bin" / name
    for candidate in [shutil.which(name), *pyenv.glob(f"versions/{version}.*/bin/{name}"), fetched]:
        if candidate and Path(candidate).exists() and _can_make_environments(candidate):
            return candidate
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        sys.exit(f"Python {version} was not found. Put {name} on PATH, or install pyenv, micromamba or conda.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", "--yes", "--prefix", folder / name, *channel, f"python={version}"], check=True)
    return fetched


def main() -> None:
    folder = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else FOLDER
    for target, (version, wheels) in RECIPES.items():
        if installed_python(target, folder) is None:
            home = folder / target
            subprocess.run([_find_python(version, folder), "-m", "venv", "--clear", home], check=True)
            pip = [home / "bin" / "python", "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
            subprocess.run([*pip, "--no-deps", "--only-binary", ":all:", *wheels], check=True)
            (home / ".ready").write_text("\n".join(wheels))
        print(f"{target}: {installed_python(target, folder)}")


if __name__ == "__main__":
    main()
