"""`Recorder`, through which the patches pause the tracer, look up a tensor's variable and add nodes to the graph."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.isolation.model_state import ModelState, has_parts
from torch_onnx_legacy.capture.isolation.write_journal import WriteJournal, tracer_allowed
from torch_onnx_legacy.capture.recording import argument_parser, arithmetic
from torch_onnx_legacy.capture.recording.jit_reader import JitReader
from torch_onnx_legacy.capture.schemas import operator_of
from torch_onnx_legacy.source import numbers
from torch_onnx_legacy.source.foresight import Foresight
from torch_onnx_legacy.source.graph import Frozen, Graph, Node, Operator, Scope, Stored, Var, hint_of, variables
from torch_onnx_legacy.source.location import Stacks

_value_of, _set_value, _tracer = (
    releases.find(f"torch._C:{name}") for name in ("_get_value_trace", "_set_value_trace", "_get_tracing_state")
)


class _Local(threading.local):
    recorder: "Recorder | None" = None


_local = _Local()


def active() -> "Recorder | None":
    """The recorder, if this thread is tracing the model's own code now. Other threads use torch undisturbed."""
    return recorder if (recorder := _local.recorder) is not None and _tracer() is not None else None


def in_tracing_thread() -> bool:
    return _local.recorder is not None


def journal() -> WriteJournal | None:
    return _local.recorder.journal if _local.recorder is not None else None


def number_tensor(number: bool | int | float) -> torch.Tensor:
    dtype = torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float64
    return torch.tensor(number, dtype=dtype, device="cpu")


def _set_tracer(tracer: Any) -> None:
    if not releases.is_excluded(releases.TRACER):
        return torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]
    with tracer_allowed():
        _set_tracer(tracer)


class _Pause:
    """A trace has thousands, and `contextlib` would take longer than the rest."""

    __slots__ = ("_recorder", "_was_paused")

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._was_paused = recorder, recorder.is_paused

    def __enter__(self) -> None:
        _set_tracer(None)
        self._recorder.is_paused = True
        try:
            self._recorder.reader.catch_up()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: Any) -> None:
        self._recorder.is_paused = self._was_paused
        _set_tracer(self._recorder.tracer)


