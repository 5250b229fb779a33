"""`Profile`: the opsets, operators and dtypes that a runtime supports, and its known faults."""

import dataclasses
from collections.abc import Mapping

# The lowest IR version for the opsets from each key on. Old runtimes refuse a higher one than they know.
_IR_VERSIONS = {1: 3, 9: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}


def ir_version_for(opset: int) -> int:
    return _IR_VERSIONS[max(first for first in _IR_VERSIONS if first <= opset)]


@dataclasses.dataclass(frozen=True, eq=False)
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

    def has_operator(self, op_type: str) -> bool:
        return op_type not in self.avoid_ops and (self.allowed_ops is None or op_type in self.allowed_ops)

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
