"""Loads a `.pt2` file without running code that it holds.

`torch.export.load` would unpickle objects, evaluate the text of sizes and guards, and load compiled libraries.
"""

import ast
import contextlib
import importlib
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

from torch_onnx_legacy.capture.fx.silencing import silence
from torch_onnx_legacy.capture.isolation.patching import ONE_AT_A_TIME, set_attribute
from torch_onnx_legacy.errors import InvalidArgumentError

_ARITHMETIC = (ast.Expression, ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.Load)
_SIGNS = (ast.operator, ast.unaryop, ast.cmpop)
_LOWER_CASE = ("floor", "ceiling", "sqrt")  # SymPy's other functions start with a capital.
# What defines operators that a file may use, and that a fresh process has not imported.
_LIBRARIES = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchvision": "torchvision",
    "torch_onnx_legacy": "torch_onnx_legacy.expressions",
}


def load_archive(path: str | os.PathLike[str]) -> Any:
    name = os.fspath(path)
    if not os.path.isfile(name):
        raise InvalidArgumentError(f"There is no file {name!r}.")
    load = torch.load
    try:
        for namespace in _checked_namespaces(name) & _LIBRARIES.keys():
            with contextlib.suppress(ImportError):  # Loading then names the operator that is missing.
                importlib.import_module(_LIBRARIES[namespace])
        with ONE_AT_A_TIME, contextlib.ExitStack() as undo:
            silence(undo)
            set_attribute(undo, torch, "load", lambda *args, **kwargs: load(*args, **{**kwargs, "weights_only": True}))
            program = torch.export.load(name)
    except Exception as error:
        reason = "it holds objects that only code could build" if isinstance(error, pickle.UnpicklingError) else error
        raise InvalidArgumentError(
            f"{name!r} cannot be read as a file of torch.export.save: {reason}. "
            "If you trust the file, pass what torch.export.load makes of it."
        ) from error
    program._guards_code.clear()
    return program


def _checked_namespaces(path: str) -> set[str]:
    """Those of the file's operators. Raises unless it holds only data."""
    namespaces = set()
    with zipfile.ZipFile(path) as archive:
        entries = archive.namelist()
        if not any(entry.endswith("/models/model.json") for entry in entries):
            raise ValueError("it holds no exported program")
        for entry in entries:
            if "aotinductor" in entry.lower() or "_obj_" in entry.lower():
                raise ValueError(f"its entry {entry!r} is compiled code or a pickled object")
            if entry.lower().endswith(".json") and "/extra/" not in entry:
                for key, text in _texts(json.loads(archive.read(entry))):
                    _require_harmless(key, text)
                    if key == "target":
                        namespaces.add(text.removeprefix("torch.ops.").partition(".")[0])
    return namespaces


def _texts(nest: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(nest, str):
        yield key, nest
    elif isinstance(nest, list):
        for item in nest:
            yield from _texts(item, key)
    elif isinstance(nest, dict):
        for inner, item in nest.items():
            yield from _texts(item, inner)


def _require_harmless(key: str, text: str) -> None:
    if key == "path_name" and "_obj_" in text:
        raise ValueError(f"{text!r} is a pickled object")
    if key == "expr_str" and not _is_arithmetic(ast.parse(text, mode="eval")):
        raise ValueError(f"the size {text!r} is not arithmetic")
    # Names become part of the graph's Python source, those of tensors between quotes.
    is_bare = key in ("name", "as_name", "forward_arg_names")
    if (is_bare and text and not text.isidentifier()) or (key.endswith("_name") and set(text) & set("\"'\\\n")):
        raise ValueError(f"{text!r} is not a name")


def _is_arithmetic(tree: ast.AST) -> bool:
    # SymPy evaluates a string wherever it expects an expression, so only these two may be given one.
    quoted = {
        id(node.args[0])
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("Symbol", "Float") and node.args
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            if isinstance(node.value, (str, bytes)) and id(node) not in quoted:
                return False
        elif isinstance(node, ast.Call):
            if not getattr(node.func, "id", "")[:1].isupper() and getattr(node.func, "id", "") not in _LOWER_CASE:
                return False
        elif not isinstance(node, (*_ARITHMETIC, *_SIGNS, ast.Name)):
            return False
    return True
