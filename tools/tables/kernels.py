"""Writes the table of the dtypes for which the installed ONNX Runtime has CPU kernels.

Run it from the repository's root: `python -m tools.tables.kernels`.
"""

import json
from pathlib import Path

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from torch_onnx_legacy.options.settings import MAX_OPSET
from torch_onnx_legacy.options.targets.vocabulary import DTYPES

TABLE = Path(__file__).parents[2] / "torch_onnx_legacy" / "builder" / "kernels.json"
TYPES = {f"tensor({spelled})": name for name, spelled in DTYPES.items()}


def missing_kernels() -> dict[str, dict[str, list[str]]]:
    """For each version of each operator, by type variable, the dtypes that the specification allows in vain."""
    kernels = [k for k in get_all_opkernel_def() if k.domain == "" and k.provider == "CPUExecutionProvider"]
    table = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        version = schema.since_version
        own = [k for k in kernels if k.op_name == schema.name and k.version_range[0] <= version <= k.version_range[1]]
        if schema.domain or version > MAX_OPSET or not own:
            continue
        gaps = {}
        for constraint in schema.type_constraints:
            present = {kind for kernel in own for kind in kernel.type_constraints.get(constraint.type_param_str, ())}
            if "tensor(float)" in present:
                present.add("tensor(float16)")  # The runtime adds the casts itself.
            absent = sorted(TYPES[kind] for kind in constraint.allowed_type_strs if kind in TYPES.keys() - present)
            if present and absent:
                gaps[constraint.type_param_str] = absent
        if gaps:
            table[f"{schema.name}-{version}"] = gaps
    return dict(sorted(table.items()))


def as_toml(table: dict[str, dict[str, list[str]]]) -> str:
    """A profile's `missing_kernels`."""
    lines = ["[missing_kernels]"]
    for name, gaps in table.items():
        lines.append(f"{name} = {{ {', '.join(f'{variable} = {json.dumps(gaps[variable])}' for variable in gaps)} }}")
    return "\n".join(lines) + "\n"


def main() -> None:
    rows = (f"{json.dumps(name)}: {json.dumps(gaps)}" for name, gaps in missing_kernels().items())
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
