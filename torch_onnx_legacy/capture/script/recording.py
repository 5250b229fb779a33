"""Adds the interpreter's nodes to the source graph, and can undo a trial run of a branch or of a loop's body."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_onnx_legacy import releases
from torch_onnx_legacy.capture.libraries.torchvision import is_only_a_shortcut
from torch_onnx_legacy.capture.recording.recorder import Recorder
from torch_onnx_legacy.capture.script.values import (
    STALE,
    Box,
    List,
    Tensor,
    Text,
    Unreachable,
    Varying,
    argument_of,
    example_of,
    next_serial,
    of_example,
)
from torch_onnx_legacy.source import numbers, sequences
from torch_onnx_legacy.source.graph import Block, Frozen, Node, Operator, Stored, Var, hint_of


@dataclasses.dataclass
class Attempt:
    """The nodes and the writes since `Recording.begin`, which can be kept, undone, or made into a block."""

    start: int
    serial: int
    """Younger objects were made within it."""
    before: dict[Box, Any] = dataclasses.field(default_factory=dict)
    after: dict[Box, Any] = dataclasses.field(default_factory=dict)
    overwritten: dict[Any, tuple[torch.Tensor, torch.Tensor]] = dataclasses.field(default_factory=dict)
    nodes: list[Node] = dataclasses.field(default_factory=list)

    def content(self, box: Box) -> Any:
        """A container's content at the end of an attempt that has been taken back."""
        return self.after.get(box, box.content)


