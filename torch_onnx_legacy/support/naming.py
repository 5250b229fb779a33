"""Unique names (`x`, `x_1`, `x_2`), and how a message describes a dynamic axis."""

from collections.abc import Iterable


class Namer:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def unique(self, base: str) -> str:
        name = base
        while name in self._counts:
            self._counts[base] += 1
            name = f"{base}_{self._counts[base]}"
        self._counts[name] = 0
        return name


def describe_axis(name: str, axis: int, label: str) -> str:
    return f"axis {axis} ({label!r}) of {name!r}"
