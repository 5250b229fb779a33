"""Exports PyTorch's operator database and compares ONNX Runtime with eager PyTorch.

`python -m tools.sweeps.operators --opset 11` prints each case that is not right, and exits 1 if any file is bad.
"""

import argparse
import collections
import re
import sys
import warnings

import onnxruntime
import torch

from tests.harness import assert_matches_eager
from tools.sweeps.operator_cases import DTYPES, Case, cases
from torch_onnx_legacy import ExportError


def check(case: Case, opset: int, samples: int = 4, dynamic: bool = False) -> int:
    """Raises `ExportError` for a refusal and anything else for a bad file. Returns how many samples matched."""
    found, refusal = case.samples(samples), None
    for function, example in found:
        axes = {f"x{index}": list(range(x.dim())) for index, x in enumerate(example)} if dynamic else {}
        try:
            assert_matches_eager(function, example, opset=opset, rtol=1e-3, atol=1e-4, dynamic_axes=axes)
        except ExportError as error:
            refusal = error  # A later sample may still give a bad file.
    if refusal is not None:
        raise refusal
    return len(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opset", type=int, default=11)
    parser.add_argument("--only", default="", help="a regular expression on the cases' names")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32", "int64"])
    parser.add_argument("--samples", type=int, default=4, help="how many of each case's samples, at least 2")
    parser.add_argument("--dynamic", action="store_true", help="declare every axis of every input dynamic")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    torch.set_num_threads(1)
    counts: collections.Counter[str] = collections.Counter()
    for case in cases(tuple(options.dtypes)):
        if not re.search(options.only, case.name):
            continue
        try:
            counts["right"] += bool(check(case, options.opset, options.samples, options.dynamic))
        except Exception as error:
            counts[verdict := "refused" if isinstance(error, ExportError) else "bad"] += 1
            lines = [
                line.strip() for line in str(error).splitlines() if not re.search(r"\.py:\d+|cannot be exported", line)
            ]
            print(case.name, verdict, " ".join(lines)[:300], sep="\t", flush=True)
    total = counts.total()
    share = counts["right"] / max(total, 1)
    print(f"{share:.1%} of {total} right, {counts['refused']} refused, {counts['bad']} bad")
    return int(counts["bad"] > 0)


if __name__ == "__main__":
    sys.exit(main())
