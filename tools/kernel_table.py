"""Writes the table of the dtypes for which the installed ONNX Runtime has CPU kernels.

Run it from the repository's root: `python -m tools.kernel_table`.
"""

import json
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from torch_onnx_legacy.options import MAX_OPSET
from torch_onnx_legacy.tensors.dtypes import TO_ONNX

TABLE = Path(__file__).parent.parent / "torch_onnx_legacy" / "lowering" / "kernels.json"
TYPES = {f"tensor({code.name.lower()})": code.name.lower() for code in TO_ONNX.values()}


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


def main() -> None:
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(gaps)}" for name, gaps in missing_kernels().items())
    TABLE.write_text(f'{{"runtime": "ONNX Runtime {onnxruntime.__version__}", "missing": {{\n{rows}\n}}}}\n')


if __name__ == "__main__":
    main()
