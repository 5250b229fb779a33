"""Everything that differs between the releases of PyTorch from 2.1 on, and of onnx from 1.14 on.

Each is chosen by what the installed release has, and no other module asks which release it runs on. The stages other
than capture also get PyTorch's private names from here.
"""

import contextlib
import functools
import importlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torch_onnx_legacy.errors import UnsatisfiedDependencyError

_EXPORT_SINCE = (2, 13)
_NEWEST_TESTED = "2.16"
_LIBRARIES = ("torch", "torchvision", "transformers")
_NO_DEFAULT: Any = object()


def find(*paths: str, default: Any = _NO_DEFAULT) -> Any:
    """The first that exists of names such as "torch.fx:Graph.find_nodes"."""
    for path in paths:
        module, _, names = path.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            return functools.reduce(getattr, names.split("."), importlib.import_module(module))
    if default is _NO_DEFAULT:
        raise lacking(paths[0].replace(":", "."))
    return default


def has_export() -> bool:
    """The private names that `capture="export"` uses are too many to look for, so this alone goes by the number."""
    return torch.__version__ >= _EXPORT_SINCE  # type: ignore[operator]


def require_export(purpose: str) -> None:
    if not has_export():
        since = ".".join(map(str, _EXPORT_SINCE))
        raise UnsatisfiedDependencyError("torch", f"{purpose} needs PyTorch {since} or later, not {torch.__version__}.")


def require_transformers(version: str) -> None:
    """Release 4 has other caches, and other options for loading."""
    if int(version.partition(".")[0]) < 5:
        problem = f"Export by name needs transformers 5 or later, not {version}."
        raise UnsatisfiedDependencyError("transformers", f"{problem} Load the model yourself, and call export().")


def lacking(name: str, library: str = "torch") -> UnsatisfiedDependencyError:
    problem = f"{sys.modules[library].__version__} lacks a name that the export needs: {name}."
    ours = f"PyTorch {problem} Releases up to {_NEWEST_TESTED} are tested."
    return UnsatisfiedDependencyError(library, ours if library == "torch" else f"{library} {problem}")


@contextlib.contextmanager
def naming_what_is_gone() -> Iterator[None]:
    """Turns our own use of a name that this release lacks into one line."""
    try:
        yield
    except Exception as raised:
        error: BaseException | None = raised
        while error is not None:
            if library := library_that_lacks(error):
                raise lacking(str(error).partition(" (")[0], library) from None
            error = error.__cause__
        raise


def library_that_lacks(error: BaseException) -> str | None:
    """None unless our own code has asked for a name that is gone. Such an error must not be passed over."""
    module = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError):
        if isinstance(owner := error.obj, (types.ModuleType, type)):
            module = owner.__module__ if isinstance(owner, type) else owner.__name__
        elif (error.name or "").startswith("_"):
            module = type(owner).__module__
    frames = (x for x, _ in traceback.walk_tb(error.__traceback__) if x.f_code.co_name != "__getattr__")
    packages = [name for x in frames if (name := x.f_globals.get("__name__", "").partition(".")[0]) != "importlib"]
    library = str(module).partition(".")[0]
    return library if library in _LIBRARIES and packages[-1:] == [__package__] else None


# Tensors and dtypes.

TensorBase: Any = find("torch._C:TensorBase", "torch._C:_TensorBase")
"""The class whose methods no patch of `torch.Tensor` replaces."""
sizes_of: Callable[[torch.Tensor], torch.Size] = TensorBase.shape.__get__
strides_of: Callable[[torch.Tensor], tuple[int, ...]] = TensorBase.stride
storage_address: Callable[[torch.Tensor], int] = find(
    "torch._C:_storage_address", default=lambda x: TensorBase.untyped_storage(x)._cdata
)


class _StorageKeys:
    """PyTorch 2.1 gives another Python object for a storage each time. These last until it has been freed."""

    def __init__(self) -> None:
        self._keys: dict[int, Any] = {}
        self._most = 0

    def __call__(self, x: torch.Tensor) -> Any:
        if (storage := TensorBase.untyped_storage(x))._cdata not in self._keys:
            if len(self._keys) > self._most:
                self.forget_freed()
            self._keys[storage._cdata] = _StorageKey(storage)
        return self._keys[storage._cdata]

    def forget_freed(self) -> None:
        self._keys = {address: key for address, key in self._keys.items() if not key.expired()}
        self._most = 2 * len(self._keys) + 64


class _StorageKey(StorageWeakRef):
    """Unlike its base class, it can be in a `WeakSet`."""


_KEYS, _SAMPLE = _StorageKeys(), torch.empty(0, device="meta")
storage_of: Callable[[torch.Tensor], Any] = (
    TensorBase.untyped_storage if _SAMPLE.untyped_storage() is _SAMPLE.untyped_storage() else _KEYS
)
"""The same object for all views of a tensor. Weak references to it die with the memory, after `forget_freed`."""
forget_freed = _KEYS.forget_freed


class _AbsentDtype(NamedTuple):
    """Stands in a table for a dtype that no tensor of this release can have."""

    name: str
    itemsize: int
    is_floating_point: bool
    is_complex: bool = False

    def __str__(self) -> str:
        return f"torch.{self.name}"


def dtype(name: str, stand_in: torch.dtype | None = None) -> torch.dtype:
    size = int(name[-2:]) // 8 if name[-2:].isdigit() else 1
    return find(f"torch:{name}", default=stand_in or _AbsentDtype(name, size, "float" in name))


