"""`PrecisionReport`: what a lower precision saves, and what it costs."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

_MOST_LINES = 8


class OutputError(NamedTuple):
    relative: float
    """The norm of the difference from the float model's result, over that result's norm."""
    largest: float
    """The greatest absolute difference. Both are infinite if a shape differs, or if only one element is finite."""


@dataclasses.dataclass(frozen=True)
class PrecisionReport:
    precision: str
    size: int
    """In bytes, with any external data."""
    float_size: int
    errors: Mapping[str, OutputError]
    """By output, the worst of the examples. Empty if the models could not be run."""
    measured: str
    """On what and where, or why not."""

    def __str__(self) -> str:
        sizes = f"{self.size / 1e6:.4g} MB, {self.size / self.float_size:.1%} of {self.float_size / 1e6:.4g} MB"
        lines = [f"With precision {self.precision} the file takes {sizes}.", f"Its error is {self.measured}"]
        worst = sorted(self.errors.items(), key=lambda item: -item[1].relative)
        shown = dict([*list(self.errors.items())[:1], *worst[: _MOST_LINES - 1]])
        lines += [f"  {name!r}: {x.relative:.2%} of its norm, and at most {x.largest:.3g}" for name, x in shown.items()]
        lines += [f"  and less in {len(worst) - len(shown)} more outputs"] if len(worst) > len(shown) else []
        return "\n".join(lines)
