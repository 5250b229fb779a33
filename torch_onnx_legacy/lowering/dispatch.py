"""Lowers one call of a PyTorch operator: by computing it, by its symbolic, or by its decomposition."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder.dims import Dim
from torch_onnx_legacy.builder.folding import FOLD_LIMIT
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import SCALAR_TYPES, Number, Origin, Value
from torch_onnx_legacy.lowering import eager_folding, edges
from torch_onnx_legacy.lowering.compound import Complex
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.lowering.registry import Entry
from torch_onnx_legacy.source.graph import Node, Operator, Stored

# They say where and how a tensor is stored, which is the runtime's business.
_STORAGE_OPTIONS = frozenset(("layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"))
# Their results are not fixed by their arguments.
UNINITIALIZED = ("aten::empty", "aten::new_empty", "aten::resize")


Fallback = Callable[[Node, list[Any]], Sequence[Any]]


def lower_call(
    g: GraphContext, node: Node, args: list[Any], fallback: Fallback, entry: Entry | None = None
) -> Sequence[Any]:
    """The values of the node's outputs, through `entry` if that is given."""
    operator = node.operator
    entry = entry or g.entry_for(operator.name, operator.overload, args)
    result = _computed(g, node, args) if entry is None or entry.is_built_in else None
    if result is None:
        if entry is None:
            return fallback(node, _with_tensors(g, operator, args, ()))
        promoted = entry.promotion.positions if entry.promotion else (0,) if operator.name == "aten::to" else ()
        g.output_count, g.example = len(node.outputs), getattr(node.args[0], "hint", None) if node.args else None
        start = len(g.nodes)
        result = g.invoke(entry, *_arrange(entry, operator, _with_tensors(g, operator, args, promoted)))
        if type(result) is Value and result.origin > Origin.CONSTANT and entry.is_built_in:
            result = eager_folding.fold_call(g, operator, args, result, g.nodes[start:])
    results = result if isinstance(result, (list, tuple)) else [result]
    if len(results) != len(node.outputs):
        raise TypeError(f"the symbolic gave {len(results)} results for {len(node.outputs)}")
    return results


def _with_tensors(g: GraphContext, operator: Operator, args: list[Any], except_at: Sequence[int]) -> list[Any]:
    """Numbers as 0-d tensors where the schema wants a tensor, unless type promotion is about to convert them."""
    args = list(args)
    for position, is_list in _tensor_positions(operator):
        if position in except_at or position >= len(args):
            continue
        if is_list and args[position] is not None:
            args[position] = [g.tensor(item) if isinstance(item, SCALAR_TYPES) else item for item in args[position]]
        elif isinstance(args[position], SCALAR_TYPES):
            args[position] = g.tensor(args[position])
    return args


@functools.lru_cache(maxsize=4096)
def _tensor_positions(operator: Operator) -> list[tuple[int, bool]]:
    return [(position, p.type != "Tensor") for position, p in enumerate(operator.parameters) if "Tensor" in p.type]


def _arrange(entry: Entry, operator: Operator, args: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A schema's keyword-only arguments go by name where the symbolic has that name, and by position otherwise."""
    if not (keywords := _keywords(entry, operator, len(args))):
        return args, {}
    positional = [arg for position, arg in enumerate(args) if position not in keywords]
    return positional, {name: args[position] for position, name in keywords.items() if name}


@functools.lru_cache(maxsize=4096)
def _keywords(entry: Entry, operator: Operator, count: int) -> dict[int, str | None]:
    """By position, the names of the arguments that go by name; None for those that are dropped."""
    taken = (signature := inspect.signature(entry.function)).parameters
    keywords: dict[int, str | None] = {}
    for position, parameter in enumerate(operator.parameters[:count]):
        if parameter.keyword_only and parameter.name in taken:
            keywords[position] = parameter.name
        elif parameter.keyword_only and parameter.name in _STORAGE_OPTIONS:
            keywords[position] = None
    try:
        signature.bind(None, *range(count - len(keywords)), **dict.fromkeys(filter(None, keywords.values())))
    except TypeError:
        names = ", ".join(parameter.name for parameter in operator.parameters)
        refuse(f"Its symbolic takes {_plain(signature)}, which does not fit {operator.full_name}({names}).")
    return keywords


def _plain(signature: inspect.Signature) -> str:
    return f"({', '.join(signature.parameters)})"


class _NotFixed(Exception):
    pass


def _fixed(arg: Any) -> Any:
    if isinstance(arg, Value) and arg.const is not None:
        return arg.const
    if isinstance(arg, Complex):
        return torch.complex(_fixed(arg.real), _fixed(arg.imag))
    if isinstance(arg, list):
        return [_fixed(item) for item in arg]
    if isinstance(arg, torch.device):
        return torch.device("cpu")
    if arg is None or isinstance(arg, (int, float, complex, str, torch.dtype, torch.memory_format, torch.layout)):
        return arg
    raise _NotFixed


def _computed(g: GraphContext, node: Node, args: list[Any]) -> Any:
    """The result from eager PyTorch, if the export fixes all arguments."""
    operator = node.operator
    if args and (isinstance(args[0], (Dim, Number)) or (isinstance(args[0], Value) and args[0].const is None)):
        return None
    if operator.function is None or operator.is_random or operator.name.startswith(UNINITIALIZED):
        return None
    if not operator.name.startswith("aten::") or "quant" in operator.name:
        return None
    try:
        fixed = [_fixed(arg) for arg in args]
    except _NotFixed:
        return None
    limit = max(FOLD_LIMIT, sum(arg.numel() for arg in fixed if isinstance(arg, torch.Tensor)))
    if any(output.hint is not None and math.prod(output.hint.sizes) > limit for output in node.outputs):
        return None
    if not any(parameter.is_viewed for parameter in operator.parameters):
        # A constant may be stored expanded, which some of PyTorch's kernels misread, as that of `median` does.
        fixed = [arg.contiguous() if isinstance(arg, torch.Tensor) and 0 in arg.stride() else arg for arg in fixed]
    try:
        result = operator.run([*fixed])
    except (RuntimeError, TypeError):
        return None  # A number where this overload insists on a tensor, or a kernel that only the GPU has.
    tensors = result if isinstance(result, (list, tuple)) else [result]
    if not all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in tensors):
        return None
    return [edges.load(g, Stored(tensor)) for tensor in tensors]
