"""Skips a model's heavy arithmetic in a trace, since the graph needs only the sizes of its results.

Large matrix products and convolutions give zeros. Those, and all tensors computed from them, are called blanks. Layers
that take a blank are skipped too, and the zeros are only written once some other operator reads them. If Python code or
a size depends on a blank's elements, or a blank outlives the trace, the trace runs again without skipping.
"""

import enum
import functools
import gc
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation import layouts
from torch_onnx_legacy.capture.isolation.layouts import Layouts
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.source.graph import Stored
from torch_onnx_legacy.tensors.absence import LOAD_FIRST

ELEMENTWISE_CALLBACKS = ("apply_", "map_", "map2_")
"""Methods that overwrite each element with what a Python function makes of it."""
_storage = releases.storage_of
_WORTH_SKIPPING = 1 << 26  # Multiplications, which take some milliseconds. A smaller model never runs twice.
_UNDISPATCHED_READS = ("tolist", "numpy", "__dlpack__", "data_ptr", "untyped_storage", "__repr__", "__format__")
# Their results' sizes follow the elements of an argument, although PyTorch does not tag them so.
_UNTAGGED_READERS = ("aten::_pack_padded_sequence", "aten::_ctc_loss", "aten::_embedding_bag", "aten::_nested")
_LAYERS = re.compile(  # Beside those that PyTorch tags as pointwise.
    "(native_batch|layer|native_group)_norm$|softmax$|attention_for_cpu$|_pool.d|upsample|gelu|hard|leaky|::(mean|cat)$"
)
_INDEX, _COPY = torch.ops.aten.index.Tensor, torch.ops.aten.copy_.default
Compute = Callable[[Any, Any, Any], Any]


class ValuesNeeded(BaseException):
    """Unwinds a trace that cannot go on with blanks."""


class _Kind(enum.Enum):
    PRODUCT = enum.auto()
    LAYER = enum.auto()
    """It computes new floats from floats, and no value makes it fail."""
    IN_PLACE = enum.auto()
    """The same, into its first argument."""
    OTHER = enum.auto()


