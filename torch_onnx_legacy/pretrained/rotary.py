"""With a fixed cache, a rotary embedding is a lookup in a table. NPUs lack `Sin`, or take its angle in float16."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

_BY_POSITION = ("default", "linear", "llama3")  # Other kinds may change with the longest position so far.


class RotaryTables:
    def __init__(self, model: torch.nn.Module, length: int | None) -> None:
        """Without a length it does nothing."""
        self._modules = [module for module in model.modules() if length and _depends_on_position_alone(module)]
        self._length = length or 0
        self._tables: dict[tuple[torch.nn.Module, Any], list[torch.Tensor]] = {}

    def making(self) -> contextlib.AbstractContextManager[None]:
        """For one call of the model, outside the trace."""
        return self._hooked(self._make)

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return self._hooked(self._look_up)

    def _make(self, module: torch.nn.Module, arguments: dict[str, Any], result: Any) -> None:
        if arguments["position_ids"].dim() == 2 and isinstance(result, tuple):
            tables = module.forward(**{**arguments, "position_ids": torch.arange(self._length)[None]})
            self._tables[module, arguments.get("layer_type")] = [table[0].clone() for table in tables]

    def _look_up(self, module: torch.nn.Module, arguments: dict[str, Any], result: Any) -> Any:
        tables = self._tables.get((module, arguments.get("layer_type")))
        return tables and tuple(torch.embedding(table, arguments["position_ids"]) for table in tables)

    @contextlib.contextmanager
    def _hooked(self, hook: Callable[..., Any]) -> Iterator[None]:
        def by_name(module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
            return hook(module, inspect.signature(module.forward).bind(*args, **kwargs).arguments, result)

        with contextlib.ExitStack() as undo:
            for module in self._modules:
                undo.enter_context(module.register_forward_hook(by_name, with_kwargs=True))
            yield


def _depends_on_position_alone(module: Any) -> bool:
    kinds = getattr(module, "rope_type", None)
    kinds = list(kinds.values()) if isinstance(kinds, dict) else [kinds]
    takes = set(inspect.signature(module.forward).parameters) - {"layer_type"} if kinds != [None] else set()
    return takes == {"x", "position_ids"} and all(kind in _BY_POSITION for kind in kinds)
