"""The options of one export, checked once and then frozen."""

import dataclasses
import enum
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import onnx

from torch_onnx_legacy.errors import InvalidArgumentError
from torch_onnx_legacy.options.targets import vocabulary
from torch_onnx_legacy.options.targets.profile import Profile
from torch_onnx_legacy.options.targets.vocabulary import DEFAULT_FAULTS, NON_FINITE_FAULTS, WITHOUT_KERNEL

MIN_OPSET = 7
MAX_OPSET = min(28, onnx.defs.onnx_opset_version())
"""The newest that ONNX Runtime 1.32 loads, if the installed `onnx` knows it."""
DEFAULT_OPSET = 11
TORCHS_OPSET = 20
"""The default of `torch.onnx.export`, and the last for which it has a module of symbolics."""
PRECISIONS = ("float16", "int8-weights", "int4-weights", "int8")


class TrainingMode(enum.Enum):
    """The mode in which the model is exported. `torch.onnx.TrainingMode` is accepted in its place."""

    EVAL = 0
    PRESERVE = 1
    TRAINING = 2


class OperatorExportTypes(enum.Enum):
    """Which operators the file may hold besides ONNX's. `torch.onnx.OperatorExportTypes` is accepted in its place."""

    ONNX = 0
    """None."""
    ONNX_ATEN = 1
    """Every ATen operator is an `ATen` node."""
    ONNX_ATEN_FALLBACK = 2
    """An ATen operator that has no ONNX form is an `ATen` node."""
    ONNX_FALLTHROUGH = 3
    """An operator that has no ONNX form is a node of its own name, in its namespace's domain."""
    RAW = 4
    """Nothing is translated: the file shows the source graph."""


class ModuleFunction(NamedTuple):
    """A module whose calls become calls of a model-local function."""

    kind: type
    name: str
    attributes: Mapping[str, Any]


class ForeignSymbolics(Protocol):
    """Symbolics of another exporter's convention, which take precedence."""

    def find(self, operator: Any, opset: int) -> Callable[..., Any] | None:
        """What lowers a node of this operator, with the arguments of `lower_call`."""

    def takes_functions(self, opset: int) -> bool:
        """Whether one of them is for all autograd Functions."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Options:
    """The arguments of an export or a conversion, once they have been checked."""

    opset: int = DEFAULT_OPSET
    target: Profile | None = None
    avoid_ops: frozenset[str] = frozenset()
    assume_finite: bool = False
    """Whether the file may leave out the nodes that only keep NaN and infinity as PyTorch has them."""
    export_params: bool = True
    keep_initializers_as_inputs: bool = False
    do_constant_folding: bool = True
    training: TrainingMode = TrainingMode.EVAL
    quantization: str = "qdq"
    precision: str | None = None
    """One of `PRECISIONS`, to which the finished float model is then taken."""
    allow_frozen_values: bool = False
    state: bool | None = None
    """True carries the model's state, False exports its first call, and None refuses a model that has any."""
    is_probe: bool = False
    """Whether a capture only answers a question about the model, so that its graph needs no checks."""
    capture: str = "trace"
    has_transforms: bool = False
    """Set by capture, once the model has called autograd or `torch.func`: see `capture/transforms.py`."""
    needs_grad_mode: bool = False
    """The same, once it has failed under `no_grad`."""
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    operator_export_type: OperatorExportTypes = OperatorExportTypes.ONNX
    custom_opsets: Mapping[str, int] = dataclasses.field(default_factory=dict)
    autograd_inlining: bool = True
    doc_strings: bool = False
    keep_unused_inputs: bool = True
    defer_weight_export: bool = False
    functions: Mapping[str, ModuleFunction] = dataclasses.field(default_factory=dict)
    """By the modules' paths."""
    decompositions: Mapping[Any, Callable[..., Any]] | None = None
    """What `torch.export` is to break up, by overload."""
    foreign: ForeignSymbolics | None = None

    @property
    def keeps_functions(self) -> bool:
        """Whether an autograd Function without a `symbolic` stays one node."""
        return not self.autograd_inlining or (self.foreign is not None and self.foreign.takes_functions(self.opset))

    @property
    def weights_are_inputs(self) -> bool:
        """Whether the file's user may supply other weights, which rules out folding them."""
        return self.keep_initializers_as_inputs or not self.export_params

    @functools.cached_property
    def faults(self) -> frozenset[str]:
        faults = self.target.faults if self.target else DEFAULT_FAULTS
        return faults - NON_FINITE_FAULTS if self.assume_finite else faults

    @functools.cached_property
    def has_faulty_target(self) -> bool:
        return bool(self.faults - DEFAULT_FAULTS) and not self.is_narrow

    @functools.cached_property
    def is_restricted(self) -> bool:
        """Whether the user has ruled out more than the opset does."""
        return bool(self.target or self.avoid_ops)

    @functools.cached_property
    def is_narrow(self) -> bool:
        return self.target is not None and self.target.is_narrow

    def permits(self, op_type: str) -> bool:
        is_there = self.target.has_operator(op_type) if self.target else self.opset < WITHOUT_KERNEL.get(op_type, 99)
        return is_there and op_type not in self.avoid_ops


