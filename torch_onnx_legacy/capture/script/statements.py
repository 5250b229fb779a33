"""TorchScript's nodes and blocks as plain Python objects, which are quicker to interpret many times."""

import functools
import re
from typing import Any

import torch

from torch_onnx_legacy.capture.schemas import operator_of_node
from torch_onnx_legacy.source.graph import Operator

_SCRIPTED_LINE = re.compile(r'^  File "(.+)", line (\d+)$', re.MULTILINE)
_ARCHIVED_LINE = re.compile(r'^Serialized   File "(.+)", line (\d+)$', re.MULTILINE)
_TRACED_LINE = re.compile(r"^(\S.*)\((\d+)\): \S+$", re.MULTILINE)
# An archive may come from a machine with PyTorch in another place.
_IN_TORCH = re.compile(r"[\\/]torch[\\/](nn|ao|jit|functional\.py|_tensor\.py)")


class Statement:
    def __init__(self, node: Any) -> None:
        self.node = node
        self.kind: str = node.kind()
        self.inputs = [node.inputsAt(index).unique() for index in range(node.inputsSize())]
        self.outputs = [node.outputsAt(index).unique() for index in range(node.outputsSize())]

    @functools.cached_property
    def bodies(self) -> list["Body"]:
        return [Body(block) for block in self.node.blocks()]

    @functools.cached_property
    def operator(self) -> Operator:
        return operator_of_node(self.node)

    @functools.cached_property
    def types(self) -> list[Any]:
        """Those of its results."""
        return [value.type() for value in self.node.outputs()]

    @functools.cached_property
    def involves_tensors(self) -> bool:
        return any("Tensor" in value.type().annotation_str for value in (*self.node.inputs(), *self.node.outputs()))

    @functools.cached_property
    def unpacked_count(self) -> int | None:
        """How long its result must be, if that is a list that is unpacked at once."""
        users = [use.user for use in self.node.outputsAt(0).uses()]
        block = self.node.owningBlock()
        counts = (u.outputsSize() for u in users if u.kind() == "prim::ListUnpack" and u.owningBlock() == block)
        return next(counts, None)

    @functools.cached_property
    def stack(self) -> str:
        """Its source lines, in the form of the tracer's stacks. The last resort is the archive's own code."""
        text = self.node.sourceRange()
        lines = _SCRIPTED_LINE.findall(text) or _TRACED_LINE.findall(text.partition("Serialized   File")[0])
        lines = lines or _ARCHIVED_LINE.findall(text)
        return "".join(f"{file}({line}): script\n" for file, line in lines if not _IN_TORCH.search(file))


class Body:
    """A graph, or one of its blocks."""

    def __init__(self, block: Any, graph: Any = None) -> None:
        self._graph = graph  # Its nodes live only as long as it does.
        self.inputs = [value.unique() for value in block.inputs()]
        self.statements = [Statement(node) for node in block.nodes()]
        self.outputs = [value.unique() for value in block.outputs()]

    @classmethod
    def of(cls, graph: Any) -> "Body":
        return cls(graph, graph)

    @functools.cached_property
    def always_raises(self) -> bool:
        return any(
            statement.kind == "prim::RaiseException"
            or (statement.kind == "prim::If" and all(body.always_raises for body in statement.bodies))
            for statement in self.statements
        )


def inlined_call(call: Any) -> Body:
    """What a call of a function, or of a class's method, runs. Python has no other way to the callee's graph."""
    graph: Any = torch.Graph()

    def argument(value: Any) -> Any:
        if value.type().kind() == "FunctionType":
            return graph.insertNode(graph.createClone(value.node(), argument)).output()
        return graph.addInput().setType(value.type())

    graph.registerOutput(graph.insertNode(graph.createClone(call, argument)).output())
    torch._C._jit_pass_inline(graph)
    return Body.of(graph)


def named_fields(kind: Any) -> list[str]:
    """The field names of a named tuple's type. Empty for a plain tuple's."""
    text, depth, outermost = kind.str(), 0, ""
    for letter in text.removeprefix("NamedTuple") if text.startswith("NamedTuple(") else "":
        depth += (letter == "(") - (letter == ")")
        outermost += letter if depth == 1 else ""
    return re.findall(r"(\w+) : ", outermost)
