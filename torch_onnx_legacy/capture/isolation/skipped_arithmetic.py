"""Skips large matrix products and convolutions in a trace, since the graph needs only the sizes of their results.

They give zeros instead. Those, and all tensors computed from them, are called blanks. If Python code or a size
depends on a blank's elements, or a blank outlives the trace, the trace runs again without skipping.
"""

import functools
import gc
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.source.graph import Stored
from torch_onnx_legacy.tensors.absence import LOAD_FIRST

aten = torch.ops.aten
_storage = releases.storage_of
_WORTH_SKIPPING = 1 << 26  # Multiplications, which take some milliseconds. A smaller model never runs twice.
_UNDISPATCHED_READS = ("tolist", "numpy", "__dlpack__", "data_ptr", "untyped_storage", "__repr__", "__format__")
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# Their results' sizes follow the elements of an argument, although PyTorch does not tag them so.
_UNTAGGED_READERS = ("aten::_pack_padded_sequence", "aten::_ctc_loss", "aten::_embedding_bag", "aten::_nested")


class ValuesNeeded(BaseException):
    """Unwinds a trace that cannot go on with blanks."""


class Blanks:
    """The storages of the blanks.

    With `stand_ins` for absent weights a second run would not help. Then only what is computed from those is
    skipped, and `StandIns.withdraw_from` checks afterwards that Python code read none of it.
    """

    def __init__(self, stand_ins: Sequence[torch.Tensor] = ()) -> None:
        self._stand_ins = set(map(_storage, stand_ins))
        self._storages = weakref.WeakSet(self._stand_ins)
        self._parameters = {_storage(tensor) for tensor in stand_ins if isinstance(tensor, torch.nn.Parameter)}
        self.is_final = self.is_in_use = bool(self._storages)
        self.was_read = False
        self._multiplications = 0

    def __contains__(self, arg: Any) -> bool:
        if isinstance(arg, torch.Tensor):
            return torch._C._has_storage(arg) and _storage(arg) in self._storages
        return isinstance(arg, (list, tuple)) and any(item in self for item in arg)

    def watch_reads(self, undo: ExitStack) -> None:
        def watched(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original, updated=())
            def method(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if self.is_in_use and x in self:
                    self._read()
                return original(x, *args, **kwargs)

            return method

        for name in _UNDISPATCHED_READS:
            set_attribute(undo, torch.Tensor, name, watched(getattr(torch.Tensor, name)))

    def run(self, func: Any, args: Any, kwargs: Any, compute: Callable[[Any, Any, Any], Any]) -> Any:
        """The operator's result: blank, or what `compute` gives."""
        is_blank = self.is_in_use and (args in self or (bool(kwargs) and [*kwargs.values()] in self))
        if (rule := _RULES.get(func)) and (is_blank or not self.is_final) and (found := _applied(rule, args)):
            sizes, multiplications = found
            if is_blank or self._is_worth_skipping(multiplications):
                self.is_in_use = True
                self._mark(result := self._blank(sizes, args))
                return result
        if not is_blank:
            return compute(func, args, kwargs)
        if _reads_elements(func) and (func is not aten.index.Tensor or _has_mask(args[1], self)):
            self._read()
        result = compute(func, args, kwargs)
        self._mark(result)
        if not func._schema.returns or func._schema.name.endswith("batch_norm"):
            self._mark(_written(func, args))
        return result

    def is_writable(self, tensor: torch.Tensor) -> bool:
        """Whether it is a blank, so that a write to it need not be undone."""
        if self._parameters and _storage(tensor) in self._parameters:
            raise RuntimeError(f"this writes to a parameter whose values are absent. {LOAD_FIRST}")
        return self.is_in_use and tensor in self

    def is_derived(self, stored: Stored) -> bool:
        """Whether the file would hold a blank. A buffer is none: what the model wrote to it has been undone."""
        return not stored.is_buffer and stored.tensor in self and _storage(stored.tensor) not in self._stand_ins

    def have_escaped(self) -> bool:
        """Whether something still holds a blank, now that the trace is over and the model has been restored."""
        for generation in range(3):
            releases.forget_freed()
            if self._storages:
                gc.collect(generation)
        releases.forget_freed()
        return bool(self._storages)

    def _is_worth_skipping(self, multiplications: int) -> bool:
        self._multiplications += multiplications
        return self._multiplications > _WORTH_SKIPPING

    def _blank(self, sizes: list[int], args: Any) -> torch.Tensor:
        return aten.zeros.default(sizes, dtype=args[0].dtype, device=args[0].device)

    def _read(self) -> None:
        if not self.is_final:
            self.was_read = True  # The model may catch the exception.
            raise ValuesNeeded

    def _mark(self, result: Any) -> None:
        if isinstance(result, (list, tuple)):
            for item in result:
                self._mark(item)
        elif isinstance(result, torch.Tensor):
            if torch._C._has_storage(result):
                self._storages.add(_storage(result))
            else:
                self._read()


def _written(func: Any, args: Any) -> list[Any]:
    if func._schema.returns:
        return args[3:5] if len(args) == 8 and args[5] is True else []  # Running statistics.
    return [arg for arg, p in zip(args, func._schema.arguments) if p.alias_info is not None and p.alias_info.is_write]


@functools.cache
def _reads_elements(func: Any) -> bool:
    """Whether a Python value or a result's size can follow an argument's elements."""
    name = func._schema.name
    if not name.startswith("aten::") or name.startswith(_UNTAGGED_READERS) or "quant" in name:
        return True
    if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
        return True
    return any("Tensor" not in str(result.type) for result in func._schema.returns) and "attention" not in name


def _has_mask(indices: list[Any], blanks: Blanks) -> bool:
    return any(index in blanks and index.dtype in (torch.bool, torch.uint8) for index in indices)


_Found = tuple[list[int], int] | None
"""The result's sizes, and the multiplications that it takes. None leaves the call, and any error, to PyTorch."""


def _applied(rule: Callable[..., _Found], args: Any) -> _Found:
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    is_plain = all(
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.dtype == tensors[0].dtype
        and x.is_cpu
        and x.layout == torch.strided
        and not x.is_nested
        for x in tensors
    )
    is_recorded = torch._C._get_tracing_state() is None  # The tracer is off inside an operator that it has recorded.
    return rule(*args) if is_plain and is_recorded and tensors[0].dtype in _FLOATS else None


def _product(rank: int, a: torch.Tensor, b: torch.Tensor) -> _Found:
    left, right = a.shape, b.shape
    if len(left) != rank or len(right) != rank or left[:-2] != right[:-2] or left[-1] != right[-2]:
        return None
    return [*left[:-1], right[-1]], math.prod(left) * right[-1]


def _added_product(rank: int, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> _Found:
    found, sizes = _product(rank, a, b), bias.shape
    fits = found and len(sizes) <= rank and all(own in (1, size) for own, size in zip(sizes[::-1], found[0][::-1]))
    return found if fits else None


def _convolution(x: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any) -> _Found:
    """An empty batch gives PyTorch's own checks and sizes."""
    if x.dim() < 3 or not all(_is_row_major(tensor) for tensor in (x, weight)):
        return None  # The result's strides could be those of channels last.
    empty = aten.convolution.default(x[:0], weight, bias, *settings[:6])
    sizes = [x.shape[0], *empty.shape[1:]]
    return sizes, math.prod(sizes) * math.prod(weight.shape[1:])


def _is_row_major(x: torch.Tensor) -> bool:
    sizes = x.shape
    return 0 not in sizes and all(stride == math.prod(sizes[axis + 1 :]) for axis, stride in enumerate(x.stride()))


_RULES: dict[Any, Callable[..., _Found]] = {
    aten.mm.default: functools.partial(_product, 2),
    aten.bmm.default: functools.partial(_product, 3),
    aten.addmm.default: functools.partial(_added_product, 2),
    aten.baddbmm.default: functools.partial(_added_product, 3),
    aten.convolution.default: _convolution,
    aten._convolution.default: _convolution,
}
