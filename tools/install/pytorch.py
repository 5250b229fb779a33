"""Installs a CPU build of PyTorch into this Python, unless it has one: on Linux the default brings 3 GB of CUDA."""

import importlib.util
import os
import re
import subprocess
import sys

VERSION = os.environ.get("TORCH_VERSION", "2.13.0")  # Or "newest".
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def install(*arguments: str) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.run(command, capture_output=True).returncode == 0


def newest() -> str:
    listing = subprocess.check_output([sys.executable, "-m", "pip", "index", "versions", "torch"], text=True)
    return re.findall(r"torch \(([\d.]+)", listing)[0]


def main() -> int:
    if importlib.util.find_spec("torch") is not None:
        return 0
    version = newest() if VERSION == "newest" else VERSION
    print(f"Installing torch {version}")
    cpu_build = f"torch=={version}+cpu"
    # From pip's own sources first, then from PyTorch's. macOS has only one build, without the suffix.
    if install(cpu_build) or install("--retries=1", "--extra-index-url", CPU_INDEX, cpu_build):
        return 0
    return subprocess.run([sys.executable, "-m", "pip", "install", f"torch=={version}"]).returncode


if __name__ == "__main__":
    sys.exit(main())
