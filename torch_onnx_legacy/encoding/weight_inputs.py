"""The doc string by which a graph without weights tells which inputs are weights, and their names in a checkpoint."""

import json
from collections.abc import Sequence

_LEAD = "A weight. Its names in the state_dict: "


def describe(names: Sequence[str]) -> str:
    return _LEAD + json.dumps(list(names))


def names_in(doc_string: str) -> list[str] | None:
    try:
        return [str(name) for name in json.loads(doc_string[len(_LEAD) :])] if doc_string.startswith(_LEAD) else None
    except (ValueError, TypeError):
        return None
