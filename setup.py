"""Packaging that `pyproject.toml` cannot express.

`symbolics/` sits at the top of the repository but installs inside the package, so that a user's own
`symbolics.py` cannot shadow it.
"""

from setuptools import find_packages, setup

subjects = [f"torch_onnx_legacy.symbolics.{name}" for name in find_packages("symbolics")]
setup(
    packages=[*find_packages(include=["torch_onnx_legacy*"]), "torch_onnx_legacy.symbolics", *subjects],
    package_dir={"torch_onnx_legacy": "torch_onnx_legacy", "torch_onnx_legacy.symbolics": "symbolics"},
    package_data={
        "torch_onnx_legacy": ["py.typed"],
        "torch_onnx_legacy.builder": ["*.toml"],
        "torch_onnx_legacy.lowering": ["*.json"],
        "torch_onnx_legacy.options.targets": ["profiles/*.toml"],
        "torch_onnx_legacy.rewrites": ["*.json"],
    },
)
