"""The command `export` for a model by name."""

import os
import warnings
from argparse import Namespace
from typing import Any

from torch_onnx_legacy.cli.text import plain, tell
from torch_onnx_legacy.errors import InvalidArgumentError

SIZES = ("cache_length", "batch_size", "sequence_length")
_OTHER_FILES = (".py", ".pt", ".pt2", ".pth", ".ts", ".jit", ".torchscript", ".ckpt", ".safetensors", ".onnx")


def is_name(model: str) -> bool:
    """Whether it is a folder, or could be a name on the Hub."""
    return os.path.isdir(model) or not (":" in model or model.endswith(_OTHER_FILES) or os.path.exists(model))


def export_by_name(flags: Namespace, options: dict[str, Any]) -> int:
    if flags.input or flags.weights:
        raise InvalidArgumentError(
            f"{flags.model!r} names no model's code, as package.module:name does. A model by name brings its own "
            f"{'inputs: leave out --input' if flags.input else 'weights: leave out --weights'}."
        )
    from torch_onnx_legacy.pretrained.exporting import export_pretrained

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell("warning", message)
        sizes = {name: getattr(flags, name) for name in SIZES}
        result = export_pretrained(flags.model, flags.output, report=flags.report, **sizes, **options)
    if result.verification is not None and result.verification.passed:  # Otherwise a warning has said it.
        print(*map(plain, str(result.verification).split("\n")), sep="\n")
    for file, program in result.programs.items():
        for line in str(program).split("\n") if flags.verbose else ():
            print(plain(line))
        for line in str(program.precision_report).split("\n") if program.precision_report else ():
            print(plain(line))
        for guard in (guard for guard in program.guards if guard.location):  # The rest say that a cache fits together.
            print(plain(f"Guard: a run stops unless {guard}"))
        print(plain(f"Wrote {result.folder / file} at opset {options['opset_version']}."))
    return 0
