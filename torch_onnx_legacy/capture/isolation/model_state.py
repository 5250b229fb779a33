"""Finds a model's modules and tensors, sets its training mode, and afterwards restores the attributes it changed."""

import collections
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from torch_onnx_legacy.capture import quantized
from torch_onnx_legacy.capture.isolation.script_state import ScriptState, is_scripted
from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.options.settings import TrainingMode
from torch_onnx_legacy.source.graph import Stored
from torch_onnx_legacy.tensors.dtypes import is_plain

_CONTAINERS = (list, dict, set, collections.deque)
_TABLES = frozenset((dict, collections.OrderedDict, set))
_ATOMS = frozenset((bool, int, float, str, bytes, type(None)))


class Around:
    """A function of ours that calls a model, and so has that model's modules and tensors."""

    def __init__(self, model: Any, further: Iterable[nn.Module] = ()) -> None:
        self.__wrapped__ = model
        self.further = list(further)
        """Modules that the model reaches only by calling them."""


def innermost(model: Any) -> Any:
    return innermost(model.__wrapped__) if isinstance(model, Around) else model


class ModelState:
    """Serves one run after another. For as long as they change nothing, the model is searched only once."""

    def __init__(self, training: TrainingMode) -> None:
        self._training = training
        self._forget()

    def _forget(self) -> None:
        self.paths: dict[int, str] = {}
        """The dotted name of each module, by its id."""
        self.scripts = ScriptState()
        self._seen: dict[int, Any] = {}
        self._contents: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []  # A module has a dozen tables for hooks.
        self._gradients: list[tuple[torch.Tensor, bool, torch.Tensor | None]] = []
        self._named_roots: set[str] = set()
        self._has_set_mode = False
        self._adopted: tuple[list[Any], list[Stored]] | None = None  # If the model is all that has been taken in.

    def adopt_model(self, model: Any) -> list[Stored]:
        """Take in a module, or the modules and tensors that a function refers to. Returns their tensors."""
        if isinstance(inner := innermost(model), torch.ScriptMethod):
            model = torch.jit._recursive.wrap_cpp_module(inner.owner)
        roots, found = list(references(model)), []
        values = [value for _, value in roots]
        if self._adopted is not None:
            if same_objects(values, self._adopted[0]):
                self._gradients = [(x, x.requires_grad, x.grad) for x, _, _ in self._gradients]
                return self._adopted[1]
            self._forget()
        for name, value in roots:
            if isinstance(value, nn.Module):
                found += self.adopt(value, name)
            elif isinstance(value, torch.Tensor) and self._is_new(value):
                found.append(Stored(value, name, isinstance(value, nn.Parameter)))
        self._adopted = None if self.scripts.paths or self._has_set_mode else (values, found)
        return found

    def adopt_template(self, module: nn.Module) -> list[Stored]:
        """For `functional_call`, whose module needs no weights of its own."""
        found = self.adopt(module, type(module).__name__, may_be_meta=True)
        return [stored for stored in found if not stored.tensor.is_meta]

    def adopt(self, root: nn.Module, prefix: str, may_be_meta: bool = False) -> list[Stored]:
        """Take in a module and all below it, unless that has been done. Returns the tensors not seen before."""
        if id(root) in self.paths:
            return []
        base, count, self._adopted = prefix, 0, None
        while prefix in self._named_roots:
            count += 1
            prefix = f"{base}_{count}"
        self._named_roots.add(prefix)
        modules = [(path, module) for path, module in root.named_modules(prefix=prefix) if id(module) not in self.paths]
        for path, module in modules:
            _require_traceable(module, path, may_be_meta)
            self.paths[id(module)], self._seen[id(module)] = path, module
        found = self._new_registered_tensors(modules)
        scripts = []
        for path, module in modules:
            self._remember(vars(module), path, found)
            if is_scripted(module):
                scripts.append((path, module))
            else:
                _uncompile(module)
                quantized.prepare(module, path)
        for name, value in self.scripts.adopt(scripts):
            self._remember(value, name, found)
        wanted = self._training is TrainingMode.TRAINING
        if self._training is not TrainingMode.PRESERVE and any(_has_other_mode(m, wanted) for _, m in modules):
            self._has_set_mode = True
            with contextlib.suppress(NotImplementedError):  # What torch.export made has its mode built in.
                root.train(wanted)
            found += self._new_registered_tensors(modules)  # A module's own `train` may merge or replace weights.
        return found

    def _new_registered_tensors(self, modules: list[tuple[str, nn.Module]]) -> list[Stored]:
        return [
            Stored(tensor, own_name, _is_weight(module, name), name in module._buffers)
            for path, module in modules
            for name, whole in (*module._parameters.items(), *module._buffers.items())
            for own_name, tensor in _with_parts(_join(path, name), whole)
            if tensor is not None and self._is_new(tensor)
        ]

    def restore(self) -> None:
        self.scripts.restore()
        for tensor, requires_grad, gradient in self._gradients:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if tensor.grad is not gradient:
                tensor.grad = gradient
        changed = [(container, ()) for container in filter(None, self._empty)]
        changed += [pair for pair in self._contents if not _holds(*pair)]
        for container, contents in changed:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(contents)
        if changed or self._adopted is None:
            self._forget()

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        if is_new and type(value) is not dict and isinstance(value, torch.Tensor) and value.is_leaf:
            self._gradients.append((value, value.requires_grad, value.grad))
        return is_new

    def _remember(self, start: Any, path: str, found: list[Stored]) -> None:
        """Note the contents of every container that `start` leads to, short of other modules."""
        pending, seen, empty = [(start, path)], self._seen, self._empty.append
        while pending:
            value, path = pending.pop()
            if not self._is_new(value) or isinstance(value, nn.Module):
                continue
            if isinstance(value, (*_CONTAINERS, tuple)):
                if not isinstance(value, tuple):
                    self._contents.append((value, dict(value) if isinstance(value, dict) else list(value)))
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if (kind := type(item)) in _TABLES and not item:
                        empty(item)
                    elif kind not in _ATOMS and id(item) not in seen:
                        pending.append((item, _join(path, key if isinstance(key, (str, int)) else "item")))
            elif isinstance(value, torch.Tensor):
                found.append(Stored(value, path, isinstance(value, nn.Parameter)))
            elif is_plain_object(value):
                pending.append((vars(value), path))