def has_dtype(dtype: torch.dtype) -> bool:
    return isinstance(dtype, torch.dtype)


# Private names that have no public form, and are the same in every release.

FakeTensor: Any = find("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode: Any = find("torch._subclasses.fake_tensor:FakeTensorMode")
TorchDispatchMode: Any = find("torch.utils._python_dispatch:TorchDispatchMode")
MKLDNN: torch.layout = find("torch:_mkldnn")
has_storage: Callable[[torch.Tensor], bool] = find("torch._C:_has_storage")
without_autocast: Callable[[], Any] = find("torch._C:_DisableAutocast")
without_modes: Callable[[], Any] = find("torch._C:_DisableTorchDispatch")
tree_map: Callable[..., Any] = find("torch.utils._pytree:tree_map")
_tree_flatten = find("torch.utils._pytree:tree_flatten")


def tree_leaves(nest: Any, *is_leaf: Callable[[Any], bool]) -> list[Any]:
    return _tree_flatten(nest, *is_leaf)[0]


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def quantized(integers: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, axis: int | None) -> torch.Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, float(scale), int(zero_point))
    return torch._make_per_channel_quantized_tensor(integers, scale.double(), zero_point.long(), axis)


def uncompiled(model: Any) -> Any:
    """What `torch.compile` has wrapped, if it has."""
    is_wrapper = isinstance(model, torch.nn.Module) and type(model).__module__.startswith("torch._dynamo")
    return model._orig_mod if is_wrapper else model


# The state of a thread.


is_excluded: Callable[[Any], bool] = find("torch._C:_dispatch_tls_is_dispatch_key_excluded")


@contextlib.contextmanager
def _excluding(key: Any, excludes: bool) -> Iterator[None]:
    was_excluded = is_excluded(key)
    torch._C._dispatch_tls_set_dispatch_key_excluded(key, excludes)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, was_excluded)


excluding: Callable[[Any, bool], Any] = find("torch._C:_SetExcludeDispatchKeyGuard", default=_excluding)
"""A context in which a dispatch key is, or is not, passed over."""
TRACER = torch._C._dispatch_key_parse("Tracer")  # type: ignore[attr-defined]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Neither the tracer nor a dispatch mode sees the operators."""
    with excluding(TRACER, True), without_modes():
        yield


outside_fake_mode: Callable[[], Any] = find(
    "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "torch.fx.experimental.proxy_tensor:maybe_disable_fake_tensor_mode",
)
is_dynamo_compiling: Callable[[], bool] = find("torch.compiler:is_dynamo_compiling", "torch._utils:is_compiling")
is_exporting: Callable[[], bool] = find("torch.compiler:is_exporting", default=lambda: False)
default_device: Callable[[], torch.device] = find("torch:get_default_device", default=lambda: torch.empty(0).device)


has_autocast: Callable[[], bool] = find("torch._C:_is_any_autocast_enabled")


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each kind of device on which autocast is on."""
    if hasattr(torch, "get_autocast_dtype"):
        return {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}
    on_cpu = {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}
    return on_cpu | ({"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else {})


# What capture patches.

allows_fast_attention: Callable[[], bool] = find("torch.backends.mha:get_fastpath_enabled", default=lambda: True)


register_fake: Callable[..., Any] = find("torch.library:register_fake", default=lambda name, kernel: None)
"""Only `torch.export` needs the kernel."""


COPIES_OF_INFER_SIZE = [module for module in [torch.nn.functional] if hasattr(module, "_infer_size")]
"""Modules that import that function by name, so that its patch does not reach them."""


def transform_entries() -> list[Any]:
    """Python functions of which each of `torch.func`'s transforms calls one."""
    places = (
        ("eager_transforms:grad_increment_nesting", "eager_transforms:_wrap_tensor_for_grad"),
        ("eager_transforms:jvp_increment_nesting", "eager_transforms:_jvp_with_argnums"),
        ("vmap:vmap_increment_nesting", "vmap:_flat_vmap"),
    )
    return [find(*(f"torch._functorch.{path}" for path in paths)) for paths in places]


def default_opset() -> int:
    """What `torch.onnx.export` writes unless it is told."""
    return find("torch.onnx._constants:ONNX_DEFAULT_OPSET", default=20)


# Operators.

HAS_SAFE_SOFTMAX = hasattr(torch.ops.aten, "_safe_softmax") or has_export()
"""Whether attention gives zeros, and not NaN, to a query that may see no key."""


def is_composite(overload: Any) -> bool:
    key = torch.DispatchKey.CompositeImplicitAutograd
    return key in overload.py_kernels or torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)


def example_of(environment: Any, symbol: Any) -> Any:
    """The size that a `ShapeEnv`'s symbol had when it was made, if it had one."""
    known = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return known.get(symbol)


# ONNX.


def onnx_schema(op_type: str, opset: int, domain: str = "") -> Any:
    """None if the opset lacks the operator."""
    import onnx

    with contextlib.suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(op_type, opset, domain)
    return None


def overload_of(node_or_function: Any) -> str:
    return getattr(node_or_function, "overload", "")


def types_in(function: Any) -> Any:
    """The `value_info` of a `FunctionProto`."""
    return getattr(function, "value_info", ())


# Checkpoints.


def allowing(classes: list[Any]) -> Any:
    """A context in which `torch.load(weights_only=True)` takes these too. Before 2.6 it cannot build them."""
    is_able = hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint")
    return torch.serialization.safe_globals(classes) if is_able else contextlib.nullcontext()
