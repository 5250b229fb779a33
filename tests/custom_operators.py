"""New operators for tests, since a registered symbolic stays for the life of the process."""

import itertools

import torch

LIBRARY = torch.library.Library("registry_test", "DEF")
SERIALS = itertools.count()


def define(signature, kernel, key="CPU"):
    """A new operator, and its qualified name."""
    name = f"op{next(SERIALS)}"
    LIBRARY.define(name + signature)
    LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.registry_test, name), f"registry_test::{name}"
