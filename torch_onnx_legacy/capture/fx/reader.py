"""Reads an FX graph of ATen operators into a source graph."""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture import synonyms
from torch_onnx_legacy.capture.fx.example_sizes import Examples
from torch_onnx_legacy.capture.quantized import without_observing
from torch_onnx_legacy.capture.schemas import decode_enums, operator_of
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import Graph, Node, Operator, Scope, Stored, Var, hint_of, substitute

ORIGIN = "torch_onnx_legacy.origin"
"""The key of a node's scope and stack, in a graph that we have captured ourselves."""
_NUMBERS = numbers.NUMBER_OPERATORS
_NUMBER_FUNCTIONS: dict[Any, Operator] = {
    **{found.function: found for found in _NUMBERS.values()},
    **{
        releases.find(f"torch:sym_{name}", default=None): _NUMBERS[name]
        for name in ("float", "min", "max", "not", "sqrt")
    },
    torch.sym_int: _NUMBERS["trunc"],
    math.pow: _NUMBERS["pow"],
}
_SUM, _IF_ELSE = (releases.find(f"torch:sym_{name}", default=None) for name in ("sum", "ite"))
_SIZE_QUERIES = {
    "aten::sym_size": numbers.SIZE,
    "aten::sym_numel": numbers.NUMEL,
    "aten::_local_scalar_dense": numbers.ITEM,
    "aten::item": numbers.ITEM,
}
_WITHOUT_EFFECT = (
    "aten::_assert",
    "aten::_functional_assert",
    "aten::sym_constrain_range",
    "aten::_linalg_check_errors",
    "aten::_print",
    "profiler::",
    "python::_set_grad_enabled",
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def placeholders(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


class FxReader:
    def __init__(self, examples: Examples, higher_order: Mapping[str, Callable[..., Any]]) -> None:
        """`higher_order` has, by name, the functions that read operators with subgraphs, such as `cond`."""
        self._higher_order = higher_order
        self.graph = Graph()
        self.examples = examples
        self.autocasts = False
        self.scope, self.stack = Scope(), ""
        """Those of the node that is being read."""
        self._scopes: dict[tuple[Scope, str], Scope] = {}
        self._root = self.scope

    def read(self, module: torch.fx.GraphModule, args: Sequence[Any]) -> list[Any]:
        """Append the module's nodes, as if it were called on `args`. Returns its results."""
        values = dict(zip(placeholders(module), args, strict=True))

        def arg(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [arg(item) for item in value]
            return values[value] if isinstance(value, torch.fx.Node) else value

        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = self.store(Stored(found)) if isinstance(found, torch.Tensor) else found
            elif node.target is operator.getitem:
                values[node] = arg(node.args[0])[node.args[1]]
            elif node.op == "call_function":
                self._locate(node)
                kwargs = {name: arg(value) for name, value in node.kwargs.items()}
                values[node] = self._call(node.target, arg(node.args), kwargs, node.meta.get("val"))
        result = arg(next(iter(reversed(module.graph.nodes))).args[0])
        return result if isinstance(result, list) else [result]

    def store(self, stored: Stored) -> Var:
        self.graph.stored[var := Var(hint_of(stored.tensor))] = stored._replace(tensor=stored.tensor.detach())
        return var

    def append(self, called: Operator, args: list[Any], outputs: list[Var]) -> list[Var]:
        self.graph.nodes.append(Node(called, args, outputs, self.scope, self.stack))
        return outputs

    def cast(self, var: Var, dtype: torch.dtype) -> Var:
        result = Var(var.hint and var.hint._replace(dtype=dtype))
        return self.append(operator_of(torch.ops.aten.to.dtype), [var, dtype, False, False, None], [result])[0]

    def _locate(self, node: torch.fx.Node) -> None:
        if origin := node.meta.get("custom", {}).get(ORIGIN):
            self.scope, self.stack = origin
            return
        if text := node.meta.get("stack_trace"):
            self.stack = as_stack(text)
        if calls := node.meta.get("nn_module_stack"):
            self.scope = self._root
            for key, (path, _) in calls.items():  # A module's second call has another key.
                if path and path != self.scope.path:
                    self.scope = self._scopes.setdefault((self.scope, key), Scope(path, self.scope))

    def _call(self, target: Any, args: list[Any], kwargs: dict[str, Any], example: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator) and (read := self._higher_order.get(target.name())):
            return read(self, example, *args, **kwargs)
        if hasattr(type(target), "read_into"):  # An autograd Function that is kept whole.
            return target.read_into(self, args, example)
        if target is _SUM:
            return functools.reduce(functools.partial(self._compute, "add"), args[0])
        if target is _IF_ELSE and isinstance(example, torch.SymInt):
            condition, then, otherwise = args
            step = self._compute("mul", self._compute("sub", then, otherwise), condition)
            return self._compute("add", otherwise, step)
        called, args = _bind(target, args, kwargs)
        if called.name.startswith(_WITHOUT_EFFECT):
            return None
        if self.autocasts and isinstance(example, torch.Tensor):
            args = self._autocast(called, args, example.dtype)
        is_sequence = isinstance(example, (list, tuple))
        items = example if is_sequence else [] if example is None and _returns_nothing(target) else [example]
        outputs = self.append(called, args, [self.examples.var(item) for item in items])
        return outputs if is_sequence else outputs[0] if outputs else None

    def _compute(self, name: str, *operands: Any) -> Var:
        function: Any = _NUMBERS[name].function
        result = Var(number=function(*(x.number if isinstance(x, Var) else x for x in operands)))
        return self.append(_NUMBERS[name], list(operands), [result])[0]

    def _autocast(self, called: Operator, args: list[Any], dtype: torch.dtype) -> list[Any]:
        """The graph lacks the casts that autocast makes, but the result's dtype shows them."""
        if dtype not in _NARROW_FLOATS or not _is_autocast(called):
            return args

        def cast(var: Var) -> Var:
            is_other = var.hint is not None and var.hint.dtype in _NARROW_FLOATS and var.hint.dtype != dtype
            return self.cast(var, dtype) if is_other else var

        return substitute(args, cast)


def _is_autocast(called: Operator) -> bool:
    if called.name in ("aten::einsum", "aten::tensordot", "aten::bilinear"):  # They are made of such operators.
        return True
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return isinstance(called.function, torch._ops.OpOverload) and has_kernel(called.full_name, "AutocastCPU")


def _returns_nothing(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and not target._schema.returns


@functools.lru_cache(maxsize=1024)
def as_stack(traceback: str) -> str:
    return "".join(f"{file}({line}): {name}\n" for file, line, name in reversed(_FRAME.findall(traceback)))


def _bind(target: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Operator, list[Any]]:
    if target in _NUMBER_FUNCTIONS:
        return _NUMBER_FUNCTIONS[target], [arg for arg in args if arg is not None]  # As in round(x, None).
    if not isinstance(target, torch._ops.OpOverload):
        return Operator(f"{getattr(target, 'namespace', 'python')}::{getattr(target, '__name__', target)}"), args
    called = operator_of(target)
    for argument in target._schema.arguments[len(args) :]:
        args.append(kwargs.get(argument.name, argument.default_value))
    if called.name in _SIZE_QUERIES:
        return _SIZE_QUERIES[called.name], args
    return synonyms.rename(without_observing(called), decode_enums(called, args))
