"""The options of one export, checked once and then frozen."""

import dataclasses
import enum
import numbers
from collections.abc import Mapping
from typing import Any

from torch_onnx_legacy.errors import InvalidArgumentError

MIN_OPSET = 7
MAX_OPSET = 20
DEFAULT_OPSET = 11


class TrainingMode(enum.Enum):
    """The mode in which the model is exported. `torch.onnx.TrainingMode` is accepted in its place."""

    EVAL = 0
    PRESERVE = 1
    TRAINING = 2


@dataclasses.dataclass(frozen=True)
class Options:
    opset: int = DEFAULT_OPSET
    export_params: bool = True
    keep_initializers_as_inputs: bool = False
    do_constant_folding: bool = True
    training: TrainingMode = TrainingMode.EVAL
    quantization: str = "qdq"
    allow_frozen_values: bool = False
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def weights_are_inputs(self) -> bool:
        """Whether the file's user may supply other weights, which rules out folding them."""
        return self.keep_initializers_as_inputs or not self.export_params


def checked_opset(opset: Any) -> int:
    if opset is None:
        return DEFAULT_OPSET
    if not isinstance(opset, numbers.Integral) or not MIN_OPSET <= int(opset) <= MAX_OPSET:
        raise InvalidArgumentError(f"opset_version must be an integer from {MIN_OPSET} to {MAX_OPSET}, not {opset!r}.")
    return int(opset)


def checked_training(training: Any) -> TrainingMode:
    if training is None or isinstance(training, bool):
        return TrainingMode.TRAINING if training else TrainingMode.EVAL
    name = getattr(training, "name", None)
    if not isinstance(name, str) or name not in TrainingMode.__members__:
        raise InvalidArgumentError(f"training must be TrainingMode.EVAL, PRESERVE or TRAINING, not {training!r}.")
    return TrainingMode[name]


def checked_quantization(form: Any) -> str:
    if not isinstance(form, str) or form.lower() not in ("qdq", "qoperator"):
        raise InvalidArgumentError(f"quantization must be 'qdq' or 'qoperator', not {form!r}.")
    return form.lower()


def checked_metadata(metadata: Any) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise InvalidArgumentError(f"metadata must be a dict of strings, not {type(metadata).__name__}.")
    for key, value in metadata.items():
        if not is_text(key) or not is_text(value):
            raise InvalidArgumentError(f"metadata holds text only, but has {key!r}: {value!r}. Convert it with str().")
    return dict(metadata)


def is_text(value: Any) -> bool:
    """Whether `value` is a string that a file can hold: lone surrogates have no UTF-8 form."""
    return isinstance(value, str) and not any(0xD800 <= ord(letter) <= 0xDFFF for letter in value)
