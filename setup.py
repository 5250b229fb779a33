"""Packaging that `pyproject.toml` cannot express.

`symbolics/` sits at the top of the repository but installs inside the package, so that a user's own
`symbolics.py` cannot shadow it.
"""

import compileall

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildPy(build_py):
    """pip compiles what it installs, but not an editable install. Where Python may not write bytecode, as in many
    containers, each process would then compile the package anew, which adds a half to a small export."""

    def run(self) -> None:
        super().run()
        for folder in ("torch_onnx_legacy", "symbolics") if self.editable_mode else ():
            compileall.compile_dir(folder, quiet=1)


subjects = [f"torch_onnx_legacy.symbolics.{name}" for name in find_packages("symbolics")]
setup(
    cmdclass={"build_py": BuildPy},
    packages=[*find_packages(include=["torch_onnx_legacy*"]), "torch_onnx_legacy.symbolics", *subjects],
    package_dir={"torch_onnx_legacy": "torch_onnx_legacy", "torch_onnx_legacy.symbolics": "symbolics"},
    package_data={
        "torch_onnx_legacy": ["py.typed"],
        "torch_onnx_legacy.builder": ["*.json"],
        "torch_onnx_legacy.lowering": ["*.json"],
        "torch_onnx_legacy.options.targets": ["profiles/*.toml"],
        "torch_onnx_legacy.rewrites": ["*.json"],
    },
)
