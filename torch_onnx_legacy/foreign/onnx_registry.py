"""`OnnxRegistry`: lists the built-in symbolics, and holds additions that apply only to an export that is given it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from torch_onnx_legacy.capture.synonyms import usual_name
from torch_onnx_legacy.errors import InvalidArgumentError, InvalidExportOptionsError
from torch_onnx_legacy.foreign.function_protos import OnnxFunction
from torch_onnx_legacy.foreign.registrations import Registered
from torch_onnx_legacy.lowering import compound, registry
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.dispatch import Fallback, lower_call
from torch_onnx_legacy.options.settings import DEFAULT_OPSET, checked_opset
from torch_onnx_legacy.source.graph import Node, Operator


def checked_version(opset: Any) -> int:
    try:
        return checked_opset(opset)
    except InvalidArgumentError as error:
        raise InvalidExportOptionsError(*error.args) from None


@dataclasses.dataclass(frozen=True)
class Registration:
    onnx_function: Any
    """As it was registered."""
    op_full_name: str
    is_custom: bool = True
    is_complex: bool = False
    body: OnnxFunction | None = dataclasses.field(default=None, repr=False, compare=False)


class OnnxRegistry:
    def __init__(self, opset_version: int | None = None) -> None:
        self._opset = None if opset_version is None else checked_version(opset_version)
        self._own: dict[str, list[Registration]] = {}

    @property
    def opset_version(self) -> int:
        """The opset whose symbolics the queries see, and at which an export writes unless it is given another."""
        return self._opset or DEFAULT_OPSET

    def register_op(
        self, function: Any, namespace: str, op_name: str, overload: str | None = None, is_complex: bool = False
    ) -> None:
        """Export `namespace::op_name` through `function`. A later registration wins, and so does one for an overload.

        Args:
            function: A symbolic, an `onnx.FunctionProto`, or an object with `to_function_proto()`.
            namespace: Such as "aten".
            op_name: Such as "add".
            overload: Such as "Tensor" or "default". With None, all of them.
            is_complex: With True it is for calls on complex tensors, and otherwise for all others.
        """
        name = _name(namespace, op_name, overload)
        is_onnx = isinstance(function, onnx.FunctionProto) or hasattr(function, "to_function_proto")
        if not is_onnx and not callable(function):
            raise InvalidArgumentError(
                f"The function for {name} must be a symbolic, a FunctionProto or an object with to_function_proto(), "
                f"not {function!r}."
            )
        body = OnnxFunction(function) if is_onnx else None
        self._own.setdefault(name, []).append(Registration(function, name, True, bool(is_complex), body))

    def get_op_functions(self, namespace: str, op_name: str, overload: str | None = None) -> list[Registration] | None:
        """The package's own symbolics for the operator, and then yours. None if there are none."""
        name = _name(namespace, op_name, overload)
        operator = name.partition(".")[0]
        others = [key for key in (*registry.names(), *self._own) if overload is None and key.startswith(f"{operator}.")]
        keys = dict.fromkeys([operator, name, *others])
        found: dict[Any, Registration] = {}
        for key in keys if overload is None else [name]:
            if (entry := registry.lookup(operator, key.partition(".")[2], self.opset_version)) is not None:
                found.setdefault(entry.function, Registration(entry.function, key, not entry.is_built_in))
        if (function := Registered().function_for(name, self.opset_version)) is not None:
            found[function] = Registration(function, name)
        return [*found.values(), *(own for key in keys for own in self._own.get(key, ()))] or None

    def is_registered_op(self, namespace: str, op_name: str, overload: str | None = None) -> bool:
        """Whether the operator has a symbolic. One without may still export, through PyTorch's decomposition."""
        return self.get_op_functions(namespace, op_name, overload) is not None

    def opset_for(self, asked: Any) -> int | None:
        """The opset of an export that has this registry and was asked for `asked`. None leaves it to the export."""
        if asked is not None and self._opset not in (None, checked_version(asked)):
            raise InvalidExportOptionsError(f"opset_version is {asked}, but the registry is for opset {self._opset}.")
        return self._opset if asked is None else checked_version(asked)


class WithRegistry(Registered):
    """The symbolics of an export that has been given a registry, as they are when it starts."""

    def __init__(self, given: OnnxRegistry) -> None:
        if not isinstance(given, OnnxRegistry):
            raise InvalidArgumentError(f"onnx_registry must be an OnnxRegistry, not {given!r}.")
        super().__init__()
        self._private = {name: list(registrations) for name, registrations in given._own.items()}

    def find(self, operator: Operator, opset: int) -> Callable[..., Any] | None:
        keys = operator.name, f"{operator.name}.{operator.overload or 'default'}"
        candidates = [registration for key in keys for registration in self._private.get(key, ())]
        otherwise = super().find(operator, opset)
        return functools.partial(_lower, candidates, otherwise or lower_call) if candidates else otherwise


def _lower(
    candidates: list[Registration], otherwise: Any, g: GraphContext, node: Node, args: list[Any], fallback: Fallback
) -> Sequence[Any]:
    is_complex = compound.kind_of(args) == compound.COMPLEX
    if (chosen := next((x for x in reversed(candidates) if x.is_complex == is_complex), None)) is None:
        return otherwise(g, node, args, fallback)
    own = g.entry_for(node.operator.name, node.operator.overload, args)
    promotion = own.promotion if own else None
    if chosen.body is not None:
        return chosen.body.lower(g, node, args, promotion)
    return lower_call(g, node, args, fallback, registry.Entry(chosen.onnx_function, g.opset, promotion, False))


def _name(namespace: Any, op_name: Any, overload: Any) -> str:
    for what, part in (("namespace", namespace), ("op_name", op_name), ("overload", overload or "default")):
        if not isinstance(part, str) or not re.fullmatch(r"[^\W\d]\w*", part):
            raise InvalidArgumentError(f"{what} must be a plain name, as in ('aten', 'add', 'Tensor'), not {part!r}.")
    name = usual_name(f"{namespace}::{op_name}")
    return name if overload is None else f"{name}.{overload or 'default'}"
