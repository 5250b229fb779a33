"""PyTorch's element types and their ONNX counterparts."""

import torch

from torch_onnx_legacy import ir, releases

UINT16, UINT32, UINT64, UINT2 = map(releases.dtype, ("uint16", "uint32", "uint64", "uint2"))
E4M3_FNUZ, E5M2_FNUZ, E8M0 = map(releases.dtype, ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"))
INT4, UINT4, INT2 = map(releases.dtype, ("int4", "uint4", "int2"), (torch.bits4x2, torch.bits2x4, torch.bits1x8))
STRING, FLOAT4 = torch.bits16, torch.bits8
"""These stand in for ONNX's strings and its float4e2m1, which PyTorch does not have."""

TO_ONNX: dict[torch.dtype, ir.DataType] = {
    torch.bool: ir.DataType.BOOL,
    torch.uint8: ir.DataType.UINT8,
    torch.int8: ir.DataType.INT8,
    UINT16: ir.DataType.UINT16,
    torch.int16: ir.DataType.INT16,
    UINT32: ir.DataType.UINT32,
    torch.int32: ir.DataType.INT32,
    UINT64: ir.DataType.UINT64,
    torch.int64: ir.DataType.INT64,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float32: ir.DataType.FLOAT,
    torch.float64: ir.DataType.DOUBLE,
    STRING: ir.DataType.STRING,
    torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN,
    E4M3_FNUZ: ir.DataType.FLOAT8E4M3FNUZ,
    torch.float8_e5m2: ir.DataType.FLOAT8E5M2,
    E5M2_FNUZ: ir.DataType.FLOAT8E5M2FNUZ,
    E8M0: ir.DataType.FLOAT8E8M0,
    FLOAT4: ir.DataType.FLOAT4E2M1,
    UINT4: ir.DataType.UINT4,
    INT4: ir.DataType.INT4,
    UINT2: ir.DataType.UINT2,
    INT2: ir.DataType.INT2,
}
STORAGE_SINCE: dict[torch.dtype, int] = {
    STRING: 1,
    **dict.fromkeys((torch.float8_e4m3fn, E4M3_FNUZ, torch.float8_e5m2, E5M2_FNUZ), 19),
    **dict.fromkeys((UINT4, INT4), 21),
    FLOAT4: 23,
    E8M0: 24,
    **dict.fromkeys((UINT2, INT2), 25),
}
"""The types that a file can hold but that nothing is computed in, each with its first opset.

A tensor of one is never a constant: make it with `ValueStore.initializer`.
"""
PACKED_BITS = {UINT4: 4, INT4: 4, FLOAT4: 4, UINT2: 2, INT2: 2}
"""In memory each element has a byte, as in `int8_tensor.view(torch.int4)`. A file packs them, the low bits first."""
FROM_ONNX: dict[int, torch.dtype] = {int(code): x for x, code in TO_ONNX.items() if releases.has_dtype(x)}
HALF_PRECISION = (torch.float16, torch.bfloat16)
_PARTS = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}
NUMBER_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
"""The types that hold Python's numbers exactly."""

# By the number that TorchScript and `symbolic` functions use for each type.
SCALAR_TYPES: dict[int, torch.dtype] = dict(
    enumerate(
        releases.dtype(name)
        for name in [
            *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
            *("complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16"),
            *("quint4x2", "quint2x4", "bits1x8", "bits2x4", "bits4x2", "bits8", "bits16"),
            *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz", "uint16", "uint32", "uint64"),
        ]
    )
)
SCALAR_TYPES[44] = E8M0
MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr, releases.MKLDNN, torch.sparse_csc)
ENUM_NUMBERS: dict[object, int] = {
    **{member: number for table in (MEMORY_FORMATS, LAYOUTS) for number, member in enumerate(table)},
    **{dtype: number for number, dtype in SCALAR_TYPES.items()},
}


def dtype_name(dtype: torch.dtype) -> str:
    names = {STRING: "string", FLOAT4: "float4_e2m1", INT4: "int4", UINT4: "uint4", INT2: "int2"}
    return names.get(dtype) or str(dtype).removeprefix("torch.")


def is_plain(dtype: torch.dtype | None) -> bool:
    """Whether both PyTorch and ONNX compute in it."""
    return dtype in TO_ONNX and dtype not in STORAGE_SINCE


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch does the arithmetic inside one operator."""
    return torch.float32 if dtype in HALF_PRECISION else dtype


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """In PyTorch 2.1, `dtype.to_real()` and `to_complex()` lose a reference each time, and in the end crash."""
    return _PARTS.get(dtype, dtype)


def complex_dtype(dtype: torch.dtype) -> torch.dtype:
    return next((whole for whole, part in _PARTS.items() if dtype in (whole, part)), torch.complex64)


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest value: infinities for floating types."""
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point:
        return -float("inf"), float("inf")
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max
