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

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_MARKER = "<!-- What follows is written by `python -m tools.tables.operators`. -->\n"
_SECTIONS = {
    "aten": "ATen",
    "complex": "On complex tensors",
    "quantized_tensor": "On quantized tensors",
    "quantized": "`quantized::`",
    "quantized_decomposed": "`quantized_decomposed::`",
    "torchvision": "torchvision",
}
_OUR_OWN = ("assign", "put", "positions", "narrow_scatter")  # Made when writes through views are resolved.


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


def render() -> str:
    lines = []
    for namespace, title in _SECTIONS.items():
        rows: dict[tuple[int, str], list[str]] = {}
        for name in catalog.operators():
            if name.startswith(f"{namespace}::") and name.partition("::")[2] not in _OUR_OWN:
                key = catalog.lowest_opset(name), catalog.limits(name).replace("|", r"\|")
                rows.setdefault(key, []).append(f"`{name.partition('::')[2]}`")
        lines += ["", f"## {title}", "", "| Operators | From opset | Limits |", "|---|---|---|"]
        ordered = sorted(rows.items(), key=lambda row: (bool(row[0][1]), row[0][0], row[1]))
        lines += [f"| {', '.join(names)} | {opset} | {limits} |" for (opset, limits), names in ordered]
    return PAGE.read_text(encoding="utf-8").partition(_MARKER)[0] + _MARKER + "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    if parser.parse_args().measure:
        warnings.simplefilter("ignore")
        catalog.MEASURED.write_text(json.dumps(measure(), indent=0) + "\n", encoding="utf-8")
    registry.INDEX.write_text(registry.current_index(), encoding="utf-8")
    PAGE.write_text(render(), encoding="utf-8")


if __name__ == "__main__":
    main()
