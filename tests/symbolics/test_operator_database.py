"""A fixed sample of PyTorch's operator database at opset 11. `python -m tools.sweeps.operators` runs all of it."""

import re
import zlib

import pytest

from tools.sweeps.operator_cases import cases
from tools.sweeps.operators import check
from tools.tables import operators as operator_table
from torch_onnx_legacy import ExportError
from torch_onnx_legacy.lowering import registry
from torch_onnx_legacy.rewrites import table

KNOWN_GAPS = {
    r"histogram": "edges computed from the data could round differently",
    r"nn\.functional\.interpolate\.inter-area": "OpenCV's area filter has no symbolic",
    r"hash_tensor": "needs the bits of a float",
}


def sample():
    """Chosen by name, so that it stays the same when the database grows. Every known gap is in it."""
    for case in cases():
        reason = next((reason for pattern, reason in KNOWN_GAPS.items() if re.match(pattern, case.name)), None)
        if reason is not None:
            yield pytest.param(case, id=case.name, marks=pytest.mark.xfail(reason=reason, raises=ExportError))
        elif zlib.crc32(case.name.encode()) % 6 == 0:
            yield pytest.param(case, id=case.name)


@pytest.mark.filterwarnings("ignore::UserWarning", "error::torch_onnx_legacy.ExportWarning")
@pytest.mark.parametrize("case", list(sample()))
def test_matches_eager(case):
    assert check(case, opset=11), "eager PyTorch accepts none of its samples"


def test_the_operator_table_is_up_to_date():
    written = [path.read_text(encoding="utf-8") for path in (operator_table.PAGE, registry.INDEX, table.INDEX)]
    rendered = [operator_table.render(), operator_table.render_index(), operator_table.render_rule_index()]
    assert written == rendered, "run: python -m tools.tables.operators"
