"""Makes the source graph's `Operator` from a PyTorch schema, such as `aten::relu(Tensor self) -> Tensor`."""

import functools
from typing import Any

import torch

from torch_onnx_legacy.source.graph import Operator, Parameter
from torch_onnx_legacy.tensors.dtypes import LAYOUTS, MEMORY_FORMATS, SCALAR_TYPES

_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": SCALAR_TYPES,
    "MemoryFormat": dict(enumerate(MEMORY_FORMATS)),
    "Layout": dict(enumerate(LAYOUTS)),
}


@functools.cache
def operator_for(schema_text: str) -> Operator:
    schema = torch.parse_schema(schema_text)
    function = _overload(schema.name, schema.overload_name)
    parameters = tuple(_parameter(argument) for argument in schema.arguments)
    return Operator(
        name=schema.name,
        overload=schema.overload_name,
        parameters=parameters,
        returns_list=len(schema.returns) == 1 and str(schema.returns[0].type).startswith("List"),
        function=function,
        is_random=function is not None and torch.Tag.nondeterministic_seeded in function.tags,
        functional=_functional(schema.name, parameters) if schema.is_mutable else None,
    )


def schema_of(overload: Any) -> Any:
    return overload._schema


def schemas_named(name: str) -> list[Any]:
    """Those of all overloads of an operator such as "aten::add"."""
    return torch._C._jit_get_schemas_for_operator(name)


def operator_of(overload: Any) -> Operator:
    """The operator behind an overload such as `torch.ops.aten.add.Tensor`."""
    return operator_for(str(schema_of(overload)))


def operator_of_node(node: Any) -> Operator:
    """The operator that a TorchScript node calls. It has only a name if the schema is unknown or variadic."""
    schema = _schema_text(node)
    return Operator(node.kind()) if schema == "(no schema)" or "..." in schema else operator_for(schema)


def _schema_text(node: Any) -> str:
    """A TorchScript node's schema. TorchScript finds none where a bool stands for a Scalar, as in `x.fill_(True)`."""
    if (text := node.schema()) != "(no schema)":
        return text
    given = [value.type() for value in node.inputs()]
    for schema in schemas_named(node.kind()) if "bool" in map(str, given) else ():
        wanted = [argument.type for argument in schema.arguments]
        if len(wanted) == len(given) and all(map(_accepts, wanted, given)):
            return str(schema)
    return text


def _accepts(wanted: Any, given: Any) -> bool:
    return given.isSubtypeOf(wanted) or (str(given) == "bool" and str(wanted) in ("number", "Optional[number]"))


def decode_enums(operator: Operator, args: list[Any]) -> list[Any]:
    """TorchScript passes dtypes, layouts and memory formats by number."""
    for position, table in _enum_positions(operator):
        if type(args[position]) is int:
            args[position] = table.get(args[position], args[position])
    return args


@functools.cache
def _enum_positions(operator: Operator) -> list[tuple[int, dict[int, Any]]]:
    return [(position, _ENUMS[p.type]) for position, p in enumerate(operator.parameters) if p.type in _ENUMS]


def _parameter(argument: Any) -> Parameter:
    kind = str(argument.real_type)
    if kind.startswith("Optional["):
        kind = kind[len("Optional[") : -1]
    alias = argument.alias_info
    return Parameter(argument.name, kind, argument.kwarg_only, alias is not None, bool(alias and alias.is_write))


def _packet(name: str) -> Any:
    namespace, _, short = name.partition("::")
    return getattr(getattr(torch.ops, namespace), short, None)


def _overload(name: str, overload: str) -> Any:
    return getattr(_packet(name), overload or "default", None)


def _functional(name: str, parameters: tuple[Parameter, ...]) -> Operator | None:
    """The out-of-place form of an operator that writes: `add` for `add_` and for `add.out`."""
    kept = [p for p in parameters if not (p.is_written and p.keyword_only)]
    if len(kept) < len(parameters):
        candidates = [name]
    elif any(p.is_written for p in parameters[1:]) or not name.endswith("_"):
        return None
    elif "::__i" in name:
        candidates = [name.replace("::__i", "::__")]
    else:
        candidates = [f"{name}functional", name[:-1]]
    wanted = [p.type for p in kept]
    longer = None
    for candidate in candidates:
        for schema in schemas_named(candidate):
            types = [_parameter(argument).type for argument in schema.arguments]
            if schema.is_mutable or types[: len(wanted)] != wanted:
                continue
            if len(types) == len(wanted):
                return operator_for(str(schema))
            if longer is None and all(argument.kwarg_only for argument in schema.arguments[len(wanted) :]):
                longer = operator_for(str(schema))  # A factory's `out=` form lacks `dtype` and `device`.
    return longer
