"""Lists what a profile rules out in any exporter's ONNX model: versions, operators, dtypes, shapes and forms."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from torch_onnx_legacy.options.targets import forms, vocabulary
from torch_onnx_legacy.options.targets.profile import Profile

_OWN_DOMAINS = ("", "ai.onnx")
_DTYPE_NAMES = {
    code: vocabulary.DTYPE_SPELLINGS.get(name.lower(), name.lower()) for name, code in onnx.TensorProto.DataType.items()
}


class _Known(NamedTuple):
    tensor: forms.Tensor
    has_rank: bool


_Tensors = Mapping[str, _Known]


@dataclasses.dataclass(frozen=True)
class Problem:
    kind: str
    """One of "opset", "ir_version", "operator", "dtype", "shape" and "form"."""
    message: str
    op_type: str | None = None
    nodes: tuple[str, ...] = ()
    """The names of the nodes that have it. A node without a name goes by its first output's."""

    def __str__(self) -> str:
        if not self.nodes:
            return self.message
        where = f"{len(self.nodes)} nodes, first" if len(self.nodes) > 1 else "node"
        return f"{self.message} ({where} {self.nodes[0]!r})"


def check_model(model: onnx.ModelProto, profile: Profile) -> list[Problem]:
    """What `profile` rules out in `model`, whose external data is not needed.

    A dtype or a rank that ONNX's inference cannot work out is not checked,
    and the runtime's faults are not looked for.
    """
    opset = next((entry.version for entry in model.opset_import if entry.domain in _OWN_DOMAINS), None)
    problems = []
    if opset is not None and not profile.min_opset <= opset <= profile.max_opset:
        limit = f"at most {profile.max_opset}" if opset > profile.max_opset else f"at least {profile.min_opset}"
        problems.append(Problem("opset", f"The model has opset {opset}, and {profile.name} takes {limit}"))
    if profile.max_ir_version is not None and model.ir_version > profile.max_ir_version:
        limit = f"{profile.name} takes at most {profile.max_ir_version}"
        problems.append(Problem("ir_version", f"The model has IR version {model.ir_version}, and {limit}"))
    typed = _with_types(model)
    for value in (*typed.graph.input, *typed.graph.output):
        if (dtype := _DTYPE_NAMES.get(value.type.tensor_type.elem_type)) in profile.missing_dtypes:
            problems.append(Problem("dtype", f"{value.name!r} is {dtype}, which {profile.name} lacks"))
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input if profile.static_shapes else ():
        if value.name not in stored and not all(
            size.HasField("dim_value") for size in value.type.tensor_type.shape.dim
        ):
            problems.append(Problem("shape", f"{value.name!r} has a dynamic axis, and {profile.name} takes none"))
    found: dict[tuple[str, str, str], list[str]] = {}
    for node, tensors in _typed_nodes(typed.graph, {}):
        own = [*_node_problems(node, tensors, opset or profile.max_opset, profile)]
        for kind, message in dict.fromkeys(own or _form_problems(node, tensors, opset or profile.max_opset, profile)):
            found.setdefault((kind, message, node.op_type), []).append(node.name or "".join(node.output[:1]))
    return problems + [Problem(*key, tuple(names)) for key, names in found.items()]


def _with_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without the weights' bytes, in which values have the types that can be inferred."""
    graph = model.graph
    kept = [
        onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        if math.prod(tensor.dims) > forms.MOST_VALUES  # It holds no sizes, so inference needs only its type.
        else tensor
        for tensor in graph.initializer
    ]
    light = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.helper.make_graph(graph.node, "graph", graph.input, graph.output, kept, value_info=graph.value_info),
    )
    try:
        return onnx.shape_inference.infer_shapes(light)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return light