class Blanks:
    """The storages of the blanks.

    With `stand_ins` for absent weights a second run would not help. Then only what is computed from those is
    skipped, and `StandIns.withdraw_from` checks afterwards that Python code read none of it.
    """

    def __init__(self, stand_ins: Sequence[torch.Tensor] = (), known: Layouts | None = None) -> None:
        self._stand_ins = set(map(_storage, stand_ins))
        self._storages = weakref.WeakSet(self._stand_ins)
        self._unwritten: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()
        self._parameters = {_storage(tensor) for tensor in stand_ins if isinstance(tensor, torch.nn.Parameter)}
        self.is_final = self.is_in_use = bool(self._storages)
        self.was_read = False
        self.known: Layouts = {} if known is None else known
        self._multiplications = 0

    def __contains__(self, arg: Any) -> bool:
        if isinstance(arg, torch.Tensor):
            return releases.has_storage(arg) and _storage(arg) in self._storages
        if isinstance(arg, (list, tuple)):
            for item in arg:
                if type(item) is not int and item in self:
                    return True
        return False

    def watch_reads(self, undo: ExitStack) -> None:
        def watched(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original, updated=())
            def method(*args: Any, **kwargs: Any) -> Any:
                if self.is_in_use and args in self:
                    self._read()
                    self.write_out(args)
                return original(*args, **kwargs)

            return method

        for name in (*_UNDISPATCHED_READS, *ELEMENTWISE_CALLBACKS):
            set_attribute(undo, torch.Tensor, name, watched(getattr(torch.Tensor, name)))

    def run(self, func: Any, args: Any, kwargs: Any, compute: Compute) -> Any:
        """The result of an operator that is no view: blank, or what `compute` gives."""
        if (kind := _kind_of(func)) is not _Kind.PRODUCT and not self.is_in_use:
            return compute(func, args, kwargs)
        given = [*args, *kwargs.values()] if kwargs else args
        is_blank = self.is_in_use and given in self
        may_skip = kind is not _Kind.OTHER if is_blank else kind is _Kind.PRODUCT and not self.is_final
        # The tracer is off inside an operator that it has recorded.
        may_skip = may_skip and torch._C._get_tracing_state() is None and not _updates_statistics(args)
        if may_skip and (call := layouts.call_of(func, args, kwargs)):
            if call not in self.known and (known := layouts.by_rule(func, args, kwargs or {})):
                self.known[call] = known
            known = self.known.get(call)
            if is_blank or (known and self._is_worth_skipping(known.multiplications)):
                return self._skipped(call, func, args, kwargs, compute)
        if not is_blank:
            return compute(func, args, kwargs)
        if _reads_elements(func) and (func is not _INDEX or _has_mask(args[1], self)):
            self._read()
        return self._computed(func, args, kwargs, compute)

    def _computed(self, func: Any, args: Any, kwargs: Any, compute: Compute) -> Any:
        self.write_out([args, [*kwargs.values()]] if kwargs else args)
        self._mark(result := compute(func, args, kwargs))
        if not func._schema.returns or func._schema.name.endswith("batch_norm"):
            self._mark(_written(func, args))
        return result

    def _skipped(self, call: Any, func: Any, args: Any, kwargs: Any, compute: Compute) -> Any:
        """But for the first call of its kind, which tells the results' layouts, or fails."""
        self.is_in_use, label = True, self._label(func, args, kwargs)
        if (known := self.known.get(call)) is None:
            result = self._computed(func, args, kwargs, compute)
            if (known := layouts.of_results(result if isinstance(result, tuple) else (result,))) is None:
                return result
            self.known[call] = known
        is_in_place = _kind_of(func) is _Kind.IN_PLACE
        if is_in_place and self._is_whole(args[0]):
            return self._as_blanks(args[:1], label)
        if is_in_place:
            return self._computed(_COPY, (args[0], self._as_blanks([torch.empty_like(args[0])], label)), {}, compute)
        return self._as_blanks([layout.allocate() for layout in known.layouts], label)

    def _label(self, func: Any, args: Any, kwargs: Any) -> int:
        return 0

    def _as_blanks(self, results: Sequence[torch.Tensor], label: int) -> Any:
        for result in results:
            self._storages.add(storage := _storage(result))
            self._unwritten[storage] = result.dtype
        return results[0] if len(results) == 1 else tuple(results)

    def _is_whole(self, x: torch.Tensor) -> bool:
        """Whether it is all of a blank's memory, so that a write to it leaves nothing of the old elements."""
        is_dense = x.is_contiguous() or (x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last))
        is_all = is_dense and x.numel() * x.itemsize == releases.TensorBase.untyped_storage(x).nbytes()
        return is_all and x in self and _storage(x) not in self._stand_ins

    def write_out(self, arg: Any) -> None:
        """Give their elements to the blanks in it."""
        if isinstance(arg, (list, tuple)):
            for item in arg if self._unwritten else ():
                self.write_out(item)
        elif arg in self and (dtype := self._unwritten.pop(key := _storage(arg), None)):
            memory = releases.TensorBase.untyped_storage(arg)
            with releases.unobserved():
                self._fill(key, torch.empty(0, dtype=dtype, device="cpu").set_(memory))

    def _fill(self, storage: Any, elements: torch.Tensor) -> None:
        elements.zero_()

    def end_run(self) -> None:
        """The model's own tensors are about to get their elements back, and must keep them."""
        self._unwritten.clear()

    def is_writable(self, tensor: torch.Tensor) -> bool:
        """Whether it stands in for an absent buffer, so that a write to it need not be undone."""
        if self._parameters and _storage(tensor) in self._parameters:
            raise RuntimeError(f"this writes to a parameter whose values are absent. {LOAD_FIRST}")
        return _storage(tensor) in self._stand_ins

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

    def _read(self) -> None:
        if not self.is_final:
            self.was_read = True  # The model may catch the exception.
            raise ValuesNeeded

    def _mark(self, result: Any) -> None:
        if isinstance(result, (list, tuple)):
            for item in result:
                self._mark(item)
        elif isinstance(result, torch.Tensor):
            if releases.has_storage(result):
                self._storages.add(_storage(result))
            else:
                self._read()


def is_view(func: Any) -> bool:
    name, results = func._schema.name, func._schema.returns
    is_alias = any(x.alias_info is not None for x in results) and not func._schema.is_mutable
    return name == "aten::_unsafe_view" or (is_alias and "lift" not in name and not _reads_elements(func))


@functools.cache
def _kind_of(func: Any) -> _Kind:
    if func in layouts.PRODUCTS:
        return _Kind.PRODUCT
    name, results = func._schema.name, func._schema.returns
    if not results or _reads_elements(func):
        return _Kind.OTHER
    if name.endswith("_"):
        functional = getattr(getattr(torch.ops.aten, name[6:-1], None), func._overloadname, None)
        return _Kind.IN_PLACE if functional is not None and _kind_of(functional) is _Kind.LAYER else _Kind.OTHER
    is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name
    if is_random or func._schema.is_mutable:
        return _Kind.OTHER
    return _Kind.LAYER if torch.Tag.pointwise in func.tags or _LAYERS.search(name) else _Kind.OTHER


def _updates_statistics(args: Any) -> bool:
    return len(args) == 8 and args[5] is True


def _written(func: Any, args: Any) -> list[Any]:
    if func._schema.returns:
        return args[3:5] if _updates_statistics(args) else []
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
