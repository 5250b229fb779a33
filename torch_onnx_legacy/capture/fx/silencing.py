"""Keeps `torch.export` and fake tensors from logging and printing the errors that they also raise.

Only torch's own output is dropped, and only in the calling thread. The model's, and that of other threads, is shown.
"""

import logging
import sys
import threading
import warnings
from contextlib import ExitStack
from typing import Any

from torch_onnx_legacy.capture.isolation.patching import set_attribute

_PRINTING_MODULES = ("torch.export._trace", "torch.fx.graph_module")


def silence(undo: ExitStack) -> None:
    thread, handle = threading.get_ident(), logging.Logger.handle

    def handle_unless_torchs(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() != thread or logger.name.partition(".")[0] != "torch":
            handle(logger, record)

    def print_unless_error(*args: Any, file: Any = None, **kwargs: Any) -> None:
        if threading.get_ident() != thread or file is not sys.stderr:
            print(*args, file=file, **kwargs)

    # A filter would not do: it applies to one logger, and torch makes more of them as it imports its modules.
    set_attribute(undo, logging.Logger, "handle", handle_unless_torchs)
    for module in filter(None, map(sys.modules.get, _PRINTING_MODULES)):
        set_attribute(undo, module, "print", print_unless_error)
    undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"torch\.(export|_export|_dynamo|fx|utils|_higher_order_ops)|copyreg")
    # Export's context managers warn of attributes that the model assigns, which `capture/state/` judges.
    warnings.filterwarnings("ignore", category=UserWarning, module="contextlib$")
