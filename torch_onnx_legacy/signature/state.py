"""The inputs and outputs by which a file carries a model's state from one call to the next."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

INPUT_PREFIX, OUTPUT_PREFIX = "state.", "next_state."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StateInput:
    """One tensor or number of the state."""

    name: str
    """The attribute's dotted name, such as `lstm.hidden.0`."""
    start: Any
    """A tensor or a Python number."""
    axes: Mapping[int, str | None] = dataclasses.field(default_factory=dict)
    """The dynamic ones, each with its label if it shares that with an argument."""
    sized_by: Mapping[int, tuple[str, int]] = dataclasses.field(default_factory=dict)
    """The axes on which the start is as long as an argument's axis in the first call, as zeros for a batch are."""

    def start_for(self, arguments: Mapping[str, Any]) -> Any:
        """`arguments` has the first call's leaves by name."""
        if not self.sized_by:
            return self.start
        shape = list(self.start.shape)
        for axis, (name, own) in self.sized_by.items():
            if torch.is_tensor(leaf := arguments.get(name)) and own < leaf.dim():
                shape[axis] = leaf.shape[own]
        one = tuple(slice(1 if axis in self.sized_by else None) for axis in range(len(shape)))
        return self.start[one].expand(shape).contiguous()
