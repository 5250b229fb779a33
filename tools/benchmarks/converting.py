"""Time and peak memory of `convert`, beside `onnx.version_converter` followed by onnxslim.

The files are the TorchScript exporter's. Each run is a fresh process, and counts whole: imports, reading and writing.
The extra memory is the peak above the process once it has imported its libraries.
It needs Linux, transformers and onnxslim.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from tools.benchmarks.exporters import MODELS, OPSET
from tools.benchmarks.graphs import nodes, with_noise

PROGRAMS = {
    "convert": ("onnx, torch, torch_onnx_legacy", "torch_onnx_legacy.convert(old, new, opset_version=opset)"),
    "peers": (
        "onnx, onnxslim",
        "onnx.save(onnxslim.slim(onnx.version_converter.convert_version(onnx.load(old), opset)), new)",
    ),
}
# The peak comes from /proc, since that of getrusage starts at the parent's.
FRAME = """
import re, sys, time, {}
def peak():
    return int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]) / 1024
old, new, opset, before = sys.argv[1], sys.argv[2], int(sys.argv[3]), peak()
{}
print(time.process_time(), peak(), peak() - before)
"""


def compare(name: str, folder: Path, opset: int, runs: int) -> None:
    (model, x, axes), old = with_noise(name), folder / "old.onnx"
    torch.onnx.export(model, (x,), old, dynamo=False, opset_version=OPSET, input_names=["x"], dynamic_axes={"x": axes})
    feeds, expected = {"x": x.numpy()}, model(x).detach().numpy()
    figures: dict[str, list[list[float]]] = {side: [] for side in PROGRAMS}
    for side in [*PROGRAMS] * runs:
        command = [sys.executable, "-c", FRAME.format(*PROGRAMS[side]), old, folder / f"{side}.onnx", str(opset)]
        figures[side].append([*map(float, subprocess.check_output(command).split()[-3:])])
    for side, rows in figures.items():
        new, (seconds, peak, extra) = folder / f"{side}.onnx", map(statistics.median, zip(*rows))
        [result] = onnxruntime.InferenceSession(new).run(None, feeds)
        np.testing.assert_allclose(result, expected, atol=1e-2 * np.abs(expected).max())
        given = f"{name} | {old.stat().st_size / 1e6:.0f} | {nodes(old):,}"
        print(f"| {given} | {side} | {seconds:.1f} | {peak:,.0f} | {extra:,.0f} | {nodes(new):,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet50", "bert", "gated100"])
    parser.add_argument("--opset", type=int, default=17, help=f"of the new files; the old ones have {OPSET}")
    parser.add_argument("--runs", type=int, default=3, help="the median of this many is reported")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | MB | Nodes | By | CPU seconds | Peak MB | Extra MB | Nodes after |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            compare(name, Path(folder), options.opset, options.runs)


if __name__ == "__main__":
    main()
