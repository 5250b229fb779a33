"""The names of operators, dtypes and faults that a profile may use, with a suggestion for a misspelt one."""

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
TOOL_CHAINS = ("onnxruntime", "opencv", "openvino", "mnn", "ncnn", "qnn", "rknn")

# What a runtime gets wrong. A rule in `rewrites/` avoids each.
FAULTS = {
    "cast-pairs": "A Cast and the Cast back are both dropped, though the first rounds.",
    "floor-through-int32": "Floor is wrong for NaN and beyond the range of int32.",
    "sqrt-of-infinity": "Sqrt gives NaN for infinity.",
    "log-of-subnormal": "Log gives -87.3 for a number below 1.2e-38.",
    "erf-of-nan": "Erf gives 1 for NaN.",
    "extreme-of-nan": "Max and Min drop a NaN in their second operand.",
    "top-k-of-nan": "TopK leaves a row that has a NaN out of order.",
    "resize-of-images-only": "Resize interpolates only tensors of four axes.",
    "layer-norm-fusion": "A fused layer norm loses its epsilon, its axes or a bias before it.",
    "layer-norm-fusion-axes": "A normalization over other axes than the last is fused as a layer norm.",
    "bias-gelu-fusion": "GELU is fused wrongly with an Add that has its bias first.",
    "float64-matmul-fusion": "A float64 MatMul is fused into an operator that has no float64 kernel.",
    "scatter-index-count": "ScatterElements rejects more indices than its axis has places.",
    "scatter-rank": "ScatterND is taken to give a scalar if the rank of its data is not known on loading.",
    "slice-inference": "A Slice of a dynamic axis is taken to keep its size, so buffers are shared wrongly.",
    "empty-sum": "ReduceSum fails along an empty axis.",
    "no-3d-conv-transpose": "ConvTranspose takes one or two spatial axes.",
    "narrow-integer-layers": "QLinearConv takes one scale, and MatMulInteger no zero point beside int8 weights.",
    "saturating-products": "A product of 8-bit activations and int8 weights can saturate.",
    "quantized-float-operands": "Where one factor of a product is quantized, the optimizer quantizes the other.",
    "limited-broadcasting": "Elementwise operators broadcast only a number or a value per channel.",
    "clip-bounds-as-inputs": "Clip cannot take its bounds as inputs, as it must from opset 11.",
    "power-fusion": "A product or a sum with a number after Pow is moved before it.",
    "product-fusion": "An activation or a factor after a MatMul of two computed tensors is dropped.",
    "pad-pool-fusion": "A Pad before a MaxPool is taken for the pool's own padding, which no window counts.",
    "piece-fusion": "Arithmetic with a number on one piece of a tensor fails to compile, if it is joined again.",
    "single-index-gather": "Gather takes one fixed index.",
    "ignored-attributes": "Padding never counts in AveragePool, MaxPool has no dilation, and Resize is never cubic.",
    "guessed-batch-axis": "The first axis is dropped from the tensors that lead to a layer for images, and no others.",
    "shared-constants": "A constant with several users is changed in place for one, or fails to load.",
    "raw-integers": "Fusing a node fails if its shape or its pads are stored as raw bytes.",
    "spaces-in-names": "A space in a weight's name makes the converted model unreadable.",
    "integers-as-indices": "Integers can only index a table, and an index beyond its end gives the last row.",
}
WITHOUT_KERNEL = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"), 22),
    **dict.fromkeys(("Multinomial", "GlobalLpPool", "MaxRoiPool", "RoiAlign"), 22),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Optional", "OptionalGetElement", "OptionalHasElement"), 28),
}
"""The opset from which ONNX Runtime 1.32 cannot load each of these. A file without a target does not have them then."""
DEFAULT_FAULTS = frozenset({"saturating-products", "quantized-float-operands", "pad-pool-fusion"})
"""Those of today's ONNX Runtime, which an export without a target is for, and one of its release 1.22."""
NON_FINITE_FAULTS = frozenset({"sqrt-of-infinity", "erf-of-nan", "extreme-of-nan", "top-k-of-nan"})
"""Those that do not matter under `assume_finite`."""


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


def integer_attributes(op_type: str) -> set[str]:
    kinds = onnx.defs.OpSchema.AttrType.INT, onnx.defs.OpSchema.AttrType.INTS
    return {name for v in operator_versions()[op_type] for name, own in v.attributes.items() if own.type in kinds}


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
