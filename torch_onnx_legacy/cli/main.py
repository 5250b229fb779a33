"""Runs a command, and turns whatever goes wrong into a message and an exit status."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from torch_onnx_legacy.cli.parser import build_parser
from torch_onnx_legacy.cli.text import one_line, tell
from torch_onnx_legacy.errors import ExportError, FrozenValueError, UnsupportedOperatorError, VerificationError

_HOMES = {
    "export": "exporting",
    "convert": "converting",
    "inspect": "inspection",
    "check": "listings",
    "ops": "listings",
    "targets": "listings",
    "run": "running",
}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        flags = build_parser().parse_args(argv)
        status = getattr(importlib.import_module(f"{__package__}.{_HOMES[flags.command]}"), flags.command)(flags)
        sys.stdout.flush()
        return status
    except (UnsupportedOperatorError, FrozenValueError, VerificationError) as error:
        tell("error", error)
        return 1
    except BrokenPipeError:  # As after `| head`. Python would flush again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        tell("error", one_line(error if isinstance(error, ExportError) else f"{type(error).__name__}: {error}"))
        return 2
