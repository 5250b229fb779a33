"""ONNX operators whose form changed between opsets, each behind one method that knows its quirks."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_legacy.builder import dims
from torch_onnx_legacy.builder.dims import Dim, Size
from torch_onnx_legacy.builder.shape_inference import END, reshaped
from torch_onnx_legacy.builder.shortcuts import merged_reshape
from torch_onnx_legacy.builder.values import Origin, Value, known_ints, origin_of
from torch_onnx_legacy.lowering.scalars import ScalarBuilder
from torch_onnx_legacy.tensors.dtypes import limits

# The opset at which attributes became inputs. Reductions other than ReduceSum followed at 18.
_INPUTS_SINCE = {
    "Slice": 10,
    "TopK": 10,
    "Clip": 11,
    "Pad": 11,
    "Squeeze": 13,
    "Unsqueeze": 13,
    "Split": 13,
    "ReduceSum": 13,
}
_REARRANGING = frozenset("Expand Flatten Gather Reshape Slice Squeeze Transpose Unsqueeze".split())


def axis_of(rank: int, dim: Any) -> int:
    """PyTorch's `dim` counted from the front. A 0-d tensor has the axis 0, as in PyTorch."""
    return int(dim) % max(rank, 1)


class VersionedBuilder(ScalarBuilder):
    def _versioned(self, op_type: str, x: Value, operands: dict[str, Any], **attributes: Any) -> Any:
        """`operands` maps the old attributes' keywords to their values, in the order of the newer inputs."""
        if self.opset >= _INPUTS_SINCE.get(op_type, 18):
            return self.op(op_type, x, *operands.values(), **attributes)
        return self.op(op_type, x, **{key: self.require_constant(v) for key, v in operands.items()}, **attributes)

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        """`axes` are the new axes' places in the result."""
        if not axes:
            return x
        added = sorted(axis_of(x.rank + len(axes), axis) for axis in axes)
        if x.producer and x.producer.op_type == "Unsqueeze" and (inner := x.producer.inputs[0]) is not None:
            kept = [axis for axis in range(x.rank + len(added)) if axis not in added]
            earlier = x.producer.attributes.get("axes") or self.require_constant(x.producer.inputs[1])
            x, added = inner, sorted(added + [kept[axis] for axis in earlier])
        return self._versioned("Unsqueeze", x, {"axes_i": added})

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        """Each of `axes` must have the size 1."""
        return self._versioned("Squeeze", x, {"axes_i": sorted(axis_of(x.rank, a) for a in axes)}) if axes else x

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis_of(x.rank, axis) for axis in order]
        if x.producer and x.producer.op_type == "Transpose" and (inner := x.producer.inputs[0]) is not None:
            earlier = x.producer.attributes.get("perm") or range(x.rank)[::-1]
            x, order = inner, [earlier[axis] for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm_i=order)

    def swap_axes(self, x: Value, first: int, second: int) -> Value:
        order = list(range(x.rank))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        if order:
            order.insert(axis_of(x.rank, destination), order.pop(source))
        return self.transpose(x, order)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """PyTorch's reshape: one size may be -1, and a 0 is an empty axis."""
        # A number from a tensor or an argument might itself be -1.
        signed = [
            size
            for size in shape
            if isinstance(size, Dim) and origin_of(size) is Origin.DATA and not dims.at_least(size, 0)
        ]
        for size in shape:
            if size not in signed:
                dims.assume_at_least(size, 0)
        target = reshaped(x.shape, shape)
        if target == x.shape:
            return x
        if 0 in target:
            return self.full(target, 0, x.dtype)
        if not signed and (merged := merged_reshape(self, "Reshape", x, target, shape)) is not None:
            return merged
        if dims.is_static(target):
            return self.assume_shape(self.op("Reshape", x, list(target)), target)
        if self.opset < 14 and not signed and -1 not in shape and _has_several_counts(x.shape, target):
            return self._reshape_maybe_empty(x, target)
        spelled, allow_zero = self._spell_shape(x.shape, target, shape)
        result = self.op("Reshape", x, spelled, allowzero_i=1 if allow_zero else None)
        return self.assume_shape(result, [None if size in signed else size for size in target])

    def _reshape_maybe_empty(self, x: Value, target: dims.Shape) -> Value:
        """Reshape can make one new empty axis, from a -1. Any further one is made with size 1, and expanded to 0."""
        spelled: list[Size] = []
        is_first: Size = 1
        for size in target:
            is_filled = 1 if dims.at_least(size, 1) else dims.minimum(size, 1)
            spelled.append(size + (1 - is_filled) * (1 - 2 * is_first))
            is_first = is_first * is_filled
        result = self.assume_shape(self.op("Reshape", x, spelled), [None] * len(target))
        return self.assume_shape(self.op("Expand", result, list(target)), target)

    def _spell_shape(self, have: dims.Shape, target: dims.Shape, given: Sequence[Size]) -> tuple[Any, bool]:
        """Reshape's shape input, and whether it needs `allowzero`.

        To Reshape a 0 means "copy this axis", also when a dynamic size happens to be 0, and it cannot work out a -1
        beside an empty axis.
        """
        spelled: list[Any] = [
            0 if isinstance(size, Dim) and axis < len(have) and have[axis] == size else size
            for axis, size in enumerate(target)
        ]
        dynamic = [axis for axis, size in enumerate(spelled) if isinstance(size, Dim)]
        if -1 in given and (axis := list(given).index(-1)) in dynamic:
            spelled[axis] = -1  # Eager PyTorch too rejects a -1 beside an empty axis.
            dynamic.remove(axis)
        elif len(dynamic) == 1 and all(dims.at_least(s, 1) for i, s in enumerate(target) if i != dynamic[0]):
            spelled[dynamic.pop()] = -1
        # A 0 at run time does no harm if the axis that it would copy is empty too.
        risky = [i for i in dynamic if not dims.at_least(target[i], 1) and not _empty_together(target[i], have[i:][:1])]
        if risky and -1 not in spelled:
            if self.opset >= 14:
                return list(target), True
            # A risky 0 becomes -1, in the whole vector at once: ONNX Runtime's optimizer would replace a single
            # computed piece of a Concat with -1, which fails beside an empty axis.
            vector, marks = self.tensor(spelled), [0 if axis in risky else -1 for axis in range(len(spelled))]
            return vector - self.cast(self.op("Equal", vector, marks), torch.int64), False
        return spelled, False

    def flatten(self, x: Value, start: int = 0, end: int = -1) -> Value:
        """Merge the axes from `start` to `end`, both included."""
        start, end = axis_of(x.rank, start), axis_of(x.rank, end)
        if x.rank > 2 and (start, end) in ((1, x.rank - 1), (0, x.rank - 2)):
            return self.op("Flatten", x, axis_i=start or x.rank - 1)
        return self.reshape(x, [*x.shape[:start], dims.product(x.shape[start : end + 1]), *x.shape[end + 1 :]])

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` broadcast to exactly `shape`."""
        shape = tuple(shape)
        for size in shape:
            dims.assume_at_least(size, 0)
        have = (1,) * (len(shape) - x.rank) + x.shape
        if have == shape:
            return self.unsqueeze(x, range(len(shape) - x.rank))
        if x.const is not None and x.const.numel() == 1 and not dims.is_static(shape):
            return self.full(shape, x.const.item(), x.dtype)
        spelled = [1 if isinstance(size, Dim) and size == own else size for size, own in zip(shape, have)]
        return self.assume_shape(self.op("Expand", x, spelled), shape)

    def broadcast(self, *values: Value) -> list[Value]:
        shape = dims.broadcast_shapes(*(value.shape for value in values))
        return [self.expand(value, shape) for value in values]

    def full(self, shape: Sequence[Size], fill: Any, dtype: torch.dtype) -> Value:
        """`fill` is a number or a 0-d tensor."""
        element = self.tensor(fill, dtype)
        if element.const is None:
            return self.expand(element, shape)
        if dims.is_static(shape):
            return self.constant(element.const.expand([int(size) for size in shape]))
        if dtype == torch.bfloat16:
            return self.cast(self.full(shape, self.cast(element, torch.float32), torch.float32), dtype)
        return self.op("ConstantOfShape", list(shape), value_t=element.const.reshape(1))

    def arange(self, count: Size) -> Value:
        """The int64 vector from 0 to `count` - 1."""
        if isinstance(count, int):
            return self.constant(torch.arange(max(count, 0)))
        if self.has("Range") or (self.has("CumSum") and self.has("ConstantOfShape")):
            result = self.op("Range", 0, count, 1)
        else:
            result = self.reshape(self.op("NonZero", self.full([dims.maximum(count, 0)], True, torch.bool)), [-1])
        return self.assume_shape(result, [count if count in self.holders else dims.maximum(count, 0)])

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        axis = axis_of(values[0].rank, axis)
        values = [value for value in values if value.shape[axis] != 0] or values[:1]
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis_i=axis)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(value, [axis]) for value in values], axis)

    def split(self, x: Value, sizes: Sequence[Size], axis: int) -> list[Value]:
        """`sizes` must add up to the size of `axis`."""
        axis = axis_of(x.rank, axis)
        if len(sizes) == 1:
            return [x]
        if 0 not in sizes and (dims.is_static(sizes) or self.opset >= _INPUTS_SINCE["Split"]):
            return list(self._versioned("Split", x, {"split_i": list(sizes)}, axis_i=axis, outputs=len(sizes)))
        return [self.narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def narrow(self, x: Value, axis: int, start: Size, length: Size) -> Value:
        """`length` elements from `start`, which must all exist."""
        axis = axis_of(x.rank, axis)
        if start == 0 and length == x.shape[axis]:
            return x
        dims.assume_at_least(start, 0)
        piece = self.slice(x, axis, start, None if start + length == x.shape[axis] else start + length)
        return piece if piece is x else self.assume_shape(piece, [length if i == axis else None for i in range(x.rank)])

    def slice(self, x: Value, axis: int, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Value:
        """Python's `start:end:step` along one axis. A dynamic step must be positive."""
        axis = axis_of(x.rank, axis)
        size, backward = x.shape[axis], isinstance(step, int) and step < 0
        start = (-1 if backward else 0) if start is None else start
        if end is None or (not backward and dims.at_least(end, size)):
            end = -END if backward else END
        if (start, end, step) == (0, END, 1):
            return x
        if self.opset >= _INPUTS_SINCE["Slice"]:
            ends = self.tensor([end])
            is_misjudged = self.opset == 10 or "slice-inference" in self.options.faults
            if is_misjudged and isinstance(size, Dim) and dims.is_static((start, end, step)):
                # With fixed bounds, this version's inference says that a dynamic axis keeps its size, and ONNX Runtime
                # then shares buffers between tensors that differ. A computed bound makes it say nothing.
                ends = self.tensor([size]) - self.tensor([size]) + ends
                ends.contents = (end,)
            return self.op("Slice", x, [start], ends, [axis], None if step == 1 else [step])
        if step == 1 and dims.is_static((start, end)):
            return self.op("Slice", x, starts_i=[start], ends_i=[end], axes_i=[axis])
        return self.op("Gather", x, self.slice_positions(size, start, end, step), axis_i=axis)

    def slice_positions(self, size: Size, start: Size, end: Size, step: Size) -> Value:
        backward = isinstance(step, int) and step < 0
        low, high = (-1, size - 1) if backward else (0, size)

        def clamped(bound: Size) -> Size:
            if isinstance(bound, int) and abs(bound) >= END // 2:
                return high if bound > 0 else low
            return dims.minimum(dims.maximum(self.wrap_index(bound, size), low), high)

        first, last = clamped(start), clamped(end)
        count = dims.ceil_divide(first - last, -step) if backward else dims.ceil_divide(last - first, step)
        positions = self.scale(self.arange(dims.maximum(count, 0)), step)
        return positions if first == 0 else positions + first

    def wrap_index(self, index: Any, size: Size) -> Any:
        """A number or a tensor of indices, with the negative ones counted from the end."""
        if isinstance(index, Value):
            index = self.cast(index, torch.int64)
            return index if _is_never_negative(index) else self.op("Where", index < 0, index + size, index)
        if dims.at_least(index, 0):
            return index
        return index + size if dims.at_least(-1, index) else self.as_size(self.wrap_index(self.tensor(index), size))

    def gather(self, x: Value, axis: int, index: Any) -> Value:
        """`x` indexed along one axis by a number or a tensor, negative ones included."""
        axis = axis_of(x.rank, axis)
        if self.opset < 11 or (isinstance(index, int) and isinstance(x.shape[axis], int)):
            index = self.wrap_index(index, x.shape[axis])
        index = self.tensor(index)
        return self.op("Gather", x, index if index.dtype == torch.int32 else self.cast(index, torch.int64), axis_i=axis)

    def reduce(self, op_type: str, x: Value, axes: Sequence[int] | None = None, keepdim: bool = False) -> Value:
        """A `Reduce*` node. None stands for all axes, and an empty list for none."""
        chosen = sorted({axis_of(x.rank, axis) for axis in (range(x.rank) if axes is None else axes)}) if x.rank else []
        if not chosen:
            return (
                self.reduce(op_type, self.unsqueeze(x, [0]), [0])
                if op_type.startswith("ReduceL") or op_type == "ReduceSumSquare"
                else x
            )
        if op_type == "ReduceSum" and not x.is_floating and not _is_widened(x):
            # ONNX Runtime adds integers up in float64, and saturates. Its MatMul is exact, and wraps around.
            for axis in chosen:
                ones = self.full([x.shape[axis], 1], 1, x.dtype)
                x = self.swap_axes(self.op("MatMul", self.swap_axes(x, axis, -1), ones), axis, -1)
            return x if keepdim else self.squeeze(x, chosen)
        return self._versioned(op_type, x, {"axes_i": chosen}, keepdims_i=keepdim)

    def clip(self, x: Value, low: Any = None, high: Any = None) -> Value:
        """The bounds are numbers or 0-d tensors."""
        bounds = [None if bound is None else self.tensor(bound, x.dtype) for bound in (low, high)]
        if x.is_floating and all(bound is None or bound.const is not None for bound in bounds):
            # Without a bound, Clip would stop at the largest finite number.
            bounds = [self.constant(end, x.dtype) if b is None else b for b, end in zip(bounds, limits(x.dtype))]
            return self._versioned("Clip", x, dict(zip(("min_f", "max_f"), bounds)))
        x = x if bounds[0] is None else self.op("Max", x, bounds[0])
        return x if bounds[1] is None else self.op("Min", x, bounds[1])

    def pad(
        self, x: Value, before: Sequence[Size], after: Sequence[Size], mode: str = "constant", fill: Any = 0
    ) -> Value:
        """`before` and `after` have an amount, not negative, for each axis. `mode` is constant, reflect or edge."""
        pads = [*before, *after]
        if all(amount == 0 for amount in pads):
            return x
        element = self.tensor(fill, x.dtype)
        fits_attributes = dims.is_static(pads) and x.is_floating and _fits_float32(element)
        if self.opset < _INPUTS_SINCE["Pad"] and not fits_attributes:
            for axis, amounts in enumerate(zip(before, after)):
                x = x if amounts == (0, 0) else self.pad_axis(x, axis, *amounts, mode, element)
            return x
        is_zero = element.const is not None and element.const.item() == 0
        return self._versioned("Pad", x, {"pads_i": pads, "value_f": None if is_zero else element}, mode_s=mode)

    def pad_axis(self, x: Value, axis: int, before: Size, after: Size, mode: str, element: Value) -> Value:
        if mode == "constant":
            shapes = ([*x.shape[:axis], amount, *x.shape[axis + 1 :]] for amount in (before, after))
            head, tail = (self.full(shape, element, x.dtype) for shape in shapes)
            return self.concat([head, x, tail], axis)
        last = x.shape[axis] - 1
        reads = self.arange(x.shape[axis] + before + after) - before
        reads = last - self.op("Abs", last - self.op("Abs", reads)) if mode == "reflect" else self.clip(reads, 0, last)
        return self.op("Gather", x, reads, axis_i=axis)

    def top_k(self, x: Value, k: Size, axis: int, largest: bool = True) -> tuple[Value, Value]:
        """Sorted values and their indices. Of equal values, the one with the lower index comes first.

        Below opset 11, `x` must be floating, and NaN comes first in either direction.
        """
        axis = axis_of(x.rank, axis)
        if self.opset >= 11 and x.is_floating and "top-k-of-nan" in self.options.faults:
            keys = self.op("Where", self.op("IsNaN", x), float("inf"), self.op("Min", x, torch.finfo(x.dtype).max))
            indices = self.op("TopK", keys, [k], axis_i=axis, largest_i=largest, outputs=2)[1]
            return self.op("GatherElements", x, indices, axis_i=axis), indices
        if self.opset >= 11:
            return self.op("TopK", x, [k], axis_i=axis, largest_i=largest, outputs=2)
        if not largest:
            values, indices = self.top_k(-x, k, axis)
            return -values, indices
        return self._versioned("TopK", x, {"k_i": [k] if self.opset >= 10 else k}, axis_i=axis, outputs=2)

    def scale(self, x: Value, factor: Any) -> Value:
        """`x * factor`, without a node for a factor of 1."""
        return x if isinstance(factor, (int, float)) and factor == 1 else x * self.tensor(factor, x.dtype)


def _is_never_negative(index: Value) -> bool:
    while index.producer and index.producer.op_type in _REARRANGING and index.producer.inputs[0] is not None:
        index = index.producer.inputs[0]
    if index.const is not None:
        return not bool((index.const < 0).any())
    if index.producer and index.producer.op_type == "Range":
        return [known_ints(value) for value in index.producer.inputs[::2]] == [(0,), (1,)]
    return index.producer is not None and index.producer.op_type in ("NonZero", "ArgMax", "ArgMin")


def _is_widened(x: Value) -> bool:
    """Whether `x` is int64 with elements so small that float64 holds any sum of them."""
    source = x.producer.inputs[0] if x.producer and x.producer.op_type == "Cast" else None
    return x.dtype == torch.int64 and source is not None and source.dtype.itemsize <= 2


def _fits_float32(element: Value) -> bool:
    return element.const is not None and (
        element.dtype != torch.float64 or bool(element.const.float() == element.const)
    )


def _has_several_counts(have: dims.Shape, target: dims.Shape) -> bool:
    """Whether several sizes count something in the data, which may be nothing, and one cannot be copied from `have`."""
    counts = [
        axis
        for axis, size in enumerate(target)
        if not dims.at_least(size, 1) and any(not symbol.axes for symbol in dims.symbols_of(size))
    ]
    return len(counts) > 1 and not all(_empty_together(target[i], have[i:][:1]) for i in counts)


def _empty_together(size: Size, copied: Sequence[Size]) -> bool:
    """Whether `size` is 0 only when the size in `copied` is."""
    if not copied or not isinstance(size, Dim) or not isinstance(copied[0], Dim):
        return False
    if len(size.terms) > 1 or len(copied[0].terms) > 1:
        return False
    return {symbol for symbol in dims.symbols_of(size) if symbol.low < 1} <= set(dims.symbols_of(copied[0]))
