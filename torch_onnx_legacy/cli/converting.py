"""The command `convert`. It reads every flag that it can before it imports torch."""

import re
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.cli.text import plain, tell
from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.options.settings import checked_avoid_ops, checked_opset, checked_target

_SIZE = re.compile(r"(?P<name>[^\[\]]+)=\s*(?P<size>[0-9]{1,18})")
_SHAPE = re.compile(r"(?P<name>.+?)(?:[:=](?:u?int\d+|b?float\d*|bool|half|double|long)?)?\[(?P<sizes>[^\[\]]*)\]")


def convert(flags: Namespace) -> int:
    target, shapes = checked_target(flags.target), _shapes(flags.input)
    opset, avoided = checked_opset(flags.opset, target), checked_avoid_ops(",".join(flags.avoid))
    if malformed := [item for item in flags.metadata if item.find("=") < 1]:
        raise InvalidArgumentError(f"--metadata {malformed[0]!r}: the form is KEY=VALUE.")
    given = {name: value for name in ("runtime", "rtol", "atol") if (value := getattr(flags, name)) is not None}
    from torch_onnx_legacy.api import converting

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell("warning", message)
        program = converting.convert(
            flags.model,
            flags.output,
            opset_version=opset,
            target=flags.target,
            avoid_ops=sorted(avoided),
            input_shapes=shapes,
            assume_finite=flags.assume_finite,
            precision=flags.precision,
            calibration=flags.calibration,
            quantization=flags.quantization,
            keep_initializers_as_inputs=flags.keep_initializers_as_inputs,
            external_data=flags.external_data or None,
            metadata=dict(item.split("=", 1) for item in flags.metadata),
            verify=given or flags.verify,
        )
    for line in str(program).split("\n") if flags.verbose else ():
        print(plain(line))
    if program.verification is not None and program.verification.passed:  # Otherwise a warning has said it.
        print(*map(plain, str(program.verification).split("\n")), sep="\n")
    if program.precision_report is not None:
        print(*map(plain, str(program.precision_report).split("\n")), sep="\n")
    print(plain(f"Wrote {flags.output} at opset {opset}."))
    return 0


def _shapes(texts: Sequence[str]) -> dict[str, Any]:
    """`x[1,3,?,224]` is an input's shape, and `batch=1` an axis's size. A dtype, as `export` takes, is passed over."""
    shapes: dict[str, Any] = {}
    for text in texts:
        if (match := _SIZE.fullmatch(text.strip()) or _SHAPE.fullmatch(text.strip())) is None:
            raise InvalidArgumentError(
                f"--input {text!r}: the form is NAME[SIZES], as in x[1,3,224,224], or AXIS=SIZE."
            )
        if (name := match["name"].strip()) in shapes:
            raise InvalidArgumentError(f"--input {text!r}: the name {name!r} is given twice.")
        if match.re is _SIZE:
            shapes[name] = int(match["size"])
        else:
            shapes[name] = [_size(text, item.strip()) for item in match["sizes"].split(",") if match["sizes"].strip()]
    return shapes


def _size(text: str, item: str) -> int | str | None:
    if re.fullmatch(r"[0-9]{1,18}", item):
        return int(item)
    if item != "?" and not item.isidentifier():
        raise InvalidArgumentError(
            f"--input {text!r}: {item!r} is not a size. Write 3, or ? or a name for a dynamic axis."
        )
    return None if item == "?" else item
