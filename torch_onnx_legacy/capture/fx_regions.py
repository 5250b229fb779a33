"""Reads the operators of `torch.export` that hold a graph of their own."""

from collections.abc import Callable
from typing import Any

from torch_onnx_legacy.capture.fx_reader import FxReader


def _grad_mode(reader: FxReader, example: Any, is_enabled: bool, body: Any, *args: Any) -> Any:
    return _shaped_like(example, reader.read(body, args))


def _autocast(
    reader: FxReader, example: Any, device: str, dtype: Any, is_enabled: bool, caches: Any, body: Any, *args: Any
) -> Any:
    outer, reader.autocasts = reader.autocasts, is_enabled
    results = reader.read(body, args)
    reader.autocasts = outer
    return _shaped_like(example, results)


def _shaped_like(example: Any, results: list[Any]) -> Any:
    return results if isinstance(example, (list, tuple)) or len(results) != 1 else results[0]


READERS: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": _grad_mode,
    "wrap_with_autocast": _autocast,
}
