"""Small helpers with which rules look at a node's inputs."""

from typing import Any

from torch_onnx_legacy.builder.builder import Builder
from torch_onnx_legacy.builder.refusal import refuse
from torch_onnx_legacy.builder.values import Origin, Value, known_ints


def ints(g: Builder, operand: Any) -> Any:
    """Integers or sizes that are an attribute in older opsets and an input in later ones."""
    if not isinstance(operand, Value):
        return operand
    known = known_ints(operand)
    return [g.as_size(g.gather(operand, 0, i)) for i in range(int(operand.shape[0]))] if known is None else known


def fixed_ints(operand: Any) -> Any:
    """The same, for a version of the operator that cannot take them from a tensor's elements."""
    if isinstance(operand, Value) and (operand := known_ints(operand)) is None:
        refuse("Its axes or bounds are computed at run time, and at this opset they must be fixed.")
    return operand


def is_fixed(x: Value) -> bool:
    """Whether it is computed from constants and weights alone."""
    return x.origin <= Origin.PARAMETER


def is_all(x: Value, number: float) -> bool:
    return x.const is not None and bool((x.const == number).all())


def inputs_of(x: Any, op_type: str) -> Any:
    """The inputs of the node that makes `x`, if it is of this type."""
    return x.producer.inputs if x is not None and x.producer and x.producer.op_type == op_type else None


def hidden(g: Builder, x: Value) -> Value:
    """`x` behind nodes that the optimizer does not see through. They copy nothing."""
    return g.squeeze(g.unsqueeze(x, [0]), [0])


def with_shortcuts(g: Builder) -> Builder:
    """For the rest of a rule that is a computation of many nodes, none of which is meant as it stands."""
    g.takes_shortcuts = True
    return g
