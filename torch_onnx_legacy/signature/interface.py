"""Checks `input_names`, `output_names` and `dynamic_axes`, and names the file's inputs, outputs and dynamic axes."""

import difflib
import itertools
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_onnx_legacy.errors import Finding, InvalidArgumentError
from torch_onnx_legacy.options.settings import is_text
from torch_onnx_legacy.signature.images import Image
from torch_onnx_legacy.signature.state import INPUT_PREFIX, OUTPUT_PREFIX, StateInput
from torch_onnx_legacy.support.naming import Namer, describe_axis

_NAMED_LATER = r"output(_\d+)*|(next_)?state\..+"
Axes = dict[int, str]
Place = tuple[int, int | None]
"""A leaf's position among the arguments, and its axis. None for a number."""


class Axis(NamedTuple):
    """What the user has said of a size that may vary."""

    label: str | None = None
    low: int = 0
    high: float = math.inf
    is_optional: bool = False
    """Whether it becomes static, without an error, if the model allows only one size."""
    root: "Axis | None" = None
    derive: Callable[[Any], Any] | None = None
    """Gives this size for that of `root`."""


class Interface:
    """The inputs are checked when it is made, before the model runs, and the outputs in `add_outputs`."""

    def __init__(
        self,
        defaults: Sequence[str],
        leaves: Sequence[Any],
        input_names: Any,
        output_names: Any,
        dynamic_axes: Any,
        is_strict: bool = True,
    ) -> None:
        given = asked = checked_names("input_names", input_names)
        self._given_outputs = checked_names("output_names", output_names)
        self._is_strict = is_strict
        self.complaints: list[str] = []
        """What to warn of: names that were changed or ignored."""
        given, self._given_outputs = self._distinct(given, self._given_outputs)
        given = self._at_most("input", given, len(leaves))
        if is_strict and (set(given) == set(defaults[: len(given)]) or set(given) == set(defaults)):
            given = list(defaults[: len(given)])  # They name the arguments themselves, in another order.
        self._namer = Namer([*given, *self._given_outputs])
        self.input_names = given + [self._namer.unique(name) for name in defaults[len(given) :]]
        self._axes = checked_axes(dynamic_axes)
        for old, new in zip(asked, given):  # An input that gave its name up to an output has that one's axes too.
            if old in self._axes and old in self._given_outputs:
                self._axes.setdefault(new, self._axes[old])
        known = [*self.input_names, *self._given_outputs]
        self._sizes_by_label: dict[str, dict[int, str]] = {}
        self._require_known([name for name in self._axes if not re.fullmatch(_NAMED_LATER, name)], known)
        self._shapes = [_shape(leaf) for leaf in leaves]
        self.input_axes = [self._axes_of(name, shape) for name, shape in zip(self.input_names, self._shapes)]
        self._declared: dict[Place, Axis] = {}
        self.numbers: dict[int, bool] | None = None
        """By position, the Python numbers that the user wants as inputs, each with whether it must be one."""
        self.state: dict[str, StateInput] = {}
        """By its name in the file, each of the last inputs, which has its next value among the last outputs."""
        self.masks: Collection[int] = ()
        """The positions of the inputs whose example holds an infinity. Only `assume_finite` asks."""
        self.output_names: list[str] = []
        self.output_axes: list[Axes] = []
        self.images: dict[int, Image] = {}
        """By position, the inputs that the file takes in another form than the model."""
        self.cut_shapes: Sequence[Sequence[int]] | None = None
        """After a cut, the outputs' shapes, which need not be those of what is captured."""

    def declared(self) -> dict[Place, Axis]:
        """The inputs' dynamic axes."""
        return {
            (position, axis): self._declared.get((position, axis), Axis(label))
            for position, axes in enumerate(self.input_axes)
            for axis, label in axes.items()
        }

    def make_dynamic(self, position: int, axis: int, label: str | None, declared: Axis | None = None) -> str:
        """Returns the axis's label. One that `dynamic_axes` has given stays."""
        if axis not in (axes := self.input_axes[position]):
            axes[axis] = label or f"{self.input_names[position]}_dim_{axis}"
            self._name_apart(self.input_names[position], axes, self._shapes[position])
        elif declared is not None:
            declared = declared._replace(is_optional=False)
        if declared is not None:
            self._declared[position, axis] = declared
        return axes[axis]

    def make_static(self, places: Iterable[Place]) -> None:
        for position, axis in places:
            if axis is not None:
                self.input_axes[position].pop(axis, None)

    def give_up_axes(self, findings: Sequence[Finding]) -> bool:
        """Make the optional axes static that `findings` name. Returns whether there were any."""
        optional = [place for place, axis in self.declared().items() if axis.is_optional] if findings else []
        named = [place for place in optional if any(self.describe(place) in found.message for found in findings)]
        self.make_static(named)
        return bool(named)

    def require_static(self, target: str) -> None:
        """An axis that is dynamic only if it can be becomes static, and any other is an error."""
        self.make_static([place for place, axis in self.declared().items() if axis.is_optional])
        for place in self.declared():
            raise InvalidArgumentError(
                f"{target} takes only static shapes, but {self.describe(place)} is dynamic. "
                "Leave out dynamic_axes and dynamic_shapes, and export a file for each size."
            )

    def describe(self, place: Place) -> str:
        position, axis = place
        name = self.input_names[position]
        return f"the argument {name!r}" if axis is None else describe_axis(name, axis, self.input_axes[position][axis])

    def add_state(self, inputs: Sequence[StateInput], examples: Sequence[Any]) -> None:
        self._namer = Namer([*self.input_names, *self._given_outputs])  # An earlier capture may have named the outputs.
        for item, example in zip(inputs, examples):
            self.state[name := self._namer.unique(INPUT_PREFIX + item.name)] = item
            if self.numbers is not None and not hasattr(example, "shape"):
                self.numbers[len(self.input_names)] = True
            self.input_names.append(name)
            found = {axis: label or f"{name}_dim_{axis}" for axis, label in item.axes.items()}
            self.input_axes.append(found | self._axes_of(name, _shape(example)))

    def add_outputs(self, shapes: Sequence[Sequence[int]]) -> None:
        count = len(shapes) - len(self.state)
        if self.cut_shapes is not None:
            shapes, count = [*self.cut_shapes, *shapes[count:]], len(self.cut_shapes)
        self._given_outputs = self._at_most("output", self._given_outputs, count)
        defaults = default_output_names(count) + [OUTPUT_PREFIX + item.name for item in self.state.values()]
        self.output_names = self._given_outputs + [self._namer.unique(n) for n in defaults[len(self._given_outputs) :]]
        self._require_known(list(self._axes), [*self.input_names, *self.output_names])
        self.output_axes = [self._axes_of(name, shape) for name, shape in zip(self.output_names, shapes)]

    def _name_apart(self, name: str, axes: Axes, shape: Sequence[int]) -> None:
        """A runtime takes axes of one name to be equal, so one that differs in the example gets a name of its own."""
        for axis, label in axes.items():
            sizes = self._sizes_by_label.setdefault(label, {shape[axis]: label})
            if shape[axis] not in sizes:
                taken = {given for own in self._axes.values() for given in own.values()}
                sizes[shape[axis]] = Namer([*taken, *sizes.values()]).unique(label)
                self.complaints.append(
                    f"The dynamic axis {label!r} has different sizes in the example: {next(iter(sizes))}, and "
                    f"{shape[axis]} on axis {axis} of {name!r}, which is called {sizes[shape[axis]]!r} in the file."
                )
            axes[axis] = sizes[shape[axis]]

    def _axes_of(self, name: str, shape: Sequence[int]) -> Axes:
        axes: Axes = {}
        for axis, label in self._axes.get(name, {}).items():
            if not -len(shape) <= axis < len(shape):
                raise InvalidArgumentError(
                    f"dynamic_axes names axis {axis} of {name!r}, which has only {len(shape)} axes: {list(shape)}."
                )
            if axes.setdefault(axis % len(shape), label) != label:
                raise InvalidArgumentError(f"dynamic_axes names axis {axis % len(shape)} of {name!r} twice.")
        self._name_apart(name, axes, shape)
        return axes

    def _complain(self, message: str, remedy: str) -> None:
        if self._is_strict:
            raise InvalidArgumentError(message)
        self.complaints.append(f"{message} {remedy}")

    def _distinct(self, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
        """The last use of a name keeps it."""
        names, taken, seen = [*inputs, *outputs], {*inputs, *outputs}, set()
        for position, name in reversed(list(enumerate(names))):
            if name in seen:
                names[position] = next(new for n in itertools.count(1) if (new := f"{name}.{n}") not in taken)
                message = f"The name {name!r} is a duplicate: each input and output needs its own."
                self._complain(message, f"Its earlier use is now {names[position]!r}.")
                taken.add(names[position])
            seen.add(name)
        return names[: len(inputs)], names[len(inputs) :]

    def _at_most(self, side: str, names: list[str], count: int) -> list[str]:
        if len(names) > count:
            self._complain(
                f"{side}_names has {len(names)} names, but the model has {count} {side}{'s' * (count != 1)}: "
                f"{names[count:]} would name nothing.",
                "They are ignored.",
            )
        return names[:count]

    def _require_known(self, names: Iterable[str], known: Sequence[str]) -> None:
        is_known = set(known).__contains__
        for name in names:
            if not is_known(name):
                guess = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, n=1))
                self._complain(
                    f"dynamic_axes names {name!r}, which is no input or output. Their names are {list(known)}.{guess}",
                    "It is ignored.",
                )
                del self._axes[name]


