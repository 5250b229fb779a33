"""The nodes of each common layer under `assume_finite=True`, beside those that the built-in exporter gives it.

Each layer is exported at opsets 11 and 17, static and with a dynamic batch. `Constant` and `Identity` do not count.
The rows are the layers of which our file has more nodes, and the exit status is 1 if one has no reason in `KNOWN`. A
pair is left out if the built-in exporter fails, or if its file does not give PyTorch's result in ONNX Runtime.
"""

import argparse
import collections
import io
import itertools
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

import torch_onnx_legacy
from tools.benchmarks.layer_cases import CASES

OPSETS = (11, 17)
OURS = partial(torch_onnx_legacy.export, assume_finite=True)
BUILT_IN = partial(torch.onnx.export, dynamo=False)
# By the start of a layer's name, where the form with fewer nodes is wrong on finite numbers.
KNOWN = {
    "x.log1p": "`Log(1 + x)` is 0 for 1e-8",
    ("x.log2", "x.log10"): "a quotient of logarithms misses whole numbers, so `floor` is off by one",
    "torch.atan2": "`Atan(y / x)` is NaN at the origin",
    "F.grid_sample": "without `Clip`, ONNX Runtime misplaces huge coordinates",
    "nn.AvgPool2d(3, 2, 1, ceil_mode=True)": "RKNN, QNN, OpenVINO and ncnn misread a lone `AveragePool`",
    "torch.einsum": "`Einsum` does not broadcast a letter, and one of two dynamic sizes may be 1",
}


def operators(export: Callable[..., Any], model: Any, inputs: Any, opset: int, is_dynamic: bool) -> list[str]:
    """The file's nodes. Raises unless it gives PyTorch's result, with a dynamic batch at another size."""
    file, names = io.BytesIO(), [f"x{index}" for index in range(len(inputs))]
    axes = {name: [0] for name in names if is_dynamic}
    export(model, tuple(inputs), file, opset_version=opset, input_names=names, dynamic_axes=axes)
    inputs = [torch.cat([x, x[:1]]) if is_dynamic else x for x in inputs]
    session = onnxruntime.InferenceSession(file.getvalue())
    results = session.run(None, {x.name: inputs[names.index(x.name)].numpy() for x in session.get_inputs()})
    wanted = [x.detach() for x in tree_leaves(model(*inputs))]
    torch.testing.assert_close([*map(torch.as_tensor, results)], wanted, rtol=1e-3, atol=1e-4, equal_nan=True)
    nodes = onnx.load_from_string(file.getvalue()).graph.node
    return [node.op_type for node in nodes if node.op_type not in ("Constant", "Identity")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the layers' names")
    only, tally = parser.parse_args().only, collections.Counter[str]()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    print("| Layer | Opset | Batch | Ours | Built-in | Why |\n|---|---|---|---|---|---|")
    for name, (model, *inputs) in CASES.items():
        for opset, is_dynamic in itertools.product(OPSETS, (False, True)) if re.search(only, name) else ():
            ours = operators(OURS, model, inputs, opset, is_dynamic)
            try:
                theirs = operators(BUILT_IN, model, inputs, opset, is_dynamic)
            except Exception:
                tally["left out"] += 1
                continue
            if len(ours) <= len(theirs):
                tally["fewer" if len(ours) < len(theirs) else "as many"] += 1
                continue
            why = next((reason for start, reason in KNOWN.items() if name.startswith(start)), None)
            tally["more, for a reason" if why else "more"] += 1
            batch = "dynamic" if is_dynamic else "static"
            print(f"| `{name}` | {opset} | {batch} | {len(ours)} | {len(theirs)} | {why or ours} |", flush=True)
    print(f"\nOf {tally.total()} exports:", "; ".join(f"{count} {kind}" for kind, count in tally.most_common()))
    return int(tally["more"] > 0)


if __name__ == "__main__":
    sys.exit(main())
