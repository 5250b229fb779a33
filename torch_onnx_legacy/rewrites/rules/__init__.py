"""The rules, a file for each family of operators."""

from torch_onnx_legacy.rewrites.rules import (  # noqa: F401
    activations,
    arithmetic,
    comparisons,
    composites,
    fusions,
    grouped_queries,
    indexing,
    integer_fusions,
    layers,
    layout,
    linear_quantization,
    onnxruntime_attention,
    onnxruntime_layers,
    quantized,
    reductions,
    resizing,
    rounding,
    scattering,
    signals,
    windows,
)
