"""The errors for state, each with the attributes and the ways out."""

from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy.errors import Finding, StateError
from torch_onnx_legacy.source.graph import Node
from torch_onnx_legacy.source.location import user_location

MOST_TRIED = 16
_MOST_NAMED = 6
_FIRST_CALL = "state=False exports the first call alone."


def keeps_state(slots: Sequence[Any], reader: Node | None) -> StateError:
    return _error(
        f"The model keeps state in {_names(slots)}, so a later call differs from the first.",
        reader,
        f"With state=True the file takes the state as inputs and gives the next as outputs. {_FIRST_CALL}",
    )


def steers(slots: Sequence[Any], reader: Node | None) -> StateError:
    return _error(
        f"Python code decides by the state in {_names(slots)}, so no one graph does for every call.",
        reader,
        "Compute with it instead, as with torch.where or tensor indices, and start from zeros instead of treating the "
        f"first call apart. {_FIRST_CALL}",
    )


def starts_apart(slots: Sequence[Any], branch: Node) -> StateError:
    return _error(
        f"Python code branches on the size of {_names(slots)}, and takes another side in the first call than later.",
        branch,
        f"Leave the branch out: torch.cat takes an empty tensor, and a slice may overshoot its axis. {_FIRST_CALL}",
    )


def has_no_form(slots: Sequence[Any], growing: Sequence[Any], starts_empty: bool) -> StateError:
    if lists := [slot for slot in slots if slot in growing]:
        what = f"The state in {_names(lists)} gains items from call to call, and a file's inputs are fixed."
        way_out = "Keep one tensor that grows by torch.cat, or start from a full list of zeros."
    elif starts_empty:
        what = (
            f"The state in {_names(slots)} does not start as the tensors that it becomes, and zeros do not do the same."
        )
        way_out = "Start from zeros instead of None, so that every call runs the same code."
    else:
        what = f"The state in {_names(slots)} cannot be carried as tensors: calls run different code, or share memory."
        way_out = (
            "Keep it in separate tensors and numbers that start from zeros, so that every call runs the same code."
        )
    return _error(what, None, f"{way_out} {_FIRST_CALL}")


def needs_values(slots: Sequence[Any]) -> StateError:
    return _error(
        f"Only the model's values can tell how {_names(slots)} starts and whether it is state, and some are absent.",
        None,
        f"Load the weights before the export, or start from zeros that are real tensors. {_FIRST_CALL}",
    )


def reads_statistics(names: Sequence[str]) -> StateError:
    return _error(
        f"The model reads the running statistics {_names(names)}, which each call updates in training mode.",
        None,
        f"Export in evaluation mode, or update them with tensor operators and pass state=True. {_FIRST_CALL}",
    )


def _names(slots: Sequence[Any]) -> str:
    more = f" and {len(slots) - _MOST_NAMED} more" if len(slots) > _MOST_NAMED else ""
    return ", ".join(repr(str(slot)) for slot in slots[:_MOST_NAMED]) + more


def _error(what: str, node: Node | None, way_out: str) -> StateError:
    location = user_location(node.stack) if node else None
    error = StateError("\n".join([what, *([f"  {location}"] if location else []), way_out]))
    error._findings = (Finding("state", "error", what, location),)
    return error
