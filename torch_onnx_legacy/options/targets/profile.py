"""`Profile`: the opsets, operators, dtypes and forms of nodes that a runtime supports, and its known faults."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch_onnx_legacy.options.targets.forms import Tensor, Use


# The lowest IR version for the opsets from each key on. Old runtimes refuse a higher one than they know.
_IR_VERSIONS = {1: 3, 9: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}


def ir_version_for(opset: int) -> int:
    return _IR_VERSIONS[max(first for first in _IR_VERSIONS if first <= opset)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """Dtypes have NumPy's names, such as float32. Profiles are equal by identity, so that they can be cache keys."""

    name: str
    max_opset: int
    description: str = ""
    min_opset: int = 1
    max_ir_version: int | None = None
    allowed_ops: frozenset[str] | None = None
    avoid_ops: frozenset[str] = frozenset()
    missing_dtypes: frozenset[str] = frozenset()
    missing_kernels: Mapping[tuple[str, int, str], frozenset[str]] = dataclasses.field(default_factory=dict)
    """By operator, the opset in which that version of it appeared, and type variable."""
    faults: frozenset[str] = frozenset()
    assume_finite: bool = False
    tool_chain: str = "onnxruntime"
    """What runs the file for `verify`."""
    precision: str = "float32"
    """What it computes float32 operators in."""
    static_shapes: bool = False
    max_rank: int | None = None
    limits: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    """The highest value of an attribute, by operator and attribute."""
    layouts: frozenset[str] | None = None
    """The only tensors that a node may take, as `Tensor.layout` names them."""
    forms: Mapping[str, frozenset[str]] | None = None
    """By operator, the only forms that the file may have: see `forms.py`."""
    cpu_forms: Mapping[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    """Those among them that an NPU leaves to the CPU."""

    def has_operator(self, op_type: str) -> bool:
        is_listed = all(names is None or op_type in names for names in (self.allowed_ops, self.forms))
        return is_listed and op_type not in self.avoid_ops

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether it rules out more than operators and their kernels, so that nodes must be fitted to it."""
        limits = self.static_shapes, self.max_rank, self.limits, self.layouts, self.forms
        return any(limits) or self.precision == "float16" or "bool" in self.missing_dtypes

    def objection(self, use: "Use") -> str | None:
        """Why it cannot have a node of an operator that it has."""
        taken = [x for x in use.inputs if x is not None and not x.is_fixed]
        if self.max_rank and (rank := max(len(x.shape) for x in (*taken, *use.outputs))) > self.max_rank:
            return f"{self.name} takes tensors of at most {self.max_rank} axes, not {rank}"
        for name, highest in self.limits.get(use.op_type, {}).items():
            value = use.attributes.get(name, 0)
            if max(value if isinstance(value, (list, tuple)) else [value], default=0) > highest:
                return f"{self.name} takes {use.op_type} with {name} of at most {highest}"
        if unheld := [x for x in taken if not self.holds(x)]:
            return f"{self.name} has not been shown to compute with tensors of the shape {list(unheld[0].shape)}"
        if self.forms is not None and (form := use.form) not in self.forms.get(use.op_type, ()):
            return f"{self.name} has not been shown to compute {use.op_type} in the form {form!r}"
        return None

    def holds(self, x: "Tensor") -> bool:
        return self.layouts is None or x.layout in self.layouts

    def leaves_to_cpu(self, use: "Use") -> bool:
        return use.op_type in self.cpu_forms and use.form in self.cpu_forms[use.op_type]

    def lacking(self, op_type: str, version: int, variable: str) -> frozenset[str]:
        """The dtypes that a type variable of this version of an operator cannot take."""
        if variable == "tensor(int64)":  # Sizes and axes, which ONNX has in no other type.
            return frozenset()
        return self.missing_dtypes | self.missing_kernels.get((op_type, version, variable), frozenset())

    @property
    def opsets(self) -> range:
        """The opsets that the target loads."""
        highest = self.max_opset
        while self.max_ir_version is not None and highest > 1 and ir_version_for(highest) > self.max_ir_version:
            highest -= 1
        return range(self.min_opset, highest + 1)
