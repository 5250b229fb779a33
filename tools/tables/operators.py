"""Writes `docs/operators.md`, and the registry's index of files, from the tables of symbolics.

`python -m tools.tables.operators` rewrites both. With `--measure` it first finds each operator's lowest opset anew,
by exporting the operator database's float32 samples, which takes a few minutes.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch_onnx_legacy
from torch_onnx_legacy.lowering import catalog, registry
from torch_onnx_legacy.options.settings import MAX_OPSET, MIN_OPSET
from torch_onnx_legacy.rewrites import table

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_MARKER = "<!-- What follows is written by `python -m tools.tables.operators`. -->\n"
# The page's headings, by the folder of `symbolics/` for ATen's operators and by namespace for the others.
_SECTIONS = {
    "nn": "Layers and losses",
    "elementwise": "Elementwise functions and casts",
    "shapes": "Shapes, views and joins",
    "indexing": "Indexing",
    "reductions": "Reductions, sorting and searching",
    "linalg": "Matrix products and linear algebra",
    "creation": "New and random tensors",
    "signal": "Fourier transforms and windows",
    "complex": "Making complex tensors",
    "complex::": "Operators that take complex tensors",
    "sparse": "Making sparse tensors",
    "sparse::": "Operators that take sparse tensors",
    "quantized": "Quantizing and fake quantization",
    "quantized_tensor::": "Operators that take quantized tensors",
    "torchao::": "`torch.ops.torchao`",
    "onnx::": "`torch.onnx.ops`",
    "quantized::": "`torch.ops.quantized`",
    "quantized_decomposed::": "`torch.ops.quantized_decomposed`",
    "torchvision::": "`torchvision.ops`",
    "transformers::": "`torch.ops.transformers`",
}


def measure() -> dict[str, int]:
    """For each operator that the database reaches, the lowest opset at which all its samples export."""
    from tools.sweeps.operator_cases import cases

    lowest: dict[str, int] = {}
    for case in cases(("float32",)):
        for function, example in case.samples(3):
            with mock.patch.object(registry, "lookup", wraps=registry.lookup) as lookup:
                if _refused(function, example, MAX_OPSET) is not None:
                    continue
            for call in lookup.call_args_list:
                lowest.setdefault(call.args[0], MIN_OPSET)
            for opset in range(MIN_OPSET, MAX_OPSET):
                if (names := _refused(function, example, opset)) is None:
                    break
                lowest.update({name: max(lowest.get(name, 0), opset + 1) for name in names})
    return {name: lowest[name] for name in catalog.operators() if name in lowest}


def _refused(function: Callable[..., Any], example: Any, opset: int) -> tuple[str, ...] | None:
    try:
        torch_onnx_legacy.export(function, example, opset_version=opset)
    except torch_onnx_legacy.ExportError as error:
        return getattr(error, "operators", ())
    return None


def _row_order(row: tuple[tuple[int, str], list[str]]) -> tuple[str, int]:
    """The rows without limits first, by opset, and the others by name."""
    (opset, limits), names = row
    return limits and names[0].lstrip("_"), opset


def render_index() -> str:
    return json.dumps({file: " ".join(names) for file, names in registry.operators_by_file().items()}, indent=0) + "\n"


def render_rule_index() -> str:
    rows = (f"{json.dumps(op_type)}: {json.dumps(files)}" for op_type, files in table.files_by_need().items())
    return "{\n" + ",\n".join(rows) + "\n}\n"


def render() -> str:
    folders = {name: file.partition(".")[0] for file, names in registry.operators_by_file().items() for name in names}
    sections: dict[str, dict[tuple[int, str], list[str]]] = {key: {} for key in _SECTIONS}
    for name in sorted(catalog.operators(), key=lambda name: ("::_" in name, name)):  # PyTorch's private names last.
        namespace, _, short = name.partition("::")
        rows = sections[folders[name] if namespace == "aten" else f"{namespace}::"]
        rows.setdefault((catalog.lowest_opset(name), catalog.limits(name).replace("|", r"\|")), []).append(short)
    lines = []
    for key, rows in sections.items():
        lines += ["", f"## {_SECTIONS[key]}", "", "| Operators | From opset | Limits and costs |", "|---|---|---|"]
        for (opset, limits), names in sorted(rows.items(), key=_row_order):
            lines.append(f"| `{'`, `'.join(names)}` | {opset} | {limits} |")
    return PAGE.read_text(encoding="utf-8").partition(_MARKER)[0] + _MARKER + "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    if parser.parse_args().measure:
        warnings.simplefilter("ignore")
        catalog.MEASURED.write_text(json.dumps(measure(), indent=0) + "\n", encoding="utf-8")
    registry.INDEX.write_text(render_index(), encoding="utf-8")
    table.INDEX.write_text(render_rule_index(), encoding="utf-8")
    PAGE.write_text(render(), encoding="utf-8")


if __name__ == "__main__":
    main()
