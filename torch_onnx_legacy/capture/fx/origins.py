"""Marks each node that `torch.export` records with the module and the line of user code that it comes from.

Export's own `nn_module_stack` and `stack_trace` are missing inside `torch.cond` and loops.
"""

import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx, nn
from torch._higher_order_ops import utils
from torch.fx.experimental import proxy_tensor

from torch_onnx_legacy.capture.fx.reader import ORIGIN, as_stack
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute
from torch_onnx_legacy.source.graph import Scope
from torch_onnx_legacy.source.location import is_users, user_location, written_stack


class Origins:
    def __init__(self, paths: Mapping[int, str], adopt: Callable[[nn.Module], None]) -> None:
        """`paths` has each module's path by its id, and `adopt` is told of a called module that it lacks."""
        self._paths, self._adopt, self._thread = paths, adopt, threading.get_ident()
        self.scope, self.stack = Scope(), ""
        """The stack is empty while Python itself runs the model's code."""
        self._written: _WrittenGraph | None = None

    def watch(self, undo: ExitStack) -> None:
        tracer: Any = proxy_tensor._ModuleStackTracer
        call_module, create_node = tracer.call_module, tracer.create_node

        def call_in_scope(own: Any, module: nn.Module, *args: Any) -> Any:
            if threading.get_ident() != self._thread:
                return call_module(own, module, *args)
            if id(module) not in self._paths:
                self._adopt(module)
            outer, self.scope = (self.scope, self._written), self.inside(self.scope, id(module))
            is_graph = isinstance(module, fx.GraphModule) and id(module) in self._paths
            self._written = _WrittenGraph(module, self.scope) if is_graph else None
            depth = len(own.module_stack)
            try:
                return call_module(own, module, *args)
            finally:
                self.scope, self._written = outer
                while len(own.module_stack) > depth:  # Torch leaves it there after an exception, such as a cut's.
                    own.module_stack.popitem()

        def create_marked(*args: Any, **kwargs: Any) -> Any:
            node = create_node(*args, **kwargs)
            if node.op == "call_function" and threading.get_ident() == self._thread:
                scope, stack = self._written.origin() if self._written and not self.stack else (self.scope, self.stack)
                node.meta["custom"] = {**node.meta.get("custom", {}), ORIGIN: (scope, stack or _users_line())}
            return node

        def replayed(original: Callable[..., Any], function: Any) -> Any:
            is_ours = isinstance(function, fx.GraphModule) and threading.get_ident() == self._thread
            return _Replay(function, self).run if is_ours else original(function)

        set_attribute(undo, tracer, "call_module", call_in_scope)
        set_attribute(undo, tracer, "create_node", create_marked)
        set_attribute(undo, tracer, "getattr", proxy_tensor.PythonKeyTracer.getattr)
        set_attribute(undo, torch.fx.config, "do_not_emit_stack_traces", True)
        replace_body(undo, utils._maybe_run_with_interpreter, replayed)

    def inside(self, outer: Scope, module_id: int) -> Scope:
        path = self._paths.get(module_id)
        return Scope(path, outer) if path and path != outer.path else outer


class _WrittenGraph:
    """One call of a graph module, whose nodes remember the modules and the lines that it was made from."""

    def __init__(self, module: Any, scope: Scope) -> None:
        self._nodes = {node.name: node for node in module.graph.nodes}
        self._scope, self._scopes = scope, dict[tuple[Scope, str], Scope]()

    def origin(self) -> tuple[Scope, str]:
        """Of the node whose generated line is running."""
        lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1)))
        text = next((linecache.getline(*x) for x in lines if x[0].startswith("<eval_with_key>")), "")
        node, scope = self._nodes.get(text.partition("=")[0].partition(":")[0].strip()), self._scope
        if node is None:
            return scope, ""
        for key, (name, _) in node.meta.get("nn_module_stack", {}).items():
            if name and (path := f"{self._scope.path}.{name}".lstrip(".")) != scope.path:
                scope = self._scopes.setdefault((scope, key), Scope(path, scope))
        return scope, _users_stack(node)


class _Replay(fx.Interpreter):
    """Runs the graph that Dynamo has made of a branch or a loop's body, whose nodes know where they come from."""

    def __init__(self, module: fx.GraphModule, origins: Origins) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._origins, self._scopes = origins, dict[tuple[Scope, str], Scope]()

    def run_node(self, node: fx.Node) -> Any:
        origins = self._origins
        outer = origins.scope, origins.stack
        for key in node.meta.get("nn_module_stack", ()):  # A module's id, and "@1" for its second call.
            if (module_id := key.partition("@")[0]).isdigit():
                inner = origins.inside(origins.scope, int(module_id))
                origins.scope = self._scopes.setdefault((origins.scope, key), inner)
        origins.stack = _users_stack(node) or origins.stack
        try:
            return super().run_node(node)
        finally:
            origins.scope, origins.stack = outer


def _users_stack(node: fx.Node) -> str:
    return stack if user_location(stack := as_stack(node.meta.get("stack_trace") or "")) else ""


def _users_line() -> str:
    """The innermost of the user's frames, as a stack."""
    frames = (written_stack([x]) for x in traceback.walk_stack(sys._getframe(1)) if is_users(x[0].f_code.co_filename))
    return next(filter(None, frames), "")
