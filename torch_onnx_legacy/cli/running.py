"""`run`: a Python script, with `torch.onnx.export` sent here."""

import argparse
import importlib.util
import os
import runpy
import sys
import traceback
from typing import Any

from torch_onnx_legacy.errors import InvalidArgumentError


def run(flags: argparse.Namespace) -> int:
    """The script's own exit status and traceback are the command's, as if Python had run it."""
    if not flags.script:
        raise InvalidArgumentError("run needs a script, as in `run export.py --weights best.pt`.")
    name = flags.script[0]
    saved = sys.argv, list(sys.path)
    sys.argv = list(flags.script)
    sys.path[0] = os.getcwd() if flags.module else os.path.dirname(os.path.realpath(name))
    try:
        if not (importlib.util.find_spec(name.partition(".")[0]) if flags.module else os.path.exists(name)):
            raise InvalidArgumentError(f"There is no {'module' if flags.module else 'script'} {name!r}.")
        options = {key: getattr(flags, key) for key in ("target", "assume_finite", "allow_frozen_values", "state")}
        return _patched(name, flags.module, options)
    finally:
        sys.argv, sys.path[:] = saved


def _patched(name: str, is_module: bool, options: dict[str, Any]) -> int:
    from torch_onnx_legacy.compat.patch import patch_torch

    with patch_torch(**options):
        try:
            if is_module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(name, run_name="__main__")
        except Exception as error:
            frames = error.__traceback__
            while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return 1
    return 0