def _with_parts(name: str, tensor: Any) -> list[tuple[str, Any]]:
    """A tensor, and those inside it, such as the integers and scales of a weight that torchao has quantized."""
    found = [(name, tensor)]
    for key in tensor.__tensor_flatten__()[0] if has_parts(tensor) else ():
        if is_plain((part := getattr(tensor, key)).dtype):  # Float8 is left to become a constant of floats.
            found += _with_parts(f"{name}.{key}", part)
    return found


def has_parts(tensor: Any) -> bool:
    return type(tensor) not in (torch.Tensor, nn.Parameter) and hasattr(tensor, "__tensor_flatten__")


def _holds(container: Any, contents: Any) -> bool:
    is_same = same_objects(container, contents)
    return is_same and (type(contents) is list or same_objects(container.values(), contents.values()))


def same_objects(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _join(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def is_plain_object(value: Any) -> bool:
    """Whether it may be a model's own cache or configuration, unlike a logger, a lock, a class or a function."""
    if isinstance(value, type) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, types.SimpleNamespace) or package not in sys.stdlib_module_names


def _has_other_mode(module: nn.Module, training: bool) -> bool:
    return getattr(module, "training", training) != training  # A frozen module has none.


def _is_weight(module: nn.Module, name: str) -> bool:
    """A fake quantizer's scale and switches belong to the graph's form."""
    return name not in module._non_persistent_buffers_set and not quantized.is_fake_quantizer(module)


def reachable_modules(model: Any, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Module]]:
    """The modules that can be found without running the model, with their paths."""
    for name, root in references(model):
        if isinstance(root, nn.Module):
            yield from root.named_modules(prefix=name, remove_duplicate=remove_duplicate)


def _uncompile(module: nn.Module) -> None:
    """What `torch.compile` has made refuses to be traced, so the original runs in its place."""
    vars(module).pop("_compiled_call_impl", None)
    if (original := module._modules.get("_orig_mod")) is not None:
        vars(module)["forward"] = original


def _require_traceable(module: nn.Module, path: str, may_be_meta: bool) -> None:
    where = f"The module {path!r}" if path else "The model"
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and nn.parameter.is_lazy(tensor):
            raise CaptureError(f"{where} has not initialized its {name!r} yet. Call the model once before the export.")
        if tensor is not None and tensor.is_meta and not may_be_meta:
            raise CaptureError(f"{where} has its {name!r} on the meta device. Make it a submodule of the model.")


def references(function: Any) -> Iterator[tuple[str, Any]]:
    """By name, the module that a model is or is a method of, or else its closure, globals or attributes."""
    if isinstance(function, Around):
        yield from references(function.__wrapped__)
        yield from ((type(module).__name__, module) for module in function.further)
        return
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        yield from ((f"argument_{index}", value) for index, value in enumerate(function.args))
        function = function.func
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module):
        yield "", owner
    elif isinstance(function, types.FunctionType):
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # An empty cell.
                yield name, cell.cell_contents
        yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)
    elif is_plain_object(owner):
        yield from vars(owner).items()
