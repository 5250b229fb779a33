"""Saves and restores a scripted module's attributes, which live in its script object and not in its `__dict__`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torch_onnx_legacy.signature.structure import flatten

_OBSERVER_SWITCHES = ("observer_enabled", "static_enabled")


class ScriptState:
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        """The dotted name of each scripted module, by its script object's hash."""
        self._attributes: list[tuple[Any, str, Any]] = []

    def adopt(self, modules: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Remember the attributes of scripted modules, parents first. Yields them, with their dotted names."""
        pending = {path: module._c for path, module in modules}
        self.paths.update({hash(owner): path for path, owner in pending.items()})
        done: set[str] = set()
        for root in (path for path in pending if path not in done):
            for name, value in torch._C._jit_debug_module_iterators(pending[root])["named_attributes_r"]:  # type: ignore[attr-defined]
                path, _, key = (dotted := f"{root}.{name}".lstrip(".")).rpartition(".")
                if dotted in pending:
                    done.add(dotted)
                elif path in pending and not isinstance(value, torch.ScriptObject):
                    self._attributes.append((pending[path], key, value))
                    yield dotted, value
        for owner in pending.values():
            for switch in _OBSERVER_SWITCHES if owner.hasattr("fake_quant_enabled") else ():
                if owner.hasattr(switch):
                    owner.setattr(switch, torch.zeros_like(owner.getattr(switch)))

    def restore(self) -> None:
        for owner, name, value in self._attributes:
            if not is_unchanged(value, owner.getattr(name)):
                owner.setattr(name, value)


def is_unchanged(before: Any, now: Any) -> bool:
    """Whether two reads of an attribute agree. Each read makes new lists and dicts."""
    if before is now:
        return True
    (old, old_form), (new, new_form) = flatten(before), flatten(now)
    if old_form.paths() != new_form.paths() or repr(old_form.constants()) != repr(new_form.constants()):
        return False
    return all(a is b or (not isinstance(a, torch.Tensor) and repr(a) == repr(b)) for a, b in zip(old, new))


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)
