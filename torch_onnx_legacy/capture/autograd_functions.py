"""What both front ends need to patch the subclasses of `torch.autograd.Function`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from torch_onnx_legacy.capture.isolation.patching import set_attribute


def is_one_node(function: type, keeps_all: bool) -> bool:
    return keeps_all or getattr(function, "symbolic", None) is not None


def patch_each_function(undo: ExitStack, patch: Callable[[Any], None]) -> None:
    """Those that are defined later, too."""
    for function in dict.fromkeys(_subclasses(torch.autograd.Function)):
        patch(function)
    set_attribute(undo, torch.autograd.Function, "__init_subclass__", classmethod(patch))


def _subclasses(base: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(base):
        yield subclass
        yield from _subclasses(subclass)


def listed(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
