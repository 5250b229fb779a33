"""Lets a model whose weights are on the meta device, or fake, be captured on the CPU, with zeros in their place.

On the meta device, the constants that the model's code makes would have no values either. All the zeros share
untouched pages, which take no memory.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.model_state import reachable_modules
from torch_onnx_legacy.errors import CaptureError, InvalidArgumentError
from torch_onnx_legacy.source.dead_code import read_by_python
from torch_onnx_legacy.source.graph import Graph, Stored
from torch_onnx_legacy.source.location import user_location
from torch_onnx_legacy.tensors.absence import LOAD_FIRST, is_absent, on_meta
from torch_onnx_legacy.tensors.origins import Origin, origin_of

_storage = releases.storage_of
_CONTAINERS = (list, dict)


class StandIns:
    def __init__(self, model: Any, leaves: Sequence[Any]) -> None:
        self.leaves = list(leaves)
        """The arguments' leaves, with stand-ins among them once they are `in_place`."""
        self.state_names: dict[str, list[str]] = {}
        """By any name of a tensor, all that it has in the `state_dict`: none, if it is no part of that."""
        self._tied: dict[int, list[str]] = {}
        self._name_of: dict[Any, str] = {}
        self.tensors: list[torch.Tensor] = []
        self.places: list[tuple[Any, Any, torch.Tensor, str]] = []
        """Each absent tensor's container, its key there, itself, and its name unless it is an argument."""
        self.places += [(self.leaves, index, leaf, "") for index, leaf in enumerate(leaves) if is_absent(leaf)]
        for path, module in reachable_modules(model, remove_duplicate=False):
            self._search(module, f"{path}." if path else "")

    def _search(self, module: torch.nn.Module, prefix: str) -> None:
        table: Any
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    names = self.state_names[prefix + name] = self._tied.setdefault(id(tensor), [])
                    names.append(prefix + name)
                if is_absent(tensor):
                    self.places.append((table, name, tensor, prefix + name))
        for name, value in vars(module).items():
            if name[0] == "_" and type(value) not in (torch.Tensor, releases.FakeTensor):
                continue  # A module's own tables, and an LSTM's list of its parameters, which it renews by itself.
            if type(value) in _CONTAINERS:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                self.places += [(value, key, x, f"{prefix}{name}.{key}") for key, x in items if is_absent(x)]
            elif is_absent(value):
                self.places.append((vars(module), name, value, prefix + name))

    def origins(self) -> dict[str, Origin]:
        return {name: origin for _, _, tensor, name in self.places if name and (origin := origin_of(tensor))}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        originals = {id(original): original for _, _, original, _ in self.places}
        with contextlib.ExitStack() as undo:
            undo.enter_context(releases.outside_fake_mode())
            zeros = np.zeros(max(map(_extent, originals.values()), default=0), np.uint8)
            made = {key: _stand_in(original, zeros) for key, original in originals.items()}
            self.tensors = [*made.values()]
            for table, key, original, name in self.places:
                table[key] = made[id(original)]
                undo.callback(table.__setitem__, key, original)
                if name:
                    self.state_names.setdefault(name, self._tied.get(id(original), []))
                    self._name_of.setdefault(_storage(made[id(original)]), name)
            yield

    def withdraw_from(self, graph: Graph) -> None:
        """Leave the graph with meta tensors for the absent ones, or raise if it depends on the stand-ins' zeros."""
        absent_names = {name for _, _, _, name in self.places if name}
        for var, stored in graph.stored.items():
            tensor = stored.tensor
            if is_absent(tensor):
                name = stored.name or "constant"
            elif not self.places or not releases.has_storage(tensor):
                continue
            elif (name := self._name_of.get(_storage(tensor), "")) == "":
                if stored.name in absent_names:
                    raise CaptureError(f"The model replaces {stored.name!r}, whose values are absent. {LOAD_FIRST}")
                continue
            graph.stored[var] = Stored(on_meta(tensor), name, True, stored.is_buffer or not stored.is_weight)
        if not self.places and not any(stored.tensor.is_meta for stored in graph.stored.values()):
            return
        for var, reader in read_by_python(graph).items():
            if (stored := graph.stored[var]).tensor.is_meta:
                raise CaptureError(
                    f"Python code reads a value that is computed from {stored.name!r}, whose values are absent.\n"
                    f"  {user_location(reader.stack) or '(no Python line is known)'}\n  {LOAD_FIRST}"
                )


def require_values_of(model: Any, leaves: Sequence[Any]) -> None:
    if places := StandIns(model, leaves).places:
        what = repr(places[0][-1]) if places[0][-1] else "an example"
        raise InvalidArgumentError(
            f"Verification runs the PyTorch model, and {what} has no values. Call verify() with a model and "
            "examples that have theirs."
        )


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()) if size)
    return (steps + 1) * tensor.dtype.itemsize


def _stand_in(original: torch.Tensor, zeros: np.ndarray) -> torch.Tensor:
    memory = torch.frombuffer(zeros[: _extent(original)], dtype=original.dtype)  # type: ignore[arg-type]
    tensor = memory.as_strided(original.shape, original.stride()).detach()
    return torch.nn.Parameter(tensor, original.requires_grad) if isinstance(original, torch.nn.Parameter) else tensor
