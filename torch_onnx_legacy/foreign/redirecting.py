"""Sends a foreign symbolic's calls into `torch.onnx` to our own helpers.

The functions' bodies are swapped, which also reaches those who imported them by name. It lasts until the export's
lowering ends, and in any other thread the functions do what they always did.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.capture.isolation.patching import replace_body
from torch_onnx_legacy.capture.libraries.builtin_exporter import ONE_AT_A_TIME, publish, torch_module
from torch_onnx_legacy.foreign import helper_functions, opset_functions
from torch_onnx_legacy.lowering.context import GraphContext
from torch_onnx_legacy.options.settings import MIN_OPSET, TORCHS_OPSET

# These touch no graph, or do so only through functions that are redirected.
_KEPT = frozenset(
    "parse_args quantized_args _scalar _apply_params _block_list_in_opset _overload_by_arg_count "
    "_interpolate_warning".split()
)
_REDIRECTED: ContextVar[GraphContext | None] = ContextVar("redirected", default=None)


@contextlib.contextmanager
def redirected(g: GraphContext) -> Iterator[None]:
    if _REDIRECTED.get() is not g:
        g.undo.enter_context(ONE_AT_A_TIME)
        for function, replacement in _replacements().items():
            replace_body(g.undo, function, functools.partial(_choose, replacement))
        g.undo.callback(_REDIRECTED.reset, _REDIRECTED.set(g))
    with contextlib.ExitStack() as undo:
        publish(undo, g.opset, g.options.training, g.options.operator_export_type)
        yield


def _choose(replacement: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (original if _REDIRECTED.get() is None else replacement)(*args, **kwargs)


@functools.cache
def _replacements() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, function in _functions("symbolic_helper"):
        if name not in _KEPT:
            table[function] = helper_functions.HELPERS.get(name) or unsupported_call(f"symbolic_helper.{name}")
    for opset in range(MIN_OPSET, TORCHS_OPSET + 1):
        for name, function in _functions(module := f"symbolic_opset{opset}"):
            table.setdefault(function, operator_call(module, name, inspect.signature(function)))
    for name, function in _functions("jit_utils"):
        if name in ("add_op_with_blocks", "_add_op"):
            table[function] = unsupported_call(f"jit_utils.{name}")
    if (kinds := getattr(torch_module("_type_utils"), "JitScalarType", None)) is not None:
        table[kinds.from_value.__func__] = helper_functions.scalar_type_from_value
    return table


def _functions(module_name: str) -> list[tuple[str, Any]]:
    """Those that the module itself defines."""
    module = torch_module(module_name)
    members = vars(module).items() if module else ()
    return [(name, f) for name, f in members if isinstance(f, types.FunctionType) and f.__module__ == module.__name__]


def operator_call(module: str, name: str, signature: inspect.Signature | None) -> Callable[..., Any]:
    """Our form of a function in one of the `symbolic_opset` modules. It builds for the export's opset."""
    return opset_functions.replacement(name, signature) or unsupported_call(f"{module}.{name}")


def unsupported_call(name: str) -> Callable[..., NoReturn]:
    def call(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"Its symbolic calls torch.onnx.{name}, which is not supported. Build those nodes with g.op.")

    return call
