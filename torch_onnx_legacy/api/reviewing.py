"""What an export does between building the model and writing it: it warns, verifies, shrinks and prints."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch_onnx_legacy.capture.isolation.stand_ins import require_values_of
from torch_onnx_legacy.errors import ExportWarning, Finding
from torch_onnx_legacy.options.targets.profile import Profile
from torch_onnx_legacy.pipeline.conversion import Conversion
from torch_onnx_legacy.signature.arguments import Arguments
from torch_onnx_legacy.source.location import users_stack_level
from torch_onnx_legacy.verification import sarif


class Review:
    """Checks its arguments when it is made, before the model runs."""

    def __init__(
        self,
        model: Any,
        example: Arguments,
        verify: Any,
        op_level_debug: bool,
        verbose: bool = False,
        target: Profile | None = None,
        calibration: Any = None,
    ) -> None:
        self._calibration = calibration
        self._model, self._op_level_debug, self._verbose, self._settings = model, op_level_debug, verbose, None
        if verify is not False or op_level_debug:
            from torch_onnx_legacy.verification.during_export import checked_settings

            self._settings = checked_settings(verify, op_level_debug, target)
        if self._settings is not None:
            require_values_of(model, example.leaves)

    def __call__(self, conversion: Conversion) -> None:
        _warn(conversion.warnings())
        sarif.record(
            Finding("guard", "note", f"The file stops unless {x.condition}.", x.location)
            for x in conversion.program.guards
        )
        program, shrinks = conversion.program, conversion.blueprint.options.precision is not None
        if self._verbose and not shrinks:
            print(program)
        if self._settings is not None:
            from torch_onnx_legacy.verification.during_export import verify_conversion

            _warn(verify_conversion(conversion, self._model, self._settings, self._op_level_debug))
        if shrinks:
            from torch_onnx_legacy.api import precision

            precision.apply(
                program, precision.for_export(program, conversion.example, self._calibration), self._settings
            )
            if self._verbose:
                print(program)


def _warn(found: Iterable[ExportWarning]) -> None:
    for warning in found:
        warnings.warn(warning, stacklevel=users_stack_level())
