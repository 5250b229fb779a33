"""What lowering has to tell the user, gathered over the whole graph and put into words once."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from torch_onnx_legacy.errors import (
    ExportWarning,
    Finding,
    FrozenValueError,
    FrozenValueWarning,
    Location,
    UnsupportedOperatorError,
)
from torch_onnx_legacy.source.graph import Node
from torch_onnx_legacy.source.location import user_location

_MOST_LINES = 10
_ONLY_THE_EXAMPLE = "If that code does the same for all your inputs, pass allow_frozen_values=True."


@dataclasses.dataclass(eq=False, repr=False)
class Unsupported:
    """An operator that was refused, at its first use."""

    name: str
    node: Node | None
    reason: str
    works_from: int | None
    cause: Exception | None = None
    uses: int = 1


class Findings:
    def __init__(self, opset: int, caller: str) -> None:
        self._opset = opset
        self._caller = caller  # The stack of the call to `export`, for a model that has no code of the user's.
        self.unsupported: dict[tuple[str, str], Unsupported] = {}
        self.frozen_sizes: dict[str, str] = {}
        self.frozen_data: dict[str, str] = {}
        self.guarded: dict[str, str] = {}
        self.narrow_axes: dict[str, str] = {}
        """Lines that work at one size of a dynamic axis only, in PyTorch as in the file."""
        self._places: dict[str, tuple[Location | None, str]] = {}  # For each line's text, its location and module.

    def snapshot(self) -> tuple[dict[Any, Any], ...]:
        unsupported = {key: dataclasses.replace(found) for key, found in self.unsupported.items()}
        return unsupported, dict(self.frozen_sizes), dict(self.frozen_data)

    def rewind(self, snapshot: tuple[dict[Any, Any], ...]) -> None:
        """Forget what has been found since the snapshot."""
        self.unsupported, self.frozen_sizes, self.frozen_data = snapshot
        self.unsupported, self.frozen_sizes, self.frozen_data = self.snapshot()

    def line(self, node: Node | None) -> str:
        location = user_location(node.stack if node else "") or user_location(self._caller)
        text = str(location) if location else "(no Python line is known)"
        self._places.setdefault(text, (location, node.scope.path if node else ""))
        return text

    def location(self, line: str) -> Location | None:
        return self._places[line][0]

    def itemized(self, frozen_level: str = "warning") -> tuple[Finding, ...]:
        """Every finding by itself, with its place."""
        items = []
        for found in self.unsupported.values():
            headline = f"{found.name} ({_count(found.uses, 'use')}) cannot be exported at opset {self._opset}."
            message = " ".join(filter(None, (headline, found.reason, self._way_out(found))))
            location, module = self._places[self.line(found.node)][0], found.node.scope.path if found.node else ""
            items.append(Finding("unsupported-operator", "error", message, location, module))
        for rule, level, lines in (
            ("frozen-value", frozen_level, self.frozen_data),
            ("frozen-size", frozen_level, self.frozen_sizes),
            ("narrow-axis", "warning", self.narrow_axes),
            ("guard", "note", self.guarded),
        ):
            items += [Finding(rule, level, f"This line {what}.", *self._places[line]) for line, what in lines.items()]
        return tuple(items)

    def unsupported_error(self) -> UnsupportedOperatorError:
        names = tuple(dict.fromkeys(found.name for found in self.unsupported.values()))
        lines = [f"{_count(len(names), 'operator')} cannot be exported at opset {self._opset}."]
        for found in self.unsupported.values():
            module = (found.node.scope.path if found.node else "") or "the model's own forward"
            lines.append(f"  {found.name} ({_count(found.uses, 'use')}), {'first ' * (found.uses > 1)}in {module}")
            lines += [f"    {text}" for text in (self.line(found.node), found.reason, self._way_out(found)) if text]
        error = UnsupportedOperatorError("\n".join(lines), names)
        error.__cause__ = next((found.cause for found in self.unsupported.values() if found.cause), None)
        error._findings = self.itemized()
        return error

    def _way_out(self, found: Unsupported) -> str:
        if found.works_from is not None:
            return f"Supported from opset {found.works_from}: pass opset_version={found.works_from}."
        if found.reason and (found.cause is None or found.name.startswith("prim::PythonOp")):
            return ""
        register = f'@torch_onnx_legacy.symbolic("{found.name}", since={self._opset})'
        return f"Supported at no opset: use other operators here, or register a symbolic with {register}."

    def frozen_error(self) -> FrozenValueError:
        error = FrozenValueError(f"{self.frozen_text()}\n{_ONLY_THE_EXAMPLE}")
        error._findings = self.itemized("error")
        return error

    def frozen_text(self) -> str:
        parts = []
        if self.frozen_data:
            headline = "Python code reads the example's values, so the file would be wrong for others."
            parts.append(_listing(headline, self.frozen_data))
            parts.append("Keep the value in tensors: torch.where for a branch, .item() for a number.")
        if self.frozen_sizes:
            headline = "Python code fixes a dynamic axis at the example's size, so the file would be wrong at others."
            parts.append(_listing(headline, self.frozen_sizes))
            parts.append(
                "Make that axis static, or compute on whole tensors (torch.arange for range), or script the loop with "
                "torch.jit.script. If the example's size is 1, try one of 2."
            )
        return "\n".join(parts)

    def warnings(self) -> Iterator[ExportWarning]:
        found = self.itemized()
        if text := self.frozen_text():
            yield FrozenValueWarning(text, findings=tuple(x for x in found if x.rule.startswith("frozen")))
        if self.narrow_axes:
            headline = "The model, and so the file, runs at only one size of a dynamic axis. Is a table cached?"
            yield ExportWarning(
                _listing(headline, self.narrow_axes), findings=tuple(x for x in found if x.rule == "narrow-axis")
            )


def describe_axes(axes: Iterable[str]) -> str:
    return " and ".join(sorted(axes)) or "a size that is known only at run time"


def _listing(headline: str, findings: dict[str, str]) -> str:
    lines = [headline]
    for line, what in list(findings.items())[:_MOST_LINES]:
        lines += [f"  {line}", f"    This line {what}."]
    if len(findings) > _MOST_LINES:
        lines.append(f"  and {_count(len(findings) - _MOST_LINES, 'more line')}")
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
