"""Builds a node that was written for another opset, such as one in the body of an ONNX function.

Most versions of an operator differ only in dtypes or in new options, and then the node carries over. The others need a
rule for `When.OTHER_VERSION`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.options.settings import MAX_OPSET
from torch_onnx_legacy.rewrites import rules  # noqa: F401
from torch_onnx_legacy.rewrites.table import RULES, When
from torch_onnx_legacy.tensors import attributes as attrs

# The versions at which an operator's meaning changed although its inputs and attributes did not show it.
_SILENT_CHANGES = {
    **dict.fromkeys(("GatherElements", "Scatter", "OneHot", "Compress", "ConvTranspose", "Conv"), (11,)),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool"), (11, 19, 22)),
    "Hardmax": (13,),
    "Resize": (11, 13),
    "RoiAlign": (16,),
    "GridSample": (20,),
    "GroupNormalization": (21,),
    "BatchNormalization": (7, 9, 14),
    "Dropout": (7, 10, 12),
    "DFT": (20,),
}
_NEW_CHOICES = {("mode", "wrap"): 19, ("reduction", "max"): 18, ("reduction", "min"): 18}
_CONSTANTS = {"value_float": torch.float32, "value_int": torch.int64}


def restate(g: Builder, node: NodeSpec) -> Sequence[Value]:
    """The outputs of a node as `node.opset` defines it."""
    (op_type, inputs, attributes, count), opset = node[:4], node.opset or g.opset
    if op_type == "Constant":
        ((name, value),) = attributes.items()
        return [g.constant(list(value) if isinstance(value, tuple) else value, _CONSTANTS.get(name.removesuffix("s")))]
    if op_type == "CastLike" and inputs[1].dtype is not None:
        return [g.cast(inputs[0], inputs[1].dtype)]
    if (own := schema_at(op_type, opset)) is None:
        refuse(f"Its ONNX function uses {op_type}, which opset {opset} does not have.")
    # Where this opset lacks the operator, the rules take its newest version.
    theirs, ours = own.onnx_schema, (schema_at(op_type, g.opset) or schema_at(op_type, MAX_OPSET) or own).onnx_schema
    if theirs.since_version == ours.since_version:
        return g.node(op_type, inputs, attributes, count)
    attributes = {**_defaults(theirs), **attributes}
    for rule in RULES[When.OTHER_VERSION].get(op_type, ()):
        if (results := rule.apply(g, node._replace(attributes=attributes))) is not None:
            return results
    if (kept := _same_meaning(theirs, ours, inputs, attributes)) is None:
        why = f"Its ONNX function is written for opset {opset}, where {op_type} differs from this opset's."
        refuse(why, since=opset if opset > g.opset else None)
    return g.node(op_type, inputs, kept, count)


def _defaults(schema: Any) -> dict[str, Any]:
    return {name: attrs.from_proto(x.default_value) for name, x in schema.attributes.items() if x.default_value.type}


def _same_meaning(theirs: Any, ours: Any, inputs: Sequence[Any], attributes: dict[str, Any]) -> dict[str, Any] | None:
    """The attributes for our version, if it differs only by dtypes and by options that the node does not use."""
    low, high = sorted((theirs.since_version, ours.since_version))
    changes = [version for version in _SILENT_CHANGES.get(theirs.name, ()) if low < version <= high]
    is_plain = attributes.get("auto_pad") in ("NOTSET", "VALID") and not attributes.get("ceil_mode")
    if (changes and not is_plain) or "broadcast" in theirs.attributes:
        return None
    if not ours.min_input <= len(inputs) <= ours.max_input:
        return None
    if any(attributes.get(name) == choice and low < since for (name, choice), since in _NEW_CHOICES.items()):
        return None
    defaults = _defaults(theirs)
    if any(name not in ours.attributes and value != defaults.get(name) for name, value in attributes.items()):
        return None
    kept = {name: value for name, value in attributes.items() if name in ours.attributes}
    if kept.get("axis", 0) < 0 and theirs.name != "OneHot":  # Older versions count axes only from the front.
        kept["axis"] += inputs[0].rank
    return kept
