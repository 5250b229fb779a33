"""The table of rules. A rule says "this ONNX node, written otherwise", and `When` says for which reason.

    @rule("HardSwish")
    def _hard_swish(g, x):
        return x * g.op("HardSigmoid", x, alpha_f=1 / 6, beta_f=0.5)

A rule takes the builder, the node's inputs, and its attributes by name. With a parameter called `node` it also gets the
whole `NodeSpec`. It returns the outputs, or None if it does not apply. The nodes that it builds are rewritten in turn.
"""

import dataclasses
import enum
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import torch

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.values import NodeSpec, Value
from torch_onnx_legacy.options.targets.vocabulary import FAULTS
from torch_onnx_legacy.tensors.dtypes import HALF_PRECISION

F = TypeVar("F", bound=Callable[..., Any])


class When(enum.Enum):
    """When a rule is tried, in order of precedence. Among rules of one kind, the one defined first wins."""

    OTHER_VERSION = enum.auto()
    """The node comes from a file or a function, and is written for `node.opset`: see `versions.py`."""
    ALWAYS = enum.auto()
    """For every node, since the runtime or this opset's version of the operator would get some of them wrong."""
    FITTING = enum.auto()
    """The target has not this form of the operator, or leaves it to the CPU: see `fitting/`."""
    BEFORE_WIDENING = enum.auto()
    """As `LACKING`, and better than the same operator between casts to a wider dtype."""
    LACKING = enum.auto()
    """The file cannot have the node: the opset or the target lacks it or its dtype, or it is in `avoid_ops`."""


@dataclasses.dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    fault: str | None
    opsets: Container[int] | None
    rounds: bool
    error: float

    def is_for(self, g: Builder) -> bool:
        if (self.fault and self.fault not in g.options.faults) or (self.error and not g.options.is_restricted):
            return False
        return self.opsets is None or g.opset in self.opsets

    def apply(self, g: Builder, node: NodeSpec) -> Sequence[Value] | None:
        inputs, narrow = node.inputs, None
        if self.rounds and inputs[0].dtype in HALF_PRECISION:
            narrow = inputs[0].dtype
            inputs = tuple(g.cast(x, torch.float32) if x is not None and x.is_floating else x for x in inputs)
        code = self.build.__code__
        whole = {"node": node} if "node" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else {}
        if (result := self.build(g, *inputs, **node.attributes, **whole)) is None:
            return None
        return [g.cast(result, narrow)] if isinstance(result, Value) else result


RULES: dict[When, dict[str, list[Rule]]] = {when: {} for when in When}


def rule(
    op_types: str,
    when: When = When.LACKING,
    *,
    fault: str | None = None,
    opsets: Container[int] | None = None,
    rounds: bool = False,
    error: float = 0,
) -> Callable[[F], F]:
    """Register a rule for one operator, or for several with spaces between.

    Args:
        fault: The rule is tried always, but only for a target whose profile names this fault.
        opsets: It is only for exports at these opsets.
        rounds: It rounds several times, so it computes half precision in float32.
        error: It is an approximation within this relative error, so it needs a `target` or `avoid_ops`.
    """
    assert fault is None or fault in FAULTS

    def register(build: F) -> F:
        for op_type in op_types.split():
            RULES[When.ALWAYS if fault else when].setdefault(op_type, []).append(
                Rule(build, fault, opsets, rounds, error)
            )
        return build

    return register
