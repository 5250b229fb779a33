"""A builder's values that no node computes (constants, weights, inputs), and its memory of what it has built."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size, Symbol
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Origin, Owner, Value
from torch_onnx_legacy.tensors.dtypes import dtype_name, is_plain
from torch_onnx_legacy.tensors.weights import ModelWeight, Weight, weight_of


class ValueStore:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.holders: dict[Dim, tuple[Value, int]] = {}
        """For each dynamic size, the first tensor that has it, and on which axis."""
        self.model_weights: list[ModelWeight] = []
        self.built_in: set[str] = set()
        """The names of the model's weights whose values have become constants."""
        self.computed: dict[tuple[Dim, int], Value] = {}
        """The tensor that holds a size, by the size and the tensor's rank: 0 or 1."""
        self.unchecked: list[Value] = []
        """The outputs of nodes that have no schema: see `unchecked.py`."""
        self.pinned: set[Value] = set()
        """The outputs of nodes that avoid a runtime's fault, which no shortcut may remove."""
        self.finite: set[Value] = set()
        """The inputs, and what else `finiteness.py` has found to be finite if they are."""
        self.reusable: dict[Hashable, Any] = {}
        """Constants, weights and nodes' outputs, by a key that is equal for equal ones."""
        self._serials = itertools.count()

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        if isinstance(value, torch.Tensor):
            tensor = value.detach().to("cpu", dtype)
            if tensor.numel() > 16:
                return self._new_constant(tensor)
            key: Hashable = (tensor.dtype, tensor.shape, repr(tensor.tolist()))
        elif (key := (dtype, repr(value))) in self.reusable:
            return self.reusable[key]
        else:
            exact = torch.tensor(value, dtype=torch.float64 if _holds_floats(value, dtype) else None)
            self.reusable[key] = self.constant(exact, dtype or (torch.float32 if exact.is_floating_point() else None))
        if key not in self.reusable:
            self.reusable[key] = self._new_constant(tensor)
        return self.reusable[key]

    def leaf(self, dtype: torch.dtype, shape: Sequence[Size | None], origin: Origin) -> Value:
        """A value that no node produces: an input, or a weight."""
        value = Value(self._owner, dtype, None, origin)
        value.handle = ir.Value()
        return self.assume_shape(value, shape)

    def weight(self, tensor: torch.Tensor, name: str, origin: Origin = Origin.PARAMETER) -> Value:
        """An initializer. Tensors on the same memory, as tied weights are, give the same one."""
        require_onnx_dtype(tensor.dtype)
        key = tensor.device, tensor.data_ptr() or name, tensor.dtype, tensor.shape, tensor.stride()
        if (value := self.reusable.get(key)) is None:
            self.model_weights.append(weight := ModelWeight(tensor, name))
            value = self.reusable[key] = self.initializer(weight, name, origin)
        return value

    def initializer(self, weight: Weight, name: str, origin: Origin) -> Value:
        value = Value(self._owner, weight.torch_dtype, weight.sizes, origin)
        value.handle = ir.Value(const_value=weight, meta={"name": name})
        return value

    def once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """What `build` gave when this key was first used, such as a weight in the form that a layer needs."""
        if ("once", key) not in self.reusable:
            self.reusable["once", key] = build()
        return self.reusable["once", key]

    def symbol(self) -> Symbol:
        """A new size, about which nothing is known."""
        return Symbol(f"s{next(self._serials):06}")

    def assume_shape(self, value: Value, shape: Sequence[Size | None]) -> Value:
        if value.const is not None:
            return value
        if value._shape is None:
            for size in shape:
                if type(size) is not int and size not in self.holders:
                    break
            else:  # No size is new, as in most results.
                value._shape = tuple(shape)  # type: ignore[arg-type]
                return value
        known = value.shape if value.has_rank else (None,) * len(shape)
        if len(known) != len(shape):
            raise TypeError(f"a tensor of the shape {list(known)} cannot have the shape {list(shape)}")
        sizes = []
        for axis, (size, inferred) in enumerate(zip(shape, known)):
            if isinstance(size, int) and isinstance(inferred, int) and size != inferred:
                raise TypeError(f"a tensor of the shape {list(known)} cannot have the shape {list(shape)}")
            if size is None or isinstance(inferred, int):
                size = self.symbol().dim() if inferred is None else inferred
            if isinstance(size, Dim) and size not in self.holders:
                dims.assume_at_least(size, 0)
                self.holders[size] = value, axis
            sizes.append(size)
        if value.has_rank:
            dims.set_for_now(value, "_shape", tuple(sizes))
        else:
            value._shape = tuple(sizes)
        return value

    def _new_constant(self, tensor: torch.Tensor) -> Value:
        value = Value(self._owner, tensor.dtype, tuple(tensor.shape), Origin.CONSTANT)
        value.const = tensor
        return value

    def place(self, tensor: torch.Tensor) -> ir.Value:
        """A constant's place in the graph, which equal constants share."""
        weight = Weight.of(tensor, is_constant=True)
        digest = hashlib.blake2b()
        for block in weight.blocks():
            digest.update(block)
        key = (tensor.dtype, tensor.shape, digest.digest())
        if key not in self.reusable:
            self.reusable[key] = ir.Value(const_value=weight)
        return self.reusable[key]

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[None]:
        """Afterwards, forget the nodes and the facts about sizes that were added, which hold only in the subgraph."""
        tables: list[dict[Any, Any]] = [self.reusable, self.holders, self.computed]
        counts, trail = [len(table) for table in tables], list[tuple[Any, str, Any]]()
        token = dims.TRAIL.set(trail)
        try:
            yield
        finally:
            dims.TRAIL.reset(token)
            for change in reversed(trail):
                setattr(*change)
            for table, count in zip(tables, counts):
                added = [table.popitem() for _ in range(len(table) - count)]
                table.update((key, entry) for key, entry in reversed(added) if _is_stored(entry))


def require_onnx_dtype(dtype: torch.dtype) -> None:
    if not is_plain(dtype):
        refuse(f"ONNX has no tensors of {dtype_name(dtype)} at this opset.")


def _is_stored(entry: Any) -> bool:
    """Whether it is a constant or a weight, which every subgraph sees."""
    if isinstance(entry, Value):
        return entry.const is not None or weight_of(entry.handle) is not None
    return isinstance(entry, ir.Value)


def _holds_floats(value: Any, dtype: torch.dtype | None) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_holds_floats(item, dtype) for item in value)
    return isinstance(value, float) or (dtype is not None and dtype.is_floating_point)
