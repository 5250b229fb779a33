"""Builds an environment with an old PyTorch, from conda-forge, and the packages that vendors' SDKs pin beside it.

Usage: python tools/install/old_pytorch.py RELEASE FOLDER

It does nothing for a release that is not listed here.
"""

import subprocess
import sys
from pathlib import Path

from runtimes import create_with_conda

# For each release: its Python and NumPy, and the wheels.
RECIPES = {
    "2.1": ("python=3.10 numpy=1.23", "onnx==1.14.1 onnxruntime==1.16.3 protobuf==3.20.3 transformers==4.46.3"),
    "2.4": ("python=3.11 numpy=1.26", "onnx==1.16.1 onnxruntime==1.19.2 protobuf==4.25.4 transformers==4.57.1"),
    "2.8": ("python=3.12 numpy=2", "onnx==1.18.0 onnxruntime==1.22.0"),
}


def main(release: str, folder: str) -> None:
    if release in RECIPES and not Path(folder, ".ready").exists():
        base, wheels = RECIPES[release]
        create_with_conda(Path(folder).resolve(), f"pytorch={release}.*=cpu*", "pip", *base.split())
        pip = [Path(folder, "bin", "python"), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *wheels.split()], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
