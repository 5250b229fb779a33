"""What a builder remembers while `rewrites/fitting/` fits its nodes to a target."""

import dataclasses
from collections.abc import Hashable

from torch_onnx_legacy import ir
from torch_onnx_legacy.builder.values import Value


@dataclasses.dataclass(eq=False, repr=False)
class Fitting:
    unfit: dict[ir.Node, str] = dataclasses.field(default_factory=dict)
    """Nodes that were written though the target cannot have them, in case no output needs them, with the reason."""
    virtual: set[Value] = dataclasses.field(default_factory=set)
    """Results of a Reshape or a Cast whose users should read its input."""
    twins: dict[Value, tuple[Value, int]] = dataclasses.field(default_factory=dict)
    """For bools and integers, the same numbers in float32, and a bound on their magnitude."""
    depth: int | None = None
    """How many more rules may be nested. None outside a search."""
    shuns_cpu: bool = False
    """Whether the search accepts only nodes that stay on the NPU."""
    failed: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    """For the nodes of one search, the greatest depth that was not enough."""
    worked: dict[Hashable, tuple[bool, int]] = dataclasses.field(default_factory=dict)
    """Where the search for a like node ended, and the next one begins."""