class Recording:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.stack = ""
        self.statement = "TorchScript"
        """The operator that is being run."""
        self.is_real = True
        """Whether the example comes this way. Elsewhere its values mean nothing, and operators may fail on them."""
        self.follows_example = False
        """Whether this run is only for the example's results, so that every condition counts as known."""
        self.block_serial = -1
        """Tensors that are older come from outside the block that is being recorded."""
        self.fixings = 0
        self.picked_from: dict[Var, List] = {}
        """For a tensor out of a list whose length varies, that list."""
        self._attempts: list[Attempt] = []

    @contextlib.contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def emit(self, operator: Operator, args: Sequence[Any], outputs: list[Var], blocks: Sequence[Block] = ()) -> Node:
        reader = self.recorder.reader
        node = reader.append(operator, argument_of(args), outputs, reader.scope, self.stack)
        if blocks:
            node.blocks = blocks
            reader.from_inputs.update(outputs)
        return node

    def derive(self, operator: Operator, args: Sequence[Any], example: Any) -> Any:
        """Add a node with one result: a tensor or a number, as on the example."""
        result = of_example(example)
        self.emit(operator, args, [argument_of(result)])
        return result

    def constant(self, tensor: torch.Tensor) -> Tensor:
        self.recorder.reader.graph.stored[var := Var(hint_of(tensor))] = Stored(tensor.detach())
        return Tensor(var, tensor)

    def compute(self, name: str, *operands: Any) -> Any:
        """An operation on Python numbers."""
        operator = numbers.NUMBER_OPERATORS[name]
        assert operator.function is not None
        is_fixed = not any(isinstance(operand, Var) for operand in operands)
        examples = [example_of(operand) for operand in operands]
        if name in ("and", "or") and not is_fixed and len(known := [x for x in operands if type(x) is bool]) == 1:
            return known[0] if known[0] == (name == "or") else next(x for x in operands if isinstance(x, Var))
        try:
            result = operator.function(*examples)
        except (ArithmeticError, ValueError):
            if self.is_real:
                raise
            if is_fixed:
                raise Unreachable from None
            result = operator.function(*(type(example)(1) for example in examples))
        return result if is_fixed else self.derive(operator, operands, result)

    def known(self, number: Any) -> Any:
        """A number's value if it is the same for all inputs, and None otherwise."""
        if not isinstance(number, Var) or self.follows_example:
            return example_of(number)
        with _disable_current_modes():
            return self.recorder.foresight.fixed(number)

    def pin(self, value: Any, reason: str) -> Any:
        """The example's value, for a use that has no form in the graph. Lowering refuses it if it can vary."""
        if isinstance(value, Var) and self.known(value) is None:
            self.fixings += 1
            self.emit(Frozen.STRUCTURE.operator, [value, reason, self.statement], [])
        elif isinstance(value, Text):
            self.pin(value.sources, reason)
        elif isinstance(value, (List, list, tuple)):
            for item in self.items(value, reason) if isinstance(value, List) else value:
                self.pin(item, reason)
        return example_of(value)

    def assume(self, condition: Var, what: str) -> None:
        """Take the example's value of a condition for granted. Lowering guards it, or refuses in these words."""
        self.fixings += 1
        if not is_only_a_shortcut(self.stack):
            self.emit(Frozen.BRANCH.operator, [condition, bool(condition.number), what], [])

    def length(self, items: List) -> Any:
        if not isinstance(content := items.read(), Varying):
            return len(content)
        return self.derive(sequences.LENGTH, [content], len(content.examples))

    def item(self, content: Any, index: Any) -> Any:
        """An item of a `Varying`, or of a Python list of tensors or numbers at an index that can vary."""
        examples, position = example_of(content), example_of(index)
        if self.is_real or -len(examples) <= position < len(examples):
            example = examples[position]
        else:
            example = content.sample if isinstance(content, Varying) else examples[0]
        if isinstance(example, torch.Tensor):
            return self.derive(sequences.AT, [content, index], example)
        self.emit(sequences.AT, [content, index], [held := Var()])
        return self.derive(numbers.ITEM, [held], example)

    def items(self, items: List, reason: str) -> list[Any]:
        """A list's items, for a use that needs to know how many there are."""
        if not isinstance(content := items.read(), Varying):
            return content
        return [self.item(content, index) for index in range(self.pin(self.length(items), reason))]

    def writable(self, box: Box) -> Any:
        """The container's content, which the caller may then change or replace."""
        for twin in box.twins:
            self.replace(twin, STALE)
        if self._note(box) and not isinstance(box.read(), Varying):
            box.content = copy.copy(box.content)
        return box.read()

    def replace(self, box: Box, content: Any) -> None:
        self._note(box)
        box.content = content

    def _note(self, box: Box) -> bool:
        if not self._attempts or box.serial > (attempt := self._attempts[-1]).serial or box in attempt.before:
            return False
        attempt.before[box] = box.content
        return True

    def before_write(self, tensor: Tensor) -> None:
        x = tensor.example
        if self._attempts:
            key = releases.storage_address(x), x.storage_offset(), x.shape, x.stride()
            if key not in (overwritten := self._attempts[-1].overwritten):
                overwritten[key] = x.detach(), x.clone()

    def begin(self, serial: int | None = None) -> Attempt:
        attempt = Attempt(len(self.recorder.reader.graph.nodes), next_serial() if serial is None else serial)
        self._attempts.append(attempt)
        return attempt

    def keep(self, attempt: Attempt) -> None:
        """End an attempt, and those that were begun within it."""
        while (ended := self._attempts.pop()) is not attempt:
            self._hand_up(ended)
        self._hand_up(attempt)

    def take_back(self, attempt: Attempt, *, keeps_elements: bool = False) -> None:
        """End an attempt, move its nodes into it, and undo what it did to containers and to the example's tensors."""
        while (ended := self._attempts.pop()) is not attempt:
            self._hand_up(ended)
        nodes = self.recorder.reader.graph.nodes
        attempt.nodes += nodes[attempt.start :]
        del nodes[attempt.start :]
        for box, content in attempt.before.items():
            attempt.after[box], box.content = box.content, content
        attempt.before = {}
        if keeps_elements:
            self._hand_up(attempt)
            return
        for tensor, saved in reversed(attempt.overwritten.values()):
            tensor.copy_(saved)

    def _hand_up(self, attempt: Attempt) -> None:
        if self._attempts:
            outer = self._attempts[-1]
            for box, content in attempt.before.items():
                if box.serial < outer.serial:
                    outer.before.setdefault(box, content)
            for key, saved in attempt.overwritten.items():
                outer.overwritten.setdefault(key, saved)