def supported_opsets(target: Profile | None) -> range:
    opsets = target.opsets if target else range(MIN_OPSET, MAX_OPSET + 1)
    return range(max(MIN_OPSET, opsets.start), min(MAX_OPSET + 1, opsets.stop))


def checked_target(target: Any) -> Profile | None:
    if target is None:
        return None
    from torch_onnx_legacy.options.targets.loading import load_profile

    profile = load_profile(target)
    if not supported_opsets(profile):
        raise InvalidArgumentError(f"{profile.name} supports none of the opsets from {MIN_OPSET} to {MAX_OPSET}.")
    return profile


def checked_avoid_ops(names: Any) -> frozenset[str]:
    names = [] if names is None else names.replace(",", " ").split() if isinstance(names, str) else names
    names = list(names) if isinstance(names, Iterable) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"avoid_ops must be a list of ONNX operators' names, not {names!r}.")
    try:
        known = vocabulary.operator_spellings() if names else {}
        return frozenset(vocabulary.resolve(name.removeprefix("onnx::"), known, "operator") for name in names)
    except LookupError as error:
        raise InvalidArgumentError(f"avoid_ops has the {error}") from None


def checked_opset(opset: Any, target: Profile | None = None) -> int:
    supported = supported_opsets(target)
    if opset is None:
        return supported[-1] if target else DEFAULT_OPSET
    if not isinstance(opset, numbers.Integral) or not MIN_OPSET <= int(opset) <= MAX_OPSET:
        raise InvalidArgumentError(f"opset_version must be an integer from {MIN_OPSET} to {MAX_OPSET}, not {opset!r}.")
    if target and int(opset) not in supported:
        raise InvalidArgumentError(
            f"{target.name} supports opsets {supported[0]} to {supported[-1]}, not opset_version={opset}. "
            f"Leave opset_version out to get {supported[-1]}."
        )
    return int(opset)


def checked_training(training: Any) -> TrainingMode:
    if training is None or isinstance(training, bool):
        return TrainingMode.TRAINING if training else TrainingMode.EVAL
    name = getattr(training, "name", None)
    if not isinstance(name, str) or name not in TrainingMode.__members__:
        raise InvalidArgumentError(f"training must be TrainingMode.EVAL, PRESERVE or TRAINING, not {training!r}.")
    return TrainingMode[name]


def checked_export_type(kind: Any) -> OperatorExportTypes:
    name = "ONNX" if kind is None else getattr(kind, "name", None)
    if not isinstance(name, str) or name not in OperatorExportTypes.__members__:
        members = ", ".join(OperatorExportTypes.__members__)
        raise InvalidArgumentError(
            f"operator_export_type must be one of OperatorExportTypes ({members}), not {kind!r}."
        )
    return OperatorExportTypes[name]


def checked_custom_opsets(opsets: Any) -> dict[str, int]:
    if opsets is None:
        return {}
    if not isinstance(opsets, Mapping):
        raise InvalidArgumentError(f"custom_opsets must be a dict such as {{'com.microsoft': 1}}, not {opsets!r}.")
    for domain, version in opsets.items():
        if not is_text(domain) or domain in ("", "ai.onnx"):
            raise InvalidArgumentError(
                f"The keys of custom_opsets are custom domains, unlike {domain!r}. ONNX's own is opset_version."
            )
        if not isinstance(version, numbers.Integral) or isinstance(version, bool) or not 0 < int(version) < 2**31:
            raise InvalidArgumentError(f"custom_opsets[{domain!r}] must be a positive integer, not {version!r}.")
    return {domain: int(version) for domain, version in opsets.items()}


def checked_quantization(form: Any) -> str:
    if not isinstance(form, str) or form.lower() not in ("qdq", "qoperator"):
        raise InvalidArgumentError(f"quantization must be 'qdq' or 'qoperator', not {form!r}.")
    return form.lower()


def checked_precision(precision: Any) -> str | None:
    if precision is not None and precision not in ("float32", *PRECISIONS):
        raise InvalidArgumentError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}.")
    return None if precision == "float32" else precision


def checked_assume_finite(assume_finite: Any, target: Profile | None = None) -> bool:
    if assume_finite is not None and not isinstance(assume_finite, bool):
        raise InvalidArgumentError(f"assume_finite must be True or False, not {assume_finite!r}.")
    return bool(assume_finite or (target and target.assume_finite))


def checked_state(state: Any) -> bool | None:
    if state is not None and not isinstance(state, bool):
        raise InvalidArgumentError(f"state must be True, False or None, not {state!r}.")
    return state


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
