"""`enable_fake_mode`: builds a model whose parameters take no memory."""

import contextlib
import dataclasses
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import replace_body, set_attribute
from torch_onnx_legacy.capture.libraries import transformers
from torch_onnx_legacy.pipeline.weightless import checkpoints
from torch_onnx_legacy.tensors import origins
from torch_onnx_legacy.tensors.absence import is_absent, mark_absent, on_meta

_LARGEST_REAL = 1 << 26  # Elements. A larger tensor without fixed values is taken for a parameter before it is one.


@dataclasses.dataclass
class ONNXFakeContext:
    """What `enable_fake_mode` yields."""

    fake_mode: releases.FakeTensorMode
    """Enter it to make example inputs that take no memory."""
    state_dict_paths: tuple[Any, ...] = ()
    """The checkpoints that were loaded inside, in order, for `ONNXProgram.apply_weights`."""


_CURRENT: ContextVar[ONNXFakeContext | None] = ContextVar("fake_context", default=None)


@contextlib.contextmanager
def enable_fake_mode() -> Iterator[ONNXFakeContext]:
    """Inside, modules get their parameters on the meta device, and checkpoints are noted and not read.

    Buffers stay real, since a checkpoint holds only the persistent ones. Other threads are not affected.
    """
    context = ONNXFakeContext(releases.FakeTensorMode(allow_non_fake_inputs=True))
    token = _CURRENT.set(context)
    try:
        with _PATCHES.held(), _StayOnMeta():
            yield context
    finally:
        _CURRENT.reset(token)


class _Patches:
    """They are process-wide, so the first to enter makes them and the last to leave undoes them."""

    def __init__(self) -> None:
        self._lock, self._holders, self._undo = threading.Lock(), 0, contextlib.ExitStack()
        self._replacements: dict[int, nn.Parameter] = {}
        self._opened: dict[int, Callable[[], Any]] = {}
        """By the id of an open safetensors file, what gives its meta tensors."""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._apply()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _apply(self) -> None:
        self._undo.callback(nn.modules.module.register_module_parameter_registration_hook(self._to_meta).remove)
        self._undo.callback(nn.modules.module.register_module_buffer_registration_hook(_read_buffer).remove)
        self._undo.callback(self._opened.clear)
        replace_body(self._undo, torch.load, _load)
        with contextlib.suppress(ImportError):
            import safetensors.torch

            replace_body(self._undo, safetensors.torch.load_file, _load_safetensors)
            set_attribute(self._undo, safetensors.safe_open, "__init__", lambda *args, **kw: self._open(*args, **kw))
            get_slice = safetensors.safe_open.get_slice
            set_attribute(self._undo, safetensors.safe_open, "get_slice", lambda *args: self._slice(get_slice, *args))
        transformers.avoid_hub_kernels(self._undo)
        transformers.load_in_this_thread(self._undo)

    def _open(self, file: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        self._opened.pop(id(file), None)
        if (context := _CURRENT.get()) is not None:
            _note(context, filename)
            self._opened[id(file)] = functools.cache(lambda: _unread_safetensors(context, filename))

    def _slice(self, get_slice: Callable[..., Any], file: Any, key: str) -> Any:
        real, unread = get_slice(file, key), self._opened.get(id(file))
        return real if unread is None else _Slice(real, lambda: unread()[key])

    def _to_meta(self, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if _CURRENT.get() is None or is_absent(parameter) or nn.parameter.is_lazy(parameter):
            return None
        if (key := id(parameter)) not in self._replacements:  # One that two modules share stays tied.
            self._replacements[key] = replacement = nn.Parameter(on_meta(parameter), parameter.requires_grad)
            vars(replacement).update(vars(parameter))
            weakref.finalize(parameter, self._replacements.pop, key)
        return self._replacements[key]


_PATCHES = _Patches()


def _note(context: ONNXFakeContext, source: Any) -> None:
    name = getattr(source, "name", None) if hasattr(source, "read") else source  # An open file may soon be closed.
    noted = name if isinstance(name, (str, os.PathLike)) else source
    if noted not in context.state_dict_paths:
        context.state_dict_paths += (noted,)


def _load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    if (context := _CURRENT.get()) is None:
        return original(f, *args, **kwargs)
    if not hasattr(f, "read") and checkpoints.format_of(os.fspath(f)) == "safetensors":
        return _load_safetensors(original, f)
    loaded = checkpoints.load(f if hasattr(f, "read") else os.fspath(f), map_location="meta")
    _note(context, f)
    if not hasattr(f, "read"):
        _give_origins(context, loaded, f)
    return loaded


def _load_safetensors(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
    if (context := _CURRENT.get()) is None:
        return original(filename, *args, **kwargs)
    layout = _unread_safetensors(context, filename)
    _note(context, filename)
    return layout


def _unread_safetensors(context: ONNXFakeContext, path: Any) -> dict[str, torch.Tensor]:
    _give_origins(context, layout := checkpoints.safetensors_layout(os.fspath(path)), path)
    return layout


def _give_origins(context: ONNXFakeContext, saved: Any, path: Any) -> None:
    entries = functools.cache(functools.partial(checkpoints.entries_of, os.path.abspath(path)))
    for key, tensor in checkpoints.tensors_in(saved):
        load = functools.partial(lambda key: entries()[key].load(), key)
        origins.set_origin(tensor, origins.Origin(lambda: context.state_dict_paths, load))


class _Slice:
    """For what `safe_open.get_slice` returns. In another thread it reads, since a meta tensor could not move there."""

    def __init__(self, real: Any, unread: Callable[[], torch.Tensor]) -> None:
        self._real, self._unread = real, unread
        self.get_shape, self.get_dtype = real.get_shape, real.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return (self._real if _CURRENT.get() is None else self._unread())[index]


def _read_buffer(module: nn.Module, name: str, buffer: Any) -> Any:
    """A buffer that a loader assigns stays real, like all others."""
    origin = _CURRENT.get() is not None and getattr(buffer, "is_meta", False) and origins.origin_of(buffer)
    return origin.load().clone() if origin else None


class _StayOnMeta(TorchFunctionMode):
    """Lets the code that builds and loads a model treat meta parameters as if they were real."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if func in (torch.empty, torch.rand, torch.randn):
            sizes = kwargs.get("size", first if isinstance(first, (list, tuple)) else args)
            if all(type(size) is int for size in sizes) and math.prod(sizes) > _LARGEST_REAL:
                kwargs = {**kwargs, "device": "meta"}
        elif func is torch.Tensor.copy_ and len(args) > 1 and getattr(args[1], "is_meta", False):
            if not first.is_meta:
                mark_absent(first)
            origins.copy_origin(first, args[1])
            return first
        elif isinstance(first, torch.Tensor) and first.is_meta:
            if func in (torch.Tensor.cpu, torch.Tensor.cuda):
                return first
            if func is torch.Tensor.to:
                given = (getattr(x, "dtype", x) for x in (*args[1:], *kwargs.values()))
                dtype = next((x for x in given if isinstance(x, (torch.dtype, type))), first.dtype)
                return origins.following(func, (first, dtype), {})
            if func == _SET_DATA:
                return func(first, args[1] if args[1].is_meta else on_meta(args[1]))
        return origins.following(func, args, kwargs)


_SET_DATA = vars(releases.TensorBase)["data"].__set__
