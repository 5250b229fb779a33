"""Installs PyTorch into this Python, unless it has it. Prefers a CPU build: on Linux the default brings 3 GB of CUDA.

TORCH_VERSION chooses the release, and may be "newest". TORCHVISION_VERSION adds torchvision, which must be the same
kind of build. TORCH_CPU_INDEX names a mirror of PyTorch's index of CPU builds.
"""

import importlib.util
import os
import re
import subprocess
import sys

CPU_INDEX = os.environ.get("TORCH_CPU_INDEX", "https://download.pytorch.org/whl/cpu")
PIP = [sys.executable, "-m", "pip"]


def installs(*arguments: str) -> bool:
    return subprocess.run([*PIP, "install", *arguments], capture_output=True).returncode == 0


def newest() -> str:
    return re.findall(r"torch \(([\d.]+)", subprocess.check_output([*PIP, "index", "versions", "torch"], text=True))[0]


def main() -> int:
    versions = {"torch": os.environ.get("TORCH_VERSION", "2.13.0")}
    if torchvision := os.environ.get("TORCHVISION_VERSION"):
        versions["torchvision"] = torchvision
    if all(map(importlib.util.find_spec, versions)):
        return 0
    if versions["torch"] == "newest":
        versions["torch"] = newest()
    releases = [f"{name}=={version}" for name, version in versions.items()]
    print("Installing", *releases, flush=True)
    cpu_builds = [f"{release}+cpu" for release in releases]
    # From pip's own sources first, then from PyTorch's. macOS has only one build, without the suffix.
    if installs(*cpu_builds) or installs("--retries=1", "--timeout=30", "--extra-index-url", CPU_INDEX, *cpu_builds):
        return 0
    return subprocess.run([*PIP, "install", "--quiet", *releases]).returncode


if __name__ == "__main__":
    sys.exit(main())