def _typed_nodes(graph: onnx.GraphProto, outer: _Tensors) -> Iterator[tuple[onnx.NodeProto, _Tensors]]:
    """Each node, those of subgraphs included, with what is known of the values that it can see."""
    tensors = dict(outer)
    for value in (*graph.input, *graph.value_info, *graph.output):
        if (kind := value.type.tensor_type).elem_type:
            shape = tuple(size.dim_value if size.HasField("dim_value") else forms.LONG for size in kind.shape.dim)
            tensors[value.name] = _Known(
                forms.Tensor(_DTYPE_NAMES.get(kind.elem_type, "unknown"), shape), kind.HasField("shape")
            )
    tensors |= {tensor.name: _stored(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = _stored(node.attribute[0].t)
        if node.op_type == "DequantizeLinear" and tensors.keys() >= {*(pair := [*node.input[:1], *node.output])}:
            source, result = tensors[pair[0]], tensors[pair[-1]]
            tensors[pair[-1]] = result._replace(tensor=result.tensor._replace(is_fixed=source.tensor.is_fixed))
        yield node, tensors
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _typed_nodes(subgraph, tensors)


def _stored(tensor: onnx.TensorProto) -> _Known:
    described = forms.Tensor(_DTYPE_NAMES.get(tensor.data_type, "unknown"), tuple(tensor.dims), is_fixed=True)
    if math.prod(tensor.dims) <= forms.MOST_VALUES and not onnx.external_data_helper.uses_external_data(tensor):
        with contextlib.suppress(ValueError, TypeError, KeyError):
            described = described._replace(values=onnx.numpy_helper.to_array(tensor).ravel().tolist())
    return _Known(described, has_rank=True)


def _form_problems(node: onnx.NodeProto, tensors: _Tensors, opset: int, profile: Profile) -> list[tuple[str, str]]:
    known = [tensors.get(name) for name in (*node.input, *node.output) if name]
    if not profile.is_narrow or node.op_type == "Constant" or not all(x and x.has_rank for x in known):
        return []
    inputs = [tensors[name].tensor if name else None for name in node.input]
    outputs = [tensors[name].tensor for name in node.output if name]
    attributes = {attribute.name: forms.attribute_value(attribute) for attribute in node.attribute}
    try:
        objection = profile.objection(forms.Use(node.op_type, opset, inputs, attributes, outputs))
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
        objection = f"{node.op_type} does not have the inputs and attributes that ONNX requires"
    return [("form", objection)] if objection else []


def _node_problems(node: onnx.NodeProto, tensors: _Tensors, opset: int, profile: Profile) -> Iterator[tuple[str, str]]:
    if node.domain not in _OWN_DOMAINS:
        yield "operator", f"{node.domain}::{node.op_type} is not a standard operator, so {profile.name} may lack it"
        return
    versions = [v for v in vocabulary.operator_versions().get(node.op_type, ()) if v.since_version <= opset]
    if not versions:
        yield "operator", f"{node.op_type} is not an operator of opset {opset}"
    elif node.op_type == "Constant" and profile.forms:
        return  # Tool chains read it as an initializer.
    elif not profile.has_operator(node.op_type):
        yield "operator", f"{profile.name} has no {node.op_type} operator"
    elif node.op_type == "Constant":
        return  # Its dtype is for its users to answer for, as an initializer's is.
    elif (first := min(version.since_version for version in versions)) > profile.max_opset:
        yield "operator", f"{profile.name} has no {node.op_type} operator, which came with opset {first}"
    else:
        schema = max(versions, key=lambda version: version.since_version)
        allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
        for variable, name in (*_variables(schema.inputs, node.input), *_variables(schema.outputs, node.output)):
            if name not in tensors:
                continue
            dtype = tensors[name].tensor.dtype
            if f"tensor({vocabulary.DTYPES.get(dtype, dtype)})" not in allowed.get(variable, [variable]):
                yield "dtype", f"{node.op_type} takes no {dtype} tensors at opset {opset}"
            elif dtype in profile.lacking(node.op_type, schema.since_version, variable):
                yield "dtype", f"{profile.name} has no {dtype} kernel for {node.op_type}"


def _variables(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], names: Sequence[str]) -> list[tuple[str, str]]:
    """Each value's type variable. The last parameter may repeat."""
    return [(parameters[min(i, len(parameters) - 1)].type_str, name) for i, name in enumerate(names) if parameters]
