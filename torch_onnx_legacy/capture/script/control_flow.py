"""Interprets `prim::If` and `prim::Loop`: inlined if the condition is the same for all inputs, else as If or Loop."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_onnx_legacy.capture.isolation.write_journal import Interrupted
from torch_onnx_legacy.capture.script import lists, merging
from torch_onnx_legacy.capture.script.merging import Maybe, Pattern, Same, Slot
from torch_onnx_legacy.capture.script.recording import Attempt, Recording
from torch_onnx_legacy.capture.script.values import Box, Unmergeable, Unreachable, argument_of, example_of, next_serial
from torch_onnx_legacy.errors import CaptureError
from torch_onnx_legacy.source.graph import IF, LOOP, Block, Var

Run = Callable[..., list[Any]]

_ENDLESS = 2**63 - 1  # The trip count of a `while`.
_MOST_UNROLLED = 256
_ADVICE = "Give it one dtype and rank, or for a container one form, on every path."
# These complete "This line ...", and lowering names what decides.
_NOT_EMPTY = "is exported without its branch for a size of 0, so the file is wrong for that."
_AT_LEAST_ONCE = "is exported as a loop that runs at least once, so the file is wrong when it should not run."
_SAME_FORM = "Give it one dtype and rank, also when it is empty."


class _Outcome(NamedTuple):
    values: tuple[Any, ...]
    attempt: Attempt


class _State:
    """Which of a block's results, and of the outer lists and dicts that it changes, are outputs of the If or Loop."""

    def __init__(self, first: _Outcome) -> None:
        self._first = first
        self.values: Pattern = Same(first.values, first.attempt.content)
        self.boxes: dict[Box, Pattern] = {}
        self.widen(first)

    def widen(self, outcome: _Outcome) -> bool:
        """Make room for another outcome. Returns whether that changed anything."""
        before, view = self._patterns(), outcome.attempt.content
        for box in outcome.attempt.after:
            self.boxes.setdefault(box, Same(self._first.attempt.content(box), self._first.attempt.content))
        self.values = merging.widen(self.values, outcome.values, view)
        self.boxes = {box: merging.widen(pattern, view(box), view) for box, pattern in self.boxes.items()}
        return before != self._patterns()

    def _patterns(self) -> list[Pattern]:
        return [self.values, *self.boxes.values()]

    def slots(self) -> list[Slot]:
        return [slot for pattern in self._patterns() for slot in merging.slots(pattern)]

    def extract(self, outcome: _Outcome) -> list[Any]:
        view = outcome.attempt.content
        values = [outcome.values, *map(view, self.boxes)]
        return [part for pair in zip(self._patterns(), values) for part in merging.extract(*pair, view)]

    def fresh(self, outcome: _Outcome) -> list[Any]:
        return [merging.fresh(*pair) for pair in zip(self.slots(), self.extract(outcome))]

    def arguments(self, rec: Recording, outcome: _Outcome) -> list[Any]:
        """What goes into the slots. The nodes that this takes become the outcome's last ones."""
        more, pairs = rec.begin(), zip(self.slots(), self.extract(outcome))
        parts = [lists.stored(rec, part, slot.sample) if slot.is_list else part for slot, part in pairs]
        rec.take_back(more)
        outcome.attempt.nodes += more.nodes
        return argument_of(parts)

    def install(self, rec: Recording, parts: Sequence[Any]) -> list[Any]:
        """Put these into the slots. Returns the block's values."""
        pending = iter(parts)
        values = merging.fill(self.values, pending, rec.stack)
        for box, pattern in self.boxes.items():
            rec.replace(box, merging.fill(pattern, pending, rec.stack))
        return list(values)


def _tried(rec: Recording, run: Run, *, serial: int | None = None, keeps_elements: bool, **settings: Any) -> _Outcome:
    attempt = rec.begin(serial)
    try:
        with rec.setting(block_serial=attempt.serial, **settings):
            values = tuple(run())
    except BaseException:
        rec.take_back(attempt)
        raise
    rec.take_back(attempt, keeps_elements=keeps_elements)
    return _Outcome(values, attempt)


