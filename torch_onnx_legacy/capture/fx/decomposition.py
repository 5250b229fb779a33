"""Traces PyTorch's own decomposition of an operator, with symbolic sizes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.fx.example_sizes import Examples
from torch_onnx_legacy.capture.fx.higher_order_ops import READERS
from torch_onnx_legacy.capture.fx.reader import FxReader, placeholders
from torch_onnx_legacy.capture.fx.silencing import silence
from torch_onnx_legacy.capture.isolation.patching import ONE_AT_A_TIME
from torch_onnx_legacy.source.dead_code import remove_dead_code
from torch_onnx_legacy.source.decomposition import FreeInt, FreeTensor, NeedsStaticSizes
from torch_onnx_legacy.source.graph import Graph, Operator
from torch_onnx_legacy.source.mutation import resolve_mutation

_UNLIKELY_SIZES = (23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)


def decompose(operator: Operator, args: tuple[Any, ...]) -> Graph | None:
    # The text is part of the key because 1, 1.0 and True are equal, and promote differently.
    outcome = _decompose(operator, args, repr(args), torch.get_default_dtype())
    if isinstance(outcome, set):
        raise NeedsStaticSizes(outcome)
    return outcome


@functools.lru_cache(maxsize=512)
def _decompose(operator: Operator, args: tuple[Any, ...], *_: Any) -> Graph | set[int] | None:
    from torch_onnx_legacy.capture.fx.cache_cleanup import forget_symbols

    if (definition := _definition(operator.function)) is None:
        return None
    call = dataclasses.replace(operator, function=definition).run
    free = {size.number: size.example for size in _free_ints(args)}
    # Sizes that all differ keep the definition off its shortcuts. Where it needs some to be equal, it then raises.
    attempts = [(dict(zip(free, _UNLIKELY_SIZES)), False), ({n: max(size, 2) for n, size in free.items()}, True)]
    outcome: set[int] | None = None
    for sizes, may_equate in attempts[: 1 + bool(free)]:
        try:
            with ONE_AT_A_TIME, torch._C._EnableTorchFunction(), contextlib.ExitStack() as undo:
                silence(undo)
                warnings.simplefilter("ignore")  # Until `undo` closes. The user has not called this code.
                forget_symbols(undo)
                graph, constrained = _trace(call, args, sizes, may_equate, operator.name.startswith("onnx::"))
        except Exception as error:
            if releases.library_that_lacks(error):
                raise
            outcome = outcome or set(free) or None  # As when it reads values, or has no kernel for symbolic sizes.
            continue
        if not constrained:
            resolve_mutation(graph)
            remove_dead_code(graph)
            return graph
        outcome = constrained
    return outcome


def _definition(overload: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    if not isinstance(overload, torch._ops.OpOverload):
        return None
    if overload.namespace == "onnx":  # The operators of `torch.onnx.ops`, which a model itself calls.
        return torch.onnx.ops.aten_decompositions().get(overload)
    if overload in decomposition_table:
        return decomposition_table[overload]
    return overload.decompose if releases.is_composite(overload) else None


@functools.cache
def primitives_as_aten() -> dict[Any, Callable[..., Any]]:
    """Many definitions end in PyTorch's primitives, each of which knows its ATen form."""
    import torch._prims

    found = (getattr(torch._prims, name) for name in dir(torch._prims))
    return {primitive: primitive.impl_aten for primitive in found if hasattr(primitive, "impl_aten")}


def _free_ints(arg: Any) -> Iterator[FreeInt]:
    if isinstance(arg, FreeInt):
        yield arg
    elif isinstance(arg, (tuple, FreeTensor)):
        for item in arg.shape if isinstance(arg, FreeTensor) else arg:
            yield from _free_ints(item)


def _filled(arg: Any, fill: Callable[[Any], Any]) -> Any:
    if isinstance(arg, tuple):
        return [_filled(item, fill) for item in arg]
    return fill(arg) if isinstance(arg, (FreeInt, FreeTensor)) else arg


def _trace(
    call: Callable[[Any], Any], args: tuple[Any, ...], sizes: dict[int, int], may_equate: bool, is_coarse: bool
) -> tuple[Graph, set[int]]:
    """The graph, and the free integers on which it sets conditions. A coarse one keeps composite operators whole."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    environment = ShapeEnv(duck_shape=False)
    symbols = {
        n: environment.create_symbol(size, ConstantSource(f"size{n}"), DimDynamic.DYNAMIC) for n, size in sizes.items()
    }
    ints = {n: environment.create_symintnode(symbol, hint=sizes[n]) for n, symbol in symbols.items()}
    inputs: list[Any] = []

    def add_input(arg: FreeInt | FreeTensor) -> None:
        if isinstance(arg, FreeInt):
            inputs.append(ints[arg.number])
        else:
            inputs.append(torch.empty(_filled(arg.shape, lambda size: ints[size.number]), dtype=arg.dtype))

    def function(*flat: Any) -> Any:
        given = iter(flat)
        return call(_filled(args, lambda _: next(given)))

    with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True), enable_python_dispatcher():
        _filled(args, add_input)
        module = make_fx(function, primitives_as_aten(), pre_dispatch=is_coarse)(*inputs)
    conditions = [guard.expr for guard in environment.guards if not _is_harmless(guard.expr, may_equate)]
    constrained = {n for n, symbol in symbols.items() if any(symbol in c.free_symbols for c in conditions)}
    return _read(module), constrained


def _is_harmless(condition: Any, may_equate: bool) -> bool:
    """A general path holds also where a special one would have been taken, and sizes that must agree do."""
    import sympy

    kind = type(condition).__name__
    if kind == "Equality":
        return may_equate and all(side.is_Symbol for side in condition.args)
    if kind != "Unequality" or any("Mod" in type(part).__name__ for part in condition.atoms(sympy.Function)):
        return False
    return all(side in (0, 1) or not side.is_number for side in condition.args)


def _read(module: torch.fx.GraphModule) -> Graph:
    reader = FxReader(Examples(), READERS)
    graph = reader.graph
    graph.inputs = [reader.examples.var(node.meta.get("val")) for node in placeholders(module)]
    graph.outputs = reader.read(module, graph.inputs)
    return graph
