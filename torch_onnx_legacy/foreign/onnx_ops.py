"""`torch.onnx.ops.symbolic` and `symbolic_multi_out`, by which a model's own code asks for one ONNX node."""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import NodeSpec, Value, unwrapped
from torch_onnx_legacy.foreign.graph import ForeignGraph
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.dispatch import Fallback
from torch_onnx_legacy.rewrites.versions import restate
from torch_onnx_legacy.source.graph import Node
from torch_onnx_legacy.tensors import attributes as attrs
from torch_onnx_legacy.tensors.dtypes import FROM_ONNX, is_plain


def lower_requested(g: GraphContext, node: Node, args: list[Any], fallback: Fallback) -> Sequence[Value]:
    inputs, op_type, codes, shapes, *packed, _, _, domain, version = args
    if not node.operator.returns_list:
        codes, shapes = [codes], [shapes]
    if unknown := [code for code in codes if not is_plain(FROM_ONNX.get(code))]:
        refuse(f"It asks for the ONNX type number {unknown[0]}, which is not supported.")
    keywords, is_standard = _keywords(*packed), domain in ("", "ai.onnx")
    if is_standard and version is not None:
        results = restate(g, NodeSpec(op_type, tuple(inputs), attrs.parse(keywords), len(codes), version))
    else:
        if version is not None and g.domain_versions.setdefault(domain, version) != version:
            refuse(f"It asks for version {version} of {domain}, and the file has {g.domain_versions[domain]}.")
        name = op_type if is_standard else f"{domain}::{op_type}"
        built = unwrapped(ForeignGraph(g, node, args, fallback).op(name, *inputs, outputs=len(codes), **keywords))
        results = built if len(codes) > 1 else [built]
    return [
        g.declare(result, FROM_ONNX[code], None if result.has_rank else shape)
        for result, code, shape in zip(results, codes, shapes)
    ]


def _keywords(names: list[str], kinds: list[str], spans: list[list[int]], *pools: list[Any]) -> dict[str, Any]:
    """The operator holds all attributes' ints, floats and strings in a list each. A kind such as "fs" is a list."""
    by_letter, keywords = dict(zip("ifs", pools)), {}
    for name, kind, (start, end) in zip(names, kinds, spans):
        items = by_letter[kind[0]][start:end]
        keywords[f"{name}_{kind[0]}"] = items if len(kind) > 1 else items[0]
    return keywords