def branch(rec: Recording, condition: Any, then: Run, otherwise: Run, *, insists: bool = True) -> list[Any]:
    """Run an `if`. If no ONNX If can hold its results, raise `Unmergeable`, or with `insists` pin `condition`."""
    if (known := rec.known(condition)) is not None:
        return then() if known else otherwise()
    then, otherwise = _settling(then, condition, True), _settling(otherwise, condition, False)
    taken, other = (then, otherwise) if condition.number else (otherwise, then)
    try:
        second = _tried(rec, other, keeps_elements=False, is_real=False)
    except Unreachable:
        return taken()
    whole = rec.begin()
    try:
        first = _tried(rec, taken, keeps_elements=True)
        (state := _State(first)).widen(second)
    except Unreachable:
        rec.take_back(whole)
        return other()
    except Unmergeable as error:
        rec.take_back(whole)
        if not insists:
            raise
        if _excludes_only_empty(rec, condition):
            rec.assume(condition, f"{_NOT_EMPTY} {error} {_SAME_FORM}")
        else:
            rec.pin(condition, f"Its condition depends on the inputs. {error} {_ADVICE}")
        return taken()
    rec.keep(whole)
    outcomes = (first, second) if condition.number else (second, first)
    results = [state.arguments(rec, outcome) for outcome in outcomes]
    parts = state.fresh(first)
    blocks = [Block([], outcome.attempt.nodes, outputs) for outcome, outputs in zip(outcomes, results)]
    rec.emit(IF, [condition], argument_of(parts), blocks)
    return state.install(rec, [_flag(rec, condition, *triple) for triple in zip(parts, *results)])


def branch_if_exact(rec: Recording, condition: Var, then: Run, otherwise: Run) -> list[Any] | None:
    """As `branch`, but if that fails or has to pin a value, undo it and return None."""
    attempt, fixings = rec.begin(), rec.fixings
    with contextlib.suppress(Unmergeable, Unreachable, CaptureError):
        results = branch(rec, condition, then, otherwise, insists=False)
        if rec.fixings == fixings:
            rec.keep(attempt)
            return results
    rec.take_back(attempt)
    return None


def _settling(run: Run, condition: Var, holds: bool) -> Run:
    """In a branch of `if x is None`, replace the optional `x` among the results by None or by its value."""
    tested, is_true = _without_negations(condition, holds)

    def settled(value: Any) -> Any:
        if not isinstance(value, Maybe):
            return value
        flag, is_present = _without_negations(value.is_present, is_true)
        return value if flag is not tested else value.value if is_present else None

    return lambda: [settled(value) for value in run()]


def _without_negations(flag: Any, truth: bool) -> tuple[Any, bool]:
    """`(not not not x, True)` gives `(x, False)`."""
    while isinstance(flag, Var) and (node := flag.producer) is not None and node.operator.name == "number::not":
        flag, truth = node.args[0], not truth
    return flag, truth


def _excludes_only_empty(rec: Recording, condition: Var) -> bool:
    """Whether it asks if a size is 0, which the example's is not. As in a trace, a warning is then enough."""
    node = condition.producer
    if node is None or node.operator.name not in ("number::gt", "number::eq", "number::ne") or node.args[1] != 0:
        return False
    return isinstance(size := node.args[0], Var) and size.number != 0 and rec.recorder.foresight.is_natural(size)


def _flag(rec: Recording, condition: Var, part: Any, if_true: Any, if_false: Any) -> Any:
    """`break`, `return` and optional values leave many results that only repeat the condition."""
    if type(if_true) is bool and type(if_false) is bool and if_true != if_false:
        return condition if if_true else rec.compute("not", condition)
    return part


@dataclasses.dataclass(frozen=True)
class _Progress:
    count: int
    condition: Any
    values: Sequence[Any]


