"""Lists the operators, dtypes and versions in an ONNX model, from any exporter, that a profile rules out."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import onnx

from torch_onnx_legacy.options.targets import vocabulary
from torch_onnx_legacy.options.targets.profile import Profile

_OWN_DOMAINS = ("", "ai.onnx")
_DTYPE_NAMES = {
    code: vocabulary.DTYPE_SPELLINGS.get(name.lower(), name.lower()) for name, code in onnx.TensorProto.DataType.items()
}
_LARGEST_SIZES = 1024  # Bytes. A larger initializer holds no sizes, so inference needs only its type.


@dataclasses.dataclass(frozen=True)
class Problem:
    kind: str
    """One of "opset", "ir_version", "operator" and "dtype"."""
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

    A dtype that ONNX's inference cannot work out is not checked, and the runtime's faults are not looked for.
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
    found: dict[tuple[str, str, str], list[str]] = {}
    for node, dtypes in _typed_nodes(typed.graph, {}):
        for kind, message in dict.fromkeys(_node_problems(node, dtypes, opset or profile.max_opset, profile)):
            found.setdefault((kind, message, node.op_type), []).append(node.name or "".join(node.output[:1]))
    return problems + [Problem(*key, tuple(names)) for key, names in found.items()]


def _with_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without the weights' bytes, in which values have the types that can be inferred."""
    graph = model.graph
    kept = [
        onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        if tensor.ByteSize() > _LARGEST_SIZES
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


def _typed_nodes(graph: onnx.GraphProto, outer: Mapping[str, int]) -> Iterator[tuple[onnx.NodeProto, dict[str, int]]]:
    """Each node, those of subgraphs included, with the element types of the values that it can see."""
    dtypes = {**outer, **{tensor.name: tensor.data_type for tensor in graph.initializer}}
    for value in (*graph.input, *graph.value_info, *graph.output):
        dtypes[value.name] = value.type.tensor_type.elem_type or dtypes.get(value.name, 0)
    for node in graph.node:
        yield node, dtypes
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _typed_nodes(subgraph, dtypes)


def _node_problems(
    node: onnx.NodeProto, dtypes: Mapping[str, int], opset: int, profile: Profile
) -> Iterator[tuple[str, str]]:
    if node.domain not in _OWN_DOMAINS:
        yield "operator", f"{node.domain}::{node.op_type} is not a standard operator, so {profile.name} may lack it"
        return
    versions = [v for v in vocabulary.operator_versions().get(node.op_type, ()) if v.since_version <= opset]
    if not versions:
        yield "operator", f"{node.op_type} is not an operator of opset {opset}"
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
            if not dtypes.get(name):
                continue
            dtype = _DTYPE_NAMES.get(dtypes[name], "unknown")
            if f"tensor({vocabulary.DTYPES.get(dtype, dtype)})" not in allowed.get(variable, [variable]):
                yield "dtype", f"{node.op_type} takes no {dtype} tensors at opset {opset}"
            elif dtype in profile.lacking(node.op_type, schema.since_version, variable):
                yield "dtype", f"{profile.name} has no {dtype} kernel for {node.op_type}"


def _variables(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], names: Sequence[str]) -> list[tuple[str, str]]:
    """Each value's type variable. The last parameter may repeat."""
    return [(parameters[min(i, len(parameters) - 1)].type_str, name) for i, name in enumerate(names) if parameters]
