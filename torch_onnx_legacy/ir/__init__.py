"""The ONNX graph in memory, and its protobuf form.

It is our own because the `onnx_ir` package imports SymPy, which takes longer than a small model's whole export.
"""

from torch_onnx_legacy.ir.graph import Attr, AttributeType, Function, Graph, Model, Node, Value, walk
from torch_onnx_legacy.ir.tensors import DataType, ProtoTensor, Tensor, numpy_dtype

__all__ = [
    "Attr",
    "AttributeType",
    "DataType",
    "Function",
    "Graph",
    "Model",
    "Node",
    "ProtoTensor",
    "Tensor",
    "Value",
    "numpy_dtype",
    "walk",
]
