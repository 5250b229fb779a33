"""Prints text that came from a file or an argument, so that it can neither start a line nor steer the terminal."""

import sys
from collections.abc import Iterable, Sequence

PROGRAM = "torch-onnx-legacy"


def plain(text: object) -> str:
    """One line, with escapes for whatever is not printable. Protobuf gives bytes for a name that is not UTF-8."""
    text = text.decode(errors="backslashreplace") if isinstance(text, bytes) else str(text)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def one_line(message: object) -> str:
    """A message of several lines, run together."""
    return plain(" ".join(line.strip() for line in str(message).split("\n")))


def tell(kind: str, message: object) -> None:
    """A message on standard error, in its own lines. Those after the first are indented."""
    first, *rest = map(plain, str(message).split("\n"))
    print(f"{PROGRAM}: {kind}: {first}", *(f"  {line}" for line in rest), sep="\n", file=sys.stderr)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*cells)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def byte_size(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"