class Loop:
    def __init__(self, rec: Recording, trips: Any, body: Run) -> None:
        """`body` takes (iteration, *carried) and gives (condition, *carried)."""
        self._rec, self._body = rec, body
        self._trips = trips if (known := rec.known(trips)) is None else known

    def run(self, condition: Any, values: Sequence[Any]) -> list[Any]:
        rec, start = self._rec, _Progress(0, condition, values)
        if rec.follows_example:
            return list(self._unrolled(start).values)
        is_long = isinstance(self._trips, int) and _MOST_UNROLLED < self._trips < _ENDLESS
        attempt = rec.begin()
        progress = self._unrolled(start, 1 if is_long else _MOST_UNROLLED)
        goes_on = rec.known(self._goes_on(progress))
        # One body is better than a first trip and a body, and than very many trips.
        if goes_on or (goes_on is None and progress.count == 1):
            rec.take_back(attempt)
            try:
                return self._recorded(start, could_unroll=bool(goes_on))
            except Unmergeable:
                progress = self._unrolled(start)
        else:
            rec.keep(attempt)
        return self._rest(progress)

    def _goes_on(self, progress: _Progress) -> Any:
        return self._rec.compute("and", progress.condition, self._rec.compute("lt", progress.count, self._trips))

    def _step(self, progress: _Progress) -> _Progress:
        if self._rec.recorder.journal.interrupted:  # A loop on numbers alone runs no operator that would notice.
            raise Interrupted
        condition, *values = self._body(progress.count, *progress.values)
        return _Progress(progress.count + 1, condition, values)

    def _unrolled(self, progress: _Progress, most: int = _ENDLESS) -> _Progress:
        """After the trips that every input makes."""
        while progress.count < most and self._rec.known(self._goes_on(progress)):
            progress = self._step(progress)
        return progress

    def _rest(self, progress: _Progress) -> list[Any]:
        rec = self._rec
        if rec.known(goes_on := self._goes_on(progress)) is not None:
            return list(progress.values)
        try:
            return self._recorded(progress)
        except Unmergeable as error:
            why = str(error)
        if progress.count == 0 and example_of(goes_on):
            # Often only the first trip differs, as when it appends to `torch.empty(0)`.
            rec.assume(goes_on, f"{_AT_LEAST_ONCE} {why} {_SAME_FORM}")
            return self._rest(self._step(progress))
        reason = f"Its number of trips depends on the inputs. {why} {_ADVICE}"
        while rec.pin(self._goes_on(progress), reason) and rec.is_real:
            progress = self._step(progress)
        return list(progress.values)

    def _recorded(self, start: _Progress, could_unroll: bool = False) -> list[Any]:
        rec, serial, fixings = self._rec, next_serial(), self._rec.fixings
        before = _Outcome(tuple(start.values), Attempt(0, serial))
        state = _State(before)
        inputs: list[Any] = []
        conditions: list[Any] = []

        def trip() -> list[Any]:
            inputs[:] = [Var(number=0), *state.fresh(before)]
            iteration = rec.compute("add", inputs[0], start.count) if start.count else inputs[0]
            results = self._body(iteration, *state.install(rec, inputs[1:]))
            conditions[:] = results[:1]
            return results[1:]

        try:
            while state.widen(last := _tried(rec, trip, serial=serial, keeps_elements=False, is_real=False)):
                pass
        except Unreachable:
            if rec.known(self._goes_on(start)) or (rec.is_real and example_of(self._goes_on(start))):
                self._step(start)  # Raises the script's own error.
            return list(start.values)
        if could_unroll and (rec.fixings > fixings or any(slot.is_list for slot in state.slots())):
            raise Unmergeable
        outputs, initial = state.arguments(rec, last), state.arguments(rec, before)
        rec.recorder.reader.graph.nodes += before.attempt.nodes
        parts = state.fresh(self._on_the_example(start, serial) if rec.is_real else last)
        trips = rec.compute("sub", self._trips, start.count) if start.count else self._trips
        body = Block(argument_of(inputs), last.attempt.nodes, [*argument_of(conditions), *outputs])
        args = [None if self._trips == _ENDLESS else trips, start.condition, *initial]
        rec.emit(LOOP, args, argument_of(parts), [body])
        return state.install(rec, parts)

    def _on_the_example(self, start: _Progress, serial: int) -> _Outcome:
        def run() -> list[Any]:
            return list(self._unrolled(start).values)

        return _tried(self._rec, run, serial=serial, keeps_elements=True, follows_example=True)
