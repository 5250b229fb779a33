"""Undoes a forward pass's in-place writes to tensors that existed before it."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.patching import set_attribute
from torch_onnx_legacy.capture.isolation.skipped_arithmetic import ELEMENTWISE_CALLBACKS, Blanks, is_view
from torch_onnx_legacy.source.graph import Stored

# These update running statistics although their schemas declare no write.
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")
_address = releases.storage_address
_READ_ELEMENT = torch.ops.aten._local_scalar_dense.default
_CONVOLUTION = torch.ops.aten.convolution.default


def tracer_allowed() -> Any:
    """A context that lifts the ban on tracing which holds inside a dispatch mode and inside `torch.tensor`."""
    return releases.excluding(releases.TRACER, False)


class Interrupted(BaseException):
    """Unwinds the tracing thread when its caller has been interrupted."""


class _Effects(NamedTuple):
    written: list[tuple[int, str]]
    """The arguments, by position and name."""
    allocates: bool
    """Whether its results are new memory."""
    is_random: bool
    is_inert: bool
    """Whether it only makes a view, so that there is nothing to note or to skip."""


@functools.cache
def _effects(operator: Any) -> _Effects:
    schema = operator._schema
    arguments = enumerate(schema.arguments)
    written = [(index, a.name) for index, a in arguments if a.alias_info is not None and a.alias_info.is_write]
    is_new = [result.alias_info is None and str(result.type) == "Tensor" for result in schema.returns]
    allocates = bool(is_new) and all(is_new) and "unsafe" not in schema.name
    return _Effects(written, allocates, torch.Tag.nondeterministic_seeded in operator.tags, is_view(operator))


class WriteJournal(TorchDispatchMode):
    """Copies a storage just before the first write to it, so that weights which are only read cost nothing."""

    def __init__(self, blanks: Blanks | None = None) -> None:
        super().__init__()
        self._blanks = blanks
        self.interrupted = False
        self.on_read: Callable[[torch.Tensor, FrameType], None] | None = None
        """Told when C++ code, outside any traced operator, reads a tensor's one element."""
        self.on_operator: Callable[[], None] | None = None
        """Told before any other operator runs."""
        self.on_draw: Callable[[Any, Any, Callable[[], Any]], Any] | None = None
        """(operator, generator, compute): runs each random operator."""
        self.on_convolution: Callable[[Any, Any, Callable[[], Any]], Any] | None = None
        """(operator, args, compute): runs and records each convolution."""
        self._settled: set[int] = set()  # Storages that are new, or already saved.
        self._undo: list[Callable[[], Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports Dynamo, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.interrupted:
            raise Interrupted
        if func is _READ_ELEMENT and self.on_read and torch._C._get_tracing_state() is not None:
            self.on_read(args[0], sys._getframe(1))
        elif self.on_operator and func is not _READ_ELEMENT:
            self.on_operator()
        written, allocates, is_random, is_inert = _effects(func)
        if is_inert:
            return self._compute(func, args, kwargs)
        if written and not func._schema.returns and torch._C._get_tracing_state() is not None:
            raise TypeError(f"{func._schema.name} writes in place unseen by the tracer: use its out-of-place form")
        for index, name in written:
            target = args[index] if index < len(args) else kwargs.get(name)
            for tensor in target if isinstance(target, (list, tuple)) else (target,):
                self._save(tensor, torch.Tag.inplace_view in func.tags or index >= len(args))
        if len(args) == 8 and args[5] is True and func._schema.name in _BATCH_NORMS:
            self._save(args[3])
            self._save(args[4])
        if (generator := (kwargs or {}).get("generator")) is not None:
            self._undo.append(functools.partial(generator.set_state, generator.get_state()))
        compute: Callable[..., Any] = self._compute
        if allocates and args and isinstance(args[0], torch.Tensor) and torch._C._get_tracing_state() is not None:
            if func is _CONVOLUTION and self.on_convolution:
                return self.on_convolution(
                    func, args, functools.partial(self.__torch_dispatch__, func, types, args, {})
                )
            compute = self._compute_traced
        compute = compute if self._blanks is None else functools.partial(self._blanks.run, compute=compute)
        if is_random and self.on_draw:
            result = self.on_draw(func, generator, functools.partial(compute, func, args, kwargs))
        else:
            result = compute(func, args, kwargs)
        for tensor in (result if type(result) is tuple else (result,)) if allocates else ():
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
                self._settled.add(_address(tensor))
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func._op(*args, **kwargs) if kwargs else func._op(*args)

    def _save(self, tensor: Any, may_reshape: bool = False) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            return
        if may_reshape:
            self.save_data(tensor)
        blanks = self._blanks
        if (address := _address(tensor)) not in self._settled and not (blanks and blanks.is_writable(tensor)):
            self._settled.add(address)
            storage = releases.TensorBase.untyped_storage(tensor)  # The patched method counts as a read by the model.
            self._undo.append(functools.partial(_restore_storage, storage, storage.clone()))

    def watch_untraced_writes(self, undo: ExitStack) -> None:
        """Save a tensor before it is handed to code that can write to it without an operator."""

        def saving(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original, updated=())
            def method(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if self in _get_current_dispatch_mode_stack():  # In this thread.
                    with releases.unobserved():
                        self._save(x)
                return original(x, *args, **kwargs)

            return method

        for name in ("numpy", "__dlpack__", *ELEMENTWISE_CALLBACKS):
            set_attribute(undo, torch.Tensor, name, saving(getattr(torch.Tensor, name)))

    def preserve(self, adopt: Callable[[], list[Stored]]) -> list[tuple[torch.Tensor, Stored]]:
        """Each tensor that `adopt` returns, with what the file is to hold for it: a copy, if `adopt` wrote to any.

        What a module's own `train` writes, as LoRA's does to merge weights, is undone but belongs in the file.
        """
        writes, found = len(self._undo), adopt()
        keep = torch.Tensor.clone if len(self._undo) > writes else lambda tensor: tensor
        with _disable_current_modes():
            return [(x.tensor, Stored(keep(x.tensor.detach()), *x[1:4], x.tensor.requires_grad)) for x in found]

    def save_data(self, tensor: torch.Tensor) -> None:
        """Remember the tensor's shape, and which storage it has."""
        data: Any = releases.TensorBase.data
        self._undo.append(functools.partial(data.__set__, tensor, data.__get__(tensor)))

    @property
    def has_entries(self) -> bool:
        return bool(self._undo)

    def undo(self) -> None:
        if self._blanks is not None:
            self._blanks.end_run()
        while self._undo:
            self._undo.pop()()

    def _compute_traced(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The tracer passes over some operators, and records those that they call."""
        with tracer_allowed():
            return WriteJournal._compute(self, func, args, kwargs)


def _restore_storage(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