def default_output_names(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _shape(leaf: Any) -> Sequence[int]:
    return tuple(getattr(leaf, "shape", ()))


def checked_names(option: str, names: Any) -> list[str]:
    if names is None:
        return []
    if isinstance(names, (str, bytes, set, frozenset)) or not isinstance(names, Iterable):
        raise InvalidArgumentError(f"{option} must be a list of strings, not {names!r}.")
    names = list(names)
    for name in names:
        if not is_text(name) or not name:
            raise InvalidArgumentError(f"Each of {option} must be a string that is not empty, which {name!r} is not.")
    return names


def checked_axes(dynamic_axes: Any) -> dict[str, Axes]:
    if dynamic_axes is None:
        return {}
    if not isinstance(dynamic_axes, Mapping):
        raise InvalidArgumentError(
            f"dynamic_axes must be a dict such as {{'x': {{0: 'batch'}}}}, not {dynamic_axes!r}."
        )
    checked = {}
    for name, axes in dynamic_axes.items():
        if not isinstance(name, str):
            raise InvalidArgumentError(f"The keys of dynamic_axes are names of inputs and outputs, unlike {name!r}.")
        if not isinstance(axes, (Mapping, list, tuple, range)):
            raise InvalidArgumentError(f"dynamic_axes[{name!r}] must be a list of axes or a dict, not {axes!r}.")
        for axis in axes:
            if not isinstance(axis, numbers.Integral) or isinstance(axis, bool):
                raise InvalidArgumentError(f"dynamic_axes[{name!r}] has {axis!r} where an axis's number belongs.")
        if not isinstance(axes, Mapping):
            axes = {axis: f"{name}_dynamic_axes_{count}" for count, axis in enumerate(dict.fromkeys(axes), 1)}
        for label in axes.values():
            if not is_text(label) or not label:
                raise InvalidArgumentError(f"dynamic_axes[{name!r}] has {label!r} where an axis's name belongs.")
        checked[name] = {int(axis): label for axis, label in axes.items()}
    return checked
