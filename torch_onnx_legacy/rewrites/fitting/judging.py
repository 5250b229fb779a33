"""Asks the target's profile about a node, and writes a node that the target objects to, provisionally."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.result_inference import output_dtype
from torch_onnx_legacy.builder.schemas import Binding
from torch_onnx_legacy.builder.shape_inference import infer_shapes
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.options.targets import forms
from torch_onnx_legacy.options.targets.profile import Profile
from torch_onnx_legacy.tensors.dtypes import dtype_name
from torch_onnx_legacy.tensors.weights import weight_of


class Verdict(NamedTuple):
    objection: str | None
    is_slow: bool = False
    """Whether an NPU would leave the node, or a Cast that only it needs, to the CPU."""


def target_of(g: Builder) -> Profile:
    assert g.options.target is not None
    return g.options.target


def is_stored(x: Value) -> bool:
    """Whether the file holds its elements."""
    return x.const is not None or weight_of(x.handle) is not None


def described(dtype: torch.dtype, shape: Sequence[Any] | None) -> forms.Tensor:
    return forms.Tensor(dtype_name(dtype), tuple(size if isinstance(size, int) else forms.LONG for size in shape or ()))


def describe(x: Value) -> forms.Tensor:
    is_small = x.const is not None and x.const.numel() <= forms.MOST_VALUES
    values = tuple(x.const.flatten().tolist()) if x.const is not None and is_small else None
    source = x.producer.inputs[0] if x.producer and x.producer.op_type == "DequantizeLinear" else x
    return described(x.dtype, x.shape if x.has_rank else None)._replace(is_fixed=is_stored(source), values=values)


def judge(g: Builder, node: NodeSpec, binding: Binding | None) -> Verdict:
    target, op_type = target_of(g), node.op_type
    if binding is None:
        return Verdict(f"ONNX has no {op_type} operator at this opset")
    if not g.options.permits(op_type):
        why = "is in avoid_ops" if op_type in g.options.avoid_ops else f"{target.name} lacks"
        return Verdict(f"It needs {op_type}, which {why}")
    dtypes = [output_dtype(binding, node, index) for index in range(node.outputs)]
    lacking = [binding.dtypes[variable] for variable in binding.gaps]
    lacking += [x for i, x in enumerate(dtypes) if x in binding.schema.ruled_out[binding.schema.output_variable(i)]]
    if lacking:
        return Verdict(f"{target.name} has no {dtype_name(lacking[0])} kernel for {op_type}")
    shapes = infer_shapes(binding.schema, node)
    if target.static_shapes and not all(shape is not None and is_static(shape) for shape in shapes):
        return Verdict(
            f"{target.name} takes only static shapes, and that of {op_type}'s result is known only at run time"
        )
    inputs = [None if x is None else describe(x) for x in node.inputs]
    use = forms.Use(op_type, g.opset, inputs, node.attributes, [*map(described, dtypes, shapes)])
    virtual = [x.handle.producer for x in node.inputs if x in g.fitting.virtual]
    objections = filter(None, (target.objection(use), *map(g.fitting.unfit.get, virtual)))
    return Verdict(next(objections, None), bool(virtual) or target.leaves_to_cpu(use))


def is_static(shape: Sequence[Any]) -> bool:
    return None not in shape and dims.is_static(shape)


def write_anyway(g: Builder, node: NodeSpec, binding: Binding | None, objection: str | None) -> Sequence[Value]:
    if binding is None:
        refuse(f"{objection}.")
    results = g.emit(node, binding)
    if objection is not None:
        g.fitting.unfit[g.nodes[-1]] = objection
    return results


def result_shapes(g: Builder, node: NodeSpec) -> list[Any]:
    binding = g.bind(node)
    assert binding is not None
    return infer_shapes(binding.schema, node)
