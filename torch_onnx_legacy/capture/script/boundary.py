"""Converts Python's arguments and a module's attributes into the interpreter's values, and its results back."""

import enum
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_legacy.capture import quantized
from torch_onnx_legacy.capture.isolation.script_state import is_unchanged
from torch_onnx_legacy.capture.recording.recorder import active, number_tensor
from torch_onnx_legacy.capture.script import scalars, tensors, values
from torch_onnx_legacy.capture.script.merging import Maybe
from torch_onnx_legacy.capture.script.recording import Recording
from torch_onnx_legacy.capture.script.values import UNSET, Box, Cell, Dict, List, Object, Tensor, Varying, Weights
from torch_onnx_legacy.signature.structure import WholeList
from torch_onnx_legacy.source.graph import Frozen, Var
from torch_onnx_legacy.tensors.dtypes import SCALAR_TYPES

_NUMBER_KINDS = ("BoolType", "IntType", "FloatType", "NumberType")
_CONTAINERS: dict[str, Any] = {"ListType": (list, tuple), "TupleType": (tuple, list), "DictType": Mapping}
_SOMETIMES_NONE = "It makes a result None for some inputs only, and a file's outputs are fixed. Return a tensor too."
_ALWAYS = -1  # The serial of what existed before the call.


class Boundary:
    def __init__(self, rec: Recording) -> None:
        self._rec, self._recorder = rec, rec.recorder
        self._tensors: dict[int, tuple[torch.Tensor, Any, Any]] = {}  # Python's tensor, its value, its first variable.
        self._modules: dict[int, Object] = {}
        self._first: dict[Cell, tuple[Object, str, Any]] = {}  # Each attribute that was read, and what it held.

    def enter(self, value: Any, kind: Any = None, name: str = "", serial: int | None = None) -> Any:
        """`kind` is the TorchScript type that it must have, if it is an argument."""
        wanted = kind.kind() if kind is not None else ""
        if wanted == "OptionalType" and value is not None:
            return self.enter(value, kind.getElementType(), name, serial)
        if not isinstance(value, _CONTAINERS.get(wanted, object)):
            raise TypeError(f"{name} must be {kind.annotation_str}, not {type(value).__name__}")
        inner = kind.containedTypes() if wanted in _CONTAINERS else [None]
        age = values.next_serial() if serial is None else serial
        if isinstance(value, WholeList) and value.is_intact:
            return List(value.content, age)
        if isinstance(value, Mapping):
            return Dict({key: self.enter(x, inner[-1], f"{name}.{key}", serial) for key, x in value.items()}, age)
        if isinstance(value, (list, tuple)):
            if wanted == "TupleType" and len(value) != len(inner):
                raise TypeError(f"{name} must be {kind.annotation_str}, and has {len(value)} items")
            items = [self.enter(x, inner[min(i, len(inner) - 1)], f"{name}.{i}", serial) for i, x in enumerate(value)]
            is_list = wanted == "ListType" or (isinstance(value, list) and wanted != "TupleType")
            return List(items, age) if is_list else tuple(items)
        result = self._enter_leaf(value, name, serial)
        if wanted in _NUMBER_KINDS and (values.is_number(result) or isinstance(result, Tensor)):
            if wanted == "IntType" and isinstance(values.example_of(result), float):
                raise TypeError(f"{name} must be int, not float")
            return scalars.converted(self._rec, tensors.item(self._rec, result), wanted)
        if wanted == "TensorType" and isinstance(value, torch.Tensor):
            return scalars.as_tensor(self._rec, result) if values.is_number(result) else result
        if wanted in ("TensorType", *_NUMBER_KINDS) or (wanted == "StringType" and not isinstance(value, str)):
            raise TypeError(f"{name} must be {kind.annotation_str}, not {type(value).__name__}")
        return result

    def _enter_leaf(self, value: Any, name: str, serial: int | None) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                arg = self._arg(value)
                is_tensor = isinstance(arg, Var) and arg.number is None
                self._tensors[id(value)] = value, Tensor(arg, value, serial=_ALWAYS) if is_tensor else arg, arg
            return self._tensors[id(value)][1]
        if isinstance(value, torch.jit.ScriptModule):
            value = value._c
        if isinstance(value, torch.ScriptObject):
            return self._script_object(value, name)
        if isinstance(value, torch.dtype):
            return next(code for code, dtype in SCALAR_TYPES.items() if dtype == value)
        if isinstance(value, enum.Enum) or torch.jit._state._get_script_class(type(value)) is None:
            return value
        result = Object(torch._jit_internal._qualified_name(type(value)))
        result.serial = result.serial if serial is None else serial
        for key, item in vars(value).items():
            result.cells[key] = Cell([self.enter(item, None, f"{name}.{key}", serial)], result.serial)
        return result

    def _arg(self, tensor: torch.Tensor) -> Any:
        """Adds no node, since the first use of an attribute may be within a block and the next one outside it."""
        with self._recorder.resumed():
            try:
                value = torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]
            except RuntimeError:  # It requires grad, and belongs to no module that has been found.
                return self._rec.constant(tensor).var
        return self._recorder.reader.arg(value)

    def _represent(self, tensor: torch.Tensor, var: Var) -> torch.Tensor:
        with self._recorder.resumed():
            return self._recorder.represent(tensor, var)

    def _path(self, module: Any) -> str:
        state = self._recorder.state
        if hash(module) not in state.scripts.paths:  # As when the model is a method, or a function that calls one.
            wrapped = torch.jit._recursive.wrap_cpp_module(module)
            with self._recorder.resumed():
                self._recorder.adopt(lambda: state.adopt(wrapped, wrapped.original_name))
        return state.scripts.paths[hash(module)]

    def _script_object(self, value: Any, path: str) -> Any:
        kind = value._type()
        if kind.qualified_name().startswith("__torch__.torch.classes."):
            return Weights(quantized.unpack(path, value), value)
        if (key := hash(value)) not in self._modules:
            path = self._path(value)
            self._modules[key] = Object(kind.qualified_name(), {}, value, path, _ALWAYS)
        return self._modules[key]

    def constant(self, value: Any) -> Any:
        """A constant of the script. Freezing makes such of a module's weights."""

        def load(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                tensor = self._rec.constant(item)
                tensor.serial = _ALWAYS
                tensor.number = item.item() if item.dtype == torch.int64 and item.dim() == 0 else None
                return tensor
            if isinstance(item, (list, tuple)):
                return List(list(map(load, item))) if isinstance(item, list) else tuple(map(load, item))
            if isinstance(item, dict):
                return Dict({key: load(inner) for key, inner in item.items()})
            name = value.debugName().removeprefix("self.") if isinstance(item, torch.ScriptObject) else ""
            return self._enter_leaf(item, "" if name.isdigit() else name, _ALWAYS)

        return load(value.toIValue())

    def cell(self, owner: Object, name: str) -> Cell:
        if name not in owner.cells:
            value = self._attribute(owner, name)
            owner.cells[name] = cell = Cell([value], _ALWAYS)
            self._first[cell] = owner, name, _contents(value)
        return owner.cells[name]

    def _attribute(self, owner: Object, name: str) -> Any:
        given, memo, key = owner.module.getattr(name), self._recorder.script_memo, (hash(owner.module), name)
        if key in memo and (isinstance(memo[key][1], Weights) or is_unchanged(memo[key][0], given)):
            return memo[key][1]
        value = self.enter(given, None, f"{owner.path}.{name}".lstrip("."), _ALWAYS)
        if isinstance(value, Weights):
            memo[key] = None, value
        return value

    def submodule(self, container: Object, key: Any) -> Any:
        key = self._rec.pin(key, "It picks a module by a key that depends on the inputs. Write an `if` for each.")
        if isinstance(key, int) and key < 0:
            key += len(torch.ModuleDict(container.module).items())  # type: ignore[attr-defined]
        return self.cell(container, str(key)).read()[0]

    def call_python(self, function: Callable[..., Any], args: Sequence[Any], kinds: Sequence[Any]) -> Any:
        given = [self.leave(arg) for arg in args]
        with self._recorder.resumed():
            result = function(*given)
        return self.enter(result, kinds[0], "the result") if kinds else None

    def finish(self, result: Any) -> Any:
        """The result for Python, which also sees what the script has done to attributes and to tensors' shapes."""
        for cell, (owner, name, before) in self._first.items():
            now = _contents(cell.content[0])
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before)):
                self._store(owner, name, cell.content[0])
        for tensor, value, first in self._tensors.values():
            if isinstance(value, Tensor) and value.var is not first:
                self._represent(tensor, value.var)
        return self.leave(result)

    def _store(self, owner: Object, name: str, value: Any) -> None:
        """A module's attribute can hold a plain number only, so the traced one is kept beside it."""
        owner.module.setattr(name, self.leave(value, keeps_numbers=False))
        self._recorder.script_memo[hash(owner.module), name] = owner.module.getattr(name), value

    def leave(self, value: Any, keeps_numbers: bool = True) -> Any:
        rec = self._rec
        if isinstance(value, Maybe):
            if keeps_numbers:
                with rec.setting(stack=value.stack):
                    is_present = rec.pin(value.is_present, _SOMETIMES_NONE)
                return self.leave(value.value) if is_present else None
            return self.leave(value.value, False) if values.example_of(value.is_present) else None
        if isinstance(value, Tensor):
            known = self._tensors.get(id(value.example))
            if known is not None and known[1] is value:
                return value.example
            return self._represent(value.example.detach(), value.var)
        if isinstance(value, Var):
            if not keeps_numbers:
                return value.number
            return self._represent(number_tensor(value.number), value)  # type: ignore[arg-type]
        if isinstance(value, List) and isinstance(value.read(), Varying):
            return self._leave_whole(value) if keeps_numbers else value.read().examples
        if isinstance(value, (List, tuple)):
            items = [self.leave(x, keeps_numbers) for x in (value.read() if isinstance(value, List) else value)]
            return items if isinstance(value, List) else tuple.__new__(type(value), items)
        if isinstance(value, Dict):
            return {key: self.leave(item, keeps_numbers) for key, item in value.read().items()}
        if isinstance(value, Object):
            return self._leave_object(value, keeps_numbers)
        return None if value is UNSET else values.example_of(value)

    def _leave_object(self, value: Object, keeps_numbers: bool) -> Any:
        if value.module is not None:
            return value.module
        kind = torch.jit._state._get_python_class(value.class_name)
        result = object.__new__(kind) if kind else types.SimpleNamespace()
        vars(result).update({name: self.leave(cell.read()[0], keeps_numbers) for name, cell in value.cells.items()})
        return result

    def _leave_whole(self, items: List) -> WholeList:
        """Python code that uses its items, or its length, freezes the length. Passing it on whole does not."""
        rec, content, length = self._rec, items.read(), self._rec.length(items)
        leaves = []
        for index in range(len(content.examples)):
            item = rec.item(content, index)
            leaves.append(self.leave(rec.derive(Frozen.NUMBER.operator, [length, item], values.example_of(item))))
        return WholeList(leaves, content, functools.partial(_freeze, length))


def _freeze(length: Var, frame: types.FrameType) -> None:
    if (recorder := active()) is not None:
        with recorder.paused():
            recorder.freeze(Frozen.NUMBER, length, frame)


def _contents(value: Any) -> list[Any]:
    """Everything in a value, which is the same by identity as long as nothing in it has been changed."""
    if isinstance(value, Object) and value.module is None:
        return _contents([cell.content for cell in value.cells.values()])
    if isinstance(value, Box):
        return [value, *_contents(value.content)]
    if isinstance(value, dict):
        return [*value, *_contents(list(value.values()))]
    return [x for item in value for x in _contents(item)] if isinstance(value, (list, tuple)) else [value]
