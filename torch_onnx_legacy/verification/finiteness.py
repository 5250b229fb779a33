"""Whether eager PyTorch keeps to what `assume_finite` covers, on inputs that verification has made up."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from torch_onnx_legacy import releases
from torch_onnx_legacy.builder.finiteness import masks_among
from torch_onnx_legacy.capture.eager.running import run_eager
from torch_onnx_legacy.capture.isolation.model_state import ModelState
from torch_onnx_legacy.options.settings import TrainingMode
from torch_onnx_legacy.signature.arguments import Arguments


def first_not_finite(model: Any, arguments: Arguments, training: TrainingMode) -> str | None:
    """The first operator that makes NaN or infinity of finite arguments. One that passes a mask on is no such."""
    watch = _Watch()
    with contextlib.suppress(Exception):  # The mismatch then stands.
        run_eager(
            model,
            arguments.leaves,
            arguments.structure,
            ModelState(training),
            patch=lambda undo: undo.enter_context(watch),
        )
    return watch.culprit


class _Watch(releases.TorchDispatchMode):
    supports_higher_order_operators = True
    culprit: str | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_suspect = self.culprit is None and "empty" not in operator.name() and _is_finite([args, kwargs])
        result = operator(*args, **kwargs or {})
        if is_suspect and not _is_finite(result):
            self.culprit = operator.name()
        return result


def _is_finite(values: Any) -> bool:
    leaves = releases.tree_leaves(values)
    return not masks_among(leaves) and all(math.isfinite(x) for x in leaves if isinstance(x, float))
