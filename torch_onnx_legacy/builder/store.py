"""The values that need no node, which are constants, weights and inputs, and what is known of sizes."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size, Symbol
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Origin, Value
from torch_onnx_legacy.options.settings import Options
from torch_onnx_legacy.tensors.dtypes import TO_ONNX, dtype_name
from torch_onnx_legacy.tensors.weights import ModelWeight, Weight, weight_of

if TYPE_CHECKING:
    from torch_onnx_legacy.builder.builder import Builder

_BFLOAT16_SINCE = 13


class ValueStore:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.opset = options.opset
        self.nodes: list[ir.Node] = []
        self.holders: dict[Dim, tuple[Value, int]] = {}
        """For each dynamic size, the first tensor that has it, and on which axis."""
        self.model_weights: list[ModelWeight] = []
        self.built_in: set[str] = set()
        """The names of the model's weights whose values have become constants."""
        self._reusable: dict[Hashable, Any] = {}
        self._serials = itertools.count()

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Value:
        """A fixed tensor, from a tensor, a Python number or nested lists of numbers. Floats default to float32."""
        if isinstance(value, torch.Tensor):
            tensor = value.detach().to("cpu", dtype)
            if tensor.numel() > 16:
                return self._new_constant(tensor)
            key: Hashable = (tensor.dtype, tensor.shape, repr(tensor.tolist()))
        elif (key := (dtype, repr(value))) in self._reusable:
            return self._reusable[key]
        else:
            exact = torch.tensor(value, dtype=torch.float64 if _holds_floats(value, dtype) else None)
            self._reusable[key] = self.constant(exact, dtype or (torch.float32 if exact.is_floating_point() else None))
        if key not in self._reusable:
            self._reusable[key] = self._new_constant(tensor)
        return self._reusable[key]

    def leaf(self, dtype: torch.dtype, shape: Sequence[Size | None], origin: Origin) -> Value:
        """A value that no node produces: an input, or a weight."""
        value = Value(cast("Builder", self), dtype, None, origin)
        value.handle = ir.Value()
        return self.assume_shape(value, shape)

    def weight(self, tensor: torch.Tensor, name: str, origin: Origin = Origin.PARAMETER) -> Value:
        """An initializer. Tensors on the same memory, as tied weights are, give the same one."""
        if tensor.dtype not in TO_ONNX:
            self.check_dtype(tensor.dtype)
        key = tensor.device, tensor.data_ptr() or name, tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._reusable:
            self.model_weights.append(weight := ModelWeight(tensor, name))
            self._reusable[key] = self.initializer(weight, name, origin)
        return self._reusable[key]

    def initializer(self, weight: Weight, name: str, origin: Origin) -> Value:
        handle = self.handle(value := self.leaf(weight.torch_dtype, weight.sizes, origin))
        handle.const_value, handle.meta["name"] = weight, name
        return value

    def once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """What `build` gave when this key was first used, such as a weight in the form that a layer needs."""
        if ("once", key) not in self._reusable:
            self._reusable["once", key] = build()
        return self._reusable["once", key]

    def symbol(self) -> Symbol:
        """A new size, about which nothing is known."""
        return Symbol(f"s{next(self._serials):06}")

    def assume_shape(self, value: Value, shape: Sequence[Size | None]) -> Value:
        """Give `value` the shape that PyTorch guarantees and inference cannot see. None keeps the inferred size."""
        if value.const is not None:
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

    def declare(self, value: Value, dtype: torch.dtype | None, shape: Sequence[Size | None] | None = None) -> Value:
        """Give the result of another domain's operator its dtype and its shape, in which None is an unknown size."""
        if dtype is not None and value.dtype is None:
            self.check_dtype(dtype)
            value.dtype = dtype
        return value if shape is None else self.assume_shape(value, shape)

    def _scoped_tables(self) -> list[dict[Any, Any]]:
        return [self._reusable, self.holders]

    def handle(self, value: Value) -> ir.Value:
        """The place of `value` in the graph, which a constant gets on first use."""
        if value.handle is None:
            assert value.const is not None
            if (handle := self._place(value.const)).producer is None:
                value.handle = handle
            else:
                dims.set_for_now(value, "handle", handle)
            return handle
        return value.handle

    def check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in TO_ONNX:
            refuse(f"ONNX has no tensors of {dtype_name(dtype)} at this opset.")
        if dtype == torch.bfloat16 and self.opset < _BFLOAT16_SINCE:
            refuse("This opset has no bfloat16 operators. Export model.float() with float32 inputs.")

    def _new_constant(self, tensor: torch.Tensor) -> Value:
        value = Value(cast("Builder", self), tensor.dtype, tuple(tensor.shape), Origin.CONSTANT)
        value.const = tensor
        return value

    def _place(self, tensor: torch.Tensor) -> ir.Value:
        self.check_dtype(tensor.dtype)
        weight = Weight.of(tensor, is_constant=True)
        digest = hashlib.blake2b()
        for block in weight.blocks():
            digest.update(block)
        key = (tensor.dtype, tensor.shape, digest.digest())
        if key not in self._reusable:
            self._reusable[key] = ir.Value(const_value=weight)
        return self._reusable[key]

    @contextlib.contextmanager
    def subgraph(self, nodes: list[ir.Node]) -> Iterator[None]:
        """Build into `nodes`. They may use what has been built so far, and nothing built afterwards uses them."""
        outer, self.nodes = self.nodes, nodes
        counts = [(table, len(table)) for table in self._scoped_tables()]
        trail: list[tuple[Any, str, Any]] = []
        token = dims.TRAIL.set(trail)
        try:
            yield
        finally:
            dims.TRAIL.reset(token)
            for change in reversed(trail):
                setattr(*change)
            self.nodes = outer
            for table, count in counts:
                added = [table.popitem() for _ in range(len(table) - count)]
                table.update((key, entry) for key, entry in reversed(added) if _is_stored(entry))


def _is_stored(entry: Any) -> bool:
    """Whether it is a constant or a weight, which every subgraph sees."""
    if isinstance(entry, Value):
        return entry.const is not None or weight_of(entry.handle) is not None
    return isinstance(entry, ir.Value)


def _holds_floats(value: Any, dtype: torch.dtype | None) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_holds_floats(item, dtype) for item in value)
    return isinstance(value, float) or (dtype is not None and dtype.is_floating_point)
