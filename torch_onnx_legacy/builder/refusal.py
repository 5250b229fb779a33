"""How a symbolic says that it has no exact form."""

from typing import NoReturn

from torch_onnx_legacy.errors import ExportError


class Refusal(ExportError):
    """Lowering catches it, adds the operator and the user's line, and looks for an opset that works."""

    def __init__(self, reason: str, since: int | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.since = since


def refuse(reason: str, *, since: int | None = None) -> NoReturn:
    """Refuse the operator that is being lowered.

    `reason` is a full sentence or two, with a way out if there is one. The error also names the lowest opset that
    works, which lowering finds by trying the later ones unless `since` gives it.
    """
    raise Refusal(reason, since)
