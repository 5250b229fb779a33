"""The names that a profile may use, and the nearest one to a name that is not among them."""

import difflib
import functools
from collections.abc import Iterable, Mapping

import onnx

# For each dtype, its name in ONNX's schemas.
DTYPES = {
    **{name: name for name in "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16".split()},
    "float32": "float",
    "float64": "double",
}
DTYPE_SPELLINGS = {**{name: name for name in DTYPES}, "float": "float32", "double": "float64", "half": "float16"}

# What a runtime gets wrong. `lowering/runtime_faults.py` steers round each.
FAULTS: dict[str, str] = {}


@functools.cache
def operator_versions() -> dict[str, list[onnx.defs.OpSchema]]:
    """Every version of each of ONNX's own operators."""
    versions: dict[str, list[onnx.defs.OpSchema]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            versions.setdefault(schema.name, []).append(schema)
    return versions


@functools.cache
def operator_spellings() -> dict[str, str]:
    return spellings(operator_versions())


def data_variable(schema: onnx.defs.OpSchema) -> str:
    """The type variable of what the operator works on, as against its indices, sizes or condition."""
    variables = [parameter.type_str for parameter in (*schema.inputs, *schema.outputs)]
    return "T" if "T" in variables else variables[-1 if schema.name == "ConstantOfShape" else 0]


def spellings(names: Iterable[str]) -> dict[str, str]:
    return {name.lower(): name for name in names}


def resolve(word: str, known: Mapping[str, str], kind: str) -> str:
    """The name that `word` spells in any letter case. Otherwise a LookupError, which suggests the nearest."""
    plain = word.strip().lower()
    if plain in known:
        return known[plain]
    nearest = difflib.get_close_matches(plain, known, n=1, cutoff=0)
    hint = f" The nearest valid name is {known[nearest[0]]!r}." if nearest else ""
    raise LookupError(f"unknown {kind} {word!r}.{hint}")
