"""What ONNX's specification says that an operator computes: its function body, and its reference implementation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.folding import FOLD_LIMIT
from torch_onnx_legacy.builder.values import Value
from torch_onnx_legacy.importing.containers import type_of

# The builder folds the operators that exports have. With these, files also compute masks and tables from shapes.
_EVALUATED = frozenset(
    "CumSum EyeLike GatherElements GatherND MelWeightMatrix NonZero Pad ReduceProd ScatterElements ScatterND Sign Sum "
    "Trilu".split()
)


def body_of(schema: Any, node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> onnx.FunctionProto | None:
    """Some bodies depend on the node's attributes and on the types of its inputs."""
    fixed, varying = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    if not (versions := fixed or varying):
        return None
    version = max((version for version in versions if version <= opset), default=min(versions))
    if fixed:
        encoded = schema.get_function_with_opset_version(version)
    else:
        types = [type_of(x).SerializeToString() for x in inputs]
        encoded = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    if not (body := onnx.FunctionProto.FromString(encoded)).node:
        return None
    if not body.opset_import:
        body.opset_import.add(domain="", version=version)
    body.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.type)
    return body


def evaluated(g: Builder, node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[Value] | None:
    """The outputs as constants, if the inputs are."""
    if node.op_type not in _EVALUATED or any(
        x is not None and (x.const is None or x.dtype == torch.bfloat16) for x in inputs
    ):
        return None
    from onnx.reference import ReferenceEvaluator

    feeds = {name: x.const.contiguous().numpy().copy() for name, x in zip(node.input, inputs) if name}
    try:
        with np.errstate(all="ignore"):
            arrays: Any = ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)
    except Exception:  # It lacks some forms, for which the node is built as any other.
        return None
    if any(np.size(array) > FOLD_LIMIT for array in arrays):
        return None
    dtype = None if node.op_type in ("EyeLike", "MelWeightMatrix", "NonZero") else inputs[0].dtype
    return [g.constant(torch.from_numpy(np.array(array)), dtype) for array in arrays]
