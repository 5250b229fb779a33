"""Builds a node that was written for any opset: one of another exporter's file, or of an ONNX function's body.

Most versions of an operator differ only in dtypes or in new options, and then the node carries over. The others need a
rule for `When.OTHER_VERSION`, which gets every attribute of the node's own version, defaults included.
"""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.builder import unchecked
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import Refusal, refuse
from torch_onnx_legacy.builder.schemas import schema_at
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.rewrites import table
from torch_onnx_legacy.rewrites.table import When, rules_for
from torch_onnx_legacy.tensors import attributes as attrs

# The versions at which an operator's meaning changed although its inputs and attributes need not show it.
_SILENT_CHANGES = {
    **dict.fromkeys(("Gather", "Scatter", "OneHot", "Resize", "Slice"), (11,)),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13,)),
    "PRelu": (7,),
    "Tile": (6,),
    "BatchNormalization": (7, 14),
    "Dropout": (7, 10, 12),
    "RoiAlign": (16,),
    "GridSample": (20,),
    "DFT": (20,),
    "GroupNormalization": (21,),
    "BitShift": (28,),
    **dict.fromkeys(("HammingWindow", "MeanVarianceNormalization"), (29,)),
}
_NEW_CHOICES = {
    ("mode", "wrap"): 19,
    ("coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("reduction", "max"): 18,
    ("reduction", "min"): 18,
}
_CONSTANTS = {"value_float": torch.float32, "value_int": torch.int64}
_SPELLED_OUT = ("axis", "group", "keepdims", "mode", "epsilon", "alpha", "beta")
"""Attributes that stay in the file although they have their default, since some tools know no default."""
_NEGATIVE_AXES_SINCE = 11


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """Unlike `schema_at`, a deprecated one too."""
    return releases.onnx_schema(op_type, opset)


def restate(g: Builder, node: NodeSpec) -> Sequence[Value]:
    """The outputs of a node as `node.opset` defines it, or as its rule does if ONNX has no such operator."""
    op_type, inputs, given, count = node[:4]
    if op_type == "Constant":
        ((name, value),) = given.items()
        return [g.constant(list(value) if isinstance(value, tuple) else value, _CONSTANTS.get(name.removesuffix("s")))]
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    theirs = schema_of(op_type, node.opset or g.opset)
    given = {name: value for name, value in given.items() if name != "consumed_inputs"}  # Only a hint, before opset 6.
    node = node._replace(inputs=inputs, attributes={**_defaults(theirs), **given}, opset=node.opset or g.opset)
    objection = None
    if not any(map(unchecked.is_untyped, inputs)) or _same_meaning(g, node, given) is None:
        for rule in rules_for(g, When.OTHER_VERSION, op_type):
            try:
                if (results := rule.apply(g, node)) is not None and len(results) >= count:
                    return results[:count]
            except Refusal as refusal:
                objection = refusal
    if (objection is None or g.has(op_type)) and (kept := _same_meaning(g, node, given)) is not None:
        return g.node(op_type, inputs, kept, count)
    if objection is not None:
        raise objection
    if theirs is None:
        refuse(f"{op_type} has no form in this case." if has_rule(op_type) else f"Opset {node.opset} has no {op_type}.")
    assert node.opset is not None
    why = f"It is written for opset {node.opset}, where {op_type} differs from this opset's."
    refuse(why, since=node.opset if node.opset > g.opset else None)


def has_rule(op_type: str) -> bool:
    """Whether `restate` knows an operator that is not ONNX's own, such as `com.microsoft::Gelu`."""
    return table.has_rule(When.OTHER_VERSION, op_type)


@functools.cache
def _defaults(schema: Any) -> dict[str, Any]:
    declared = schema.attributes if schema else {}
    return {name: attrs.from_proto(x.default_value) for name, x in declared.items() if x.default_value.type}


def _same_meaning(g: Builder, node: NodeSpec, given: dict[str, Any]) -> dict[str, Any] | None:
    """The attributes for our version, if it differs only by dtypes and by options that the node does not use."""
    if (theirs := schema_of(node.op_type, node.opset)) is None:
        return None
    # Where this opset lacks the operator, the rules take its newest version.
    own = schema_at(node.op_type, g.opset) or schema_at(node.op_type, onnx.defs.onnx_opset_version())
    if own is None or not (ours := own.onnx_schema).min_input <= len(node.inputs) <= ours.max_input:
        return None
    low, high = sorted((theirs.since_version, ours.since_version))
    if (
        any(low < version <= high for version in _SILENT_CHANGES.get(node.op_type, ()))
        or node.outputs > ours.max_output
    ):
        return None
    if any(given.get(name) == choice and low < since for (name, choice), since in _NEW_CHOICES.items()):
        return None
    kept = {}
    for name, value in node.attributes.items():
        if name not in ours.attributes:
            if value != _defaults(theirs).get(name):
                return None
        elif name not in _defaults(ours) or value != _defaults(ours)[name] or (name in given and name in _SPELLED_OUT):
            kept[name] = value
    if any(attribute.required and name not in kept for name, attribute in ours.attributes.items()):
        return None
    is_negative = kept.get("axis", 0) < 0 and node.op_type != "OneHot"  # Its axis is one of the result.
    if is_negative and (node.inputs[0].has_rank or g.opset < _NEGATIVE_AXES_SINCE):
        kept["axis"] += node.inputs[0].rank
    return kept