class Recorder:
    def __init__(
        self,
        state: ModelState,
        journal: WriteJournal,
        read_attribute: Callable[[str], Any],
        foresee: Callable[[Graph], Foresight],
    ) -> None:
        self.tracer: Any = _tracer()
        self.reader = JitReader(self.tracer.graph(), read_attribute)
        self.state = state
        self.journal = journal
        self.script_memo: dict[Any, Any] = {}
        """What calls of TorchScript keep for later ones."""
        self._foresee = foresee
        self._parsed: set[Node] = set()
        self._indices: list[tuple[Node, FrameType, int]] = []
        self.is_paused = False
        self._stacks = Stacks()
        journal.on_read, journal.on_convolution = self._note_parsed, self._convolve
        _local.recorder = self

    def paused(self) -> "_Pause":
        """A context in which torch runs unrecorded, with the source graph up to date."""
        return _Pause(self)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Within `paused`, record again."""
        _set_tracer(self.tracer)
        self.is_paused = False
        try:
            yield
        finally:
            self.is_paused = True
            _set_tracer(None)
            self.reader.catch_up()

    @functools.cached_property
    def foresight(self) -> Foresight:
        return self._foresee(self.reader.graph)

    def represent(self, tensor: torch.Tensor, arg: Any) -> torch.Tensor:
        """From now on `tensor` stands for `arg`."""
        _set_value(tensor, value := self.reader.jit.addInput())
        self.reader.args[value] = arg
        return tensor

    def adopt(self, take_in: Callable[[], list[Stored]]) -> None:
        """Give variables to the tensors that `take_in` finds as it puts their modules in the export's mode."""
        with self.paused():
            found = self.journal.preserve(take_in)
            with releases.unobserved():
                variables = [Var(hint_of(tensor)) for tensor, _ in found]
        for var, (tensor, stored) in zip(variables, found):
            self.reader.graph.stored[var] = stored
            self.represent(tensor, var)
        for tensor, _ in found:
            # What torchao computes below the tracer, such as an embedding, is recorded as an operator on this tensor.
            if has_parts(tensor) and type(tensor).dequantize is not torch.Tensor.dequantize:
                _set_value(tensor, _value_of(tensor.dequantize()))

    def arg(self, tensor: torch.Tensor) -> Any:
        """What `tensor` stands for in the source graph."""
        if not self.reader.is_up_to_date():
            self._catch_up()
        return self.peek(tensor)

    def peek(self, tensor: torch.Tensor) -> Any:
        """The same for a caller that is about to pause: the graph may still lack the tracer's last nodes."""
        if (known := self.reader.args.get(value := _value_of(tensor))) is not None:
            return known
        with self.paused():
            return self.reader.arg(value)

    def number(self, tensor: Any) -> Any:
        """The Python number that `tensor` is in eager code, or None if it is a tensor there too."""
        if not isinstance(tensor, torch.Tensor) or tensor.dim():
            return None
        return arithmetic.example(self.arg(tensor))

    def switch_scope(self, scope: Scope) -> None:
        if not self.reader.is_up_to_date():
            self._catch_up()
        self.reader.scope = scope

    def _catch_up(self) -> None:
        with self.paused():
            pass

    def compute(self, name: str, *operands: Any, frame: FrameType) -> torch.Tensor:
        """An operation on Python numbers that tensors do not offer."""
        args = [self.arg(operand) if isinstance(operand, torch.Tensor) else operand for operand in operands]
        with self.paused():
            result = self.reader.compute(
                numbers.NUMBER_OPERATORS[name], args, self.reader.scope, self._stacks.text(frame)
            )
            tensor = number_tensor(arithmetic.example(result))
        return self.represent(tensor, result)

    def derive(self, operator: Operator, args: list[Any], number: Any, frame: FrameType) -> Var:
        node = self.reader.append(operator, args, [Var(number=number)], self.reader.scope, self._stacks.text(frame))
        return node.outputs[0]

    def record(self, operator: Operator, args: list[Any], frame: FrameType, compute: Callable[[], Any]) -> Any:
        """Run a call that gives a tensor or a tuple of them, and add its node in the tracer's place."""
        try:
            with _Pause(self):
                results = result if type(result := compute()) is tuple else (result,)
                outputs = [*map(Var, map(hint_of, results))]
        except Exception:  # The model may catch it, and then goes on by what the sizes were.
            for var in variables(args):
                read = self.sizes(var, range(len(var.hint.sizes)), frame) if var.hint else var
                self.freeze(Frozen.NUMBER, read, frame)
            raise
        self.reader.append(operator, args, outputs, self.reader.scope, self._stacks.text(frame))
        for x, var in zip(results, outputs):
            self.represent(x, var)
        return result

    def _convolve(self, func: Any, args: Any, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The tracer would record only an inner operator, which cannot be skipped."""
        with tracer_allowed():
            traced = [self.arg(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        return self.record(operator_of(func), traced, sys._getframe(2), compute)

    def item(self, x: torch.Tensor, frame: FrameType) -> torch.Tensor:
        """A tensor's one element as a traced number."""
        arg = self.arg(x)
        with self.paused():
            tensor = number_tensor(number := x.item())
        return self.represent(tensor, self.derive(numbers.ITEM, [arg], number, frame))

    def freeze(self, kind: Frozen, arg: Any, frame: FrameType, *details: Any, is_index: bool = False) -> Node | None:
        """A read by `__index__` is the argument parser's if an operator runs before `frame` has moved on."""
        if not isinstance(arg, (Var, list)):
            return None
        node = self.reader.append(kind.operator, [arg, *details], [], self.reader.scope, self._stacks.text(frame))
        if is_index:
            self._indices.append((node, frame, frame.f_lasti))
            self.journal.on_operator = self._settle_indices
        return node

    def _settle_indices(self) -> None:
        if not self.is_paused:
            self._parsed.update(node for node, frame, offset in self._indices if frame.f_lasti == offset)
            self._indices.clear()
            self.journal.on_operator = None

    def freeze_sizes(self, tensor: torch.Tensor, axes: Sequence[int], frame: FrameType) -> None:
        if isinstance(arg := self.arg(tensor), Var) and arg.hint is not None:
            self.freeze(Frozen.NUMBER, self.sizes(arg, axes, frame), frame)

    def sizes(self, var: Var, axes: Iterable[int], frame: FrameType) -> list[Var]:
        assert var.hint is not None
        return [self.derive(numbers.SIZE, [var, axis], var.hint.sizes[axis], frame) for axis in axes]

    def _note_parsed(self, tensor: torch.Tensor, frame: FrameType) -> None:
        with tracer_allowed():
            self._parsed.update(filter(None, [self.freeze(Frozen.NUMBER, self.arg(tensor), frame)]))

    def finish(self) -> None:
        with self.paused():
            argument_parser.settle(self.reader.graph, self._parsed)
