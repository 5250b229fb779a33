"""Clears the caches in which fake tensors and Dynamo would keep symbols, graphs and the model after an export."""

import linecache
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import graph_module
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import set_attribute


def forget_symbols(undo: ExitStack) -> None:
    start, keep_source, thread = ShapeEnv.__init__, graph_module._loader.cache, threading.get_ident()

    def start_for_now(environment: Any, *args: Any, **kwargs: Any) -> None:
        start(environment, *args, **kwargs)
        if threading.get_ident() == thread:
            undo.callback(_open_cycles, environment)

    def keep_source_for_now(*args: Any, **kwargs: Any) -> str:
        name = keep_source(*args, **kwargs)
        if threading.get_ident() == thread:
            undo.callback(graph_module._loader.eval_cache.pop, name, None)
            undo.callback(linecache.cache.pop, name, None)
        return name

    undo.callback(_clear_caches)
    set_attribute(undo, graph_module._loader, "cache", keep_source_for_now)
    set_attribute(undo, FakeTensorMode, "cache", {})
    set_attribute(undo, ShapeEnv, "__init__", start_for_now)


def _open_cycles(environment: Any) -> None:
    """Break a `ShapeEnv`'s reference cycles that pass through C++, where the garbage collector cannot follow."""
    vars(environment).get("fake_tensor_cache", {}).clear()
    if getattr(environment, "tracked_fakes", None):
        environment.tracked_fakes = []


def _clear_caches() -> None:
    releases.find("torch.fx.experimental.proxy_tensor:_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", default={}).clear()
    for method in vars(ShapeEnv).values():
        while method is not None and not hasattr(method, "cache_clear"):
            method = getattr(method, "__wrapped__", None)
        if method is not None:
            method.cache_clear()


def forget_compiled_code(undo: ExitStack) -> None:
    """Dynamo compiles each `torch.cond` and its like. The user's own compiled code stays."""
    from torch._dynamo import convert_frame, eval_frame

    compile_code, thread = convert_frame._compile, threading.get_ident()

    def compile_for_now(code: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            undo.callback(torch._dynamo.reset_code, code)
        return compile_code(code, *args, **kwargs)

    set_attribute(undo, eval_frame, "cached_backends", {})
    set_attribute(undo, convert_frame, "_compile", compile_for_now)
