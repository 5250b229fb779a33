"""Keeps a `torch.autograd.Function` that has a `symbolic` as one node under `torch.export`, which would inline it.

Its `forward` is often only a dummy, so it runs unrecorded on zeros, for the dtypes and ranks of its results. Each
of their sizes is a new symbol, which the graph reads from the symbolic's result.
"""

import functools
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._export.verifier import Verifier
from torch.autograd.function import FunctionCtx
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from torch_onnx_legacy.capture.autograd_functions import is_one_node, listed, patch_each_function
from torch_onnx_legacy.capture.fx.example_sizes import SYMBOLIC, Examples
from torch_onnx_legacy.capture.fx.export_patches import unrecorded
from torch_onnx_legacy.capture.fx.guards import Guards
from torch_onnx_legacy.capture.fx.reader import FxReader
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.graph import Frozen, FunctionCall, Node, Opaque, Var


def keep_functions(undo: ExitStack, guards: Guards, options: Options) -> None:
    thread, interpret = threading.get_ident(), AutogradFunctionVariable.call_apply

    def is_kept(owner: type) -> bool:
        return threading.get_ident() == thread and is_one_node(owner, options.keeps_functions)

    def patch(owner: Any) -> None:
        if not is_one_node(owner, options.keeps_functions):
            return
        forward = owner.forward

        @functools.wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_kept(owner) or (mode := proxy_tensor.get_proxy_mode()) is None:
                return forward(*args, **kwargs)
            if options.decompositions:
                raise _needs_a_trace(owner, "together with a decomposition_table")
            given = args[1:] if args and isinstance(args[0], FunctionCtx) else args
            return _Call(owner, given, kwargs).record(mode.tracer, guards)

        set_attribute(undo, owner, "forward", staticmethod(wrapper))

    def refuse_in_a_block(variable: Any, *args: Any) -> Any:
        if is_kept(variable.fn_cls):
            raise _needs_a_trace(variable.fn_cls, "inside torch.cond or a loop")
        return interpret(variable, *args)

    patch_each_function(undo, patch)
    set_attribute(undo, AutogradFunctionVariable, "call_apply", refuse_in_a_block)
    set_attribute(undo, Verifier, "check", lambda *_: None)  # It takes no node but torch's own operators.


def _needs_a_trace(owner: type, when: str) -> CaptureError:
    return CaptureError(
        f'torch.export cannot keep the autograd Function {owner.__name__} whole {when}. Pass capture="trace", or '
        "make it a custom operator with a symbolic."
    )


def _varies(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, *SYMBOLIC))


class _Call:
    """The target of one FX node, whose arguments are the tensors and symbolic numbers among the Function's."""

    def __init__(self, owner: Any, args: Any, kwargs: Any) -> None:
        self.__name__, self._owner = "call_autograd_function", owner
        self._leaves, self._nest = pytree.tree_flatten((args, kwargs), lambda x: not _holds_operands(x))
        self._frozen: dict[tuple[int, int, Frozen, str], None] = {}
        """The results' sizes that Python code has used: which result, its axis, how and where."""

    def __call__(self, *operands: Any) -> list[torch.Tensor]:
        return [x for x in listed(self._apply(operands)) if torch.is_tensor(x)]

    def record(self, tracer: Any, guards: Guards) -> Any:
        operands, fake_mode = list(filter(_varies, self._leaves)), torch._guards.detect_fake_mode()
        assert fake_mode is not None
        with unrecorded():
            blanks = [_blank(x) for x in operands]
            result = self._apply(blanks)
            if any(torch.is_tensor(x) and x._version for x in blanks):
                raise _needs_a_trace(self._owner, "if it writes to an argument")
        fakes: list[torch.Tensor] = []
        with proxy_tensor.disable_proxy_modes_tracing():
            for index, like in enumerate(filter(torch.is_tensor, listed(result))):
                sizes = [
                    guards.untrusted_size(fake_mode.shape_env, size, functools.partial(self._freeze, index, axis))
                    for axis, size in enumerate(like.shape)
                ]
                fakes.append(torch.empty(sizes, dtype=like.dtype, device=like.device))
        proxy = tracer.create_proxy("call_function", self, tuple(map(tracer.unwrap_proxy, operands)), {})
        proxy_tensor.track_tensor_tree(fakes, proxy, constant=None, tracer=tracer)
        results = [fakes.pop(0) if torch.is_tensor(x) else x for x in listed(result)]
        return tuple(results) if isinstance(result, tuple) else results[0]

    def read_into(self, reader: FxReader, operands: list[Any], examples: list[torch.Tensor]) -> list[Var]:
        args, kwargs = self._filled(operands)
        called = FunctionCall(f"prim::PythonOp ({self._owner.__name__})", owner=self._owner)
        outputs = [reader.examples.var(x) for x in examples]
        reader.append(called, [_argument(arg) for arg in (*args, *kwargs.values())], outputs)
        for index, axis, kind, stack in self._frozen:
            size = Var(number=reader.examples.value(examples[index].shape[axis]))
            reader.append(numbers.SIZE, [outputs[index], axis], [size])
            reader.graph.nodes.append(Node(kind.operator, [[size]], [], reader.scope, stack))
        return outputs

    def _freeze(self, index: int, axis: int, kind: Frozen, stack: str) -> None:
        self._frozen[index, axis, kind, stack] = None

    def _filled(self, operands: Any) -> Any:
        given = iter(operands)
        return pytree.tree_unflatten([next(given) if _varies(x) else x for x in self._leaves], self._nest)

    def _apply(self, operands: Any) -> Any:
        args, kwargs = self._filled(operands)
        return self._owner.apply(*args, **kwargs)


def _holds_operands(value: Any) -> bool:
    if isinstance(value, dict):
        return type(value) is dict and _holds_operands(list(value.values()))
    return isinstance(value, (list, tuple)) and any(_varies(x) or _holds_operands(x) for x in value)


def _blank(operand: Any) -> Any:
    var = Examples().var(operand)
    if var.hint is None:
        return var.number
    with torch.inference_mode(False):
        return torch.zeros(var.hint.sizes, dtype=var.hint.dtype, device=operand.device)


def _argument(arg: Any) -> Any:
    if isinstance(arg, (list, tuple)) and any(isinstance(x, Var) for x in pytree.tree_leaves(arg)):
        return [_argument(item) for item in arg]
    return arg if isinstance(arg, Var) else Opaque(arg)
