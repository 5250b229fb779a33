"""How an export's time and memory grow with a model's nodes, its inputs and outputs, its dynamic axes and its depth.

Each figure is from a fresh process, after a small export has done the imports. It needs Linux.
"""

import argparse
import io
import json
import subprocess
import sys
import time
from typing import Any

import torch

import torch_onnx_legacy
from tools.benchmarks.exporters import GatedLayer, peak_from_now

Case = tuple[Any, tuple[torch.Tensor, ...], dict[str, Any]]
"""A model, its example, and its dynamic axes."""


class Nested(torch.nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layer, self.inner = GatedLayer(), Nested(depth - 1) if depth > 1 else torch.nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(self.layer(x))


def layers(count: int) -> Case:
    return torch.nn.Sequential(*(GatedLayer() for _ in range(count))), (torch.randn(2, 8, 16),), {"x0": [0, 1]}


def inputs_and_outputs(count: int) -> Case:
    inputs = tuple(torch.randn(2, 4) for _ in range(count))
    return lambda *xs: [x.relu() + xs[0] for x in xs], inputs, {f"x{i}": {0: "batch"} for i in range(count)}


def dynamic_axes(count: int) -> Case:
    """Each has a label of its own. One size is their sum, and another what they broadcast to."""

    def joined(*xs: torch.Tensor) -> tuple[torch.Tensor, Any]:
        rows = torch.cat([x.view(x.size(0), 2, 2).relu() for x in xs])
        return rows.reshape(rows.size(0), 4), sum(xs)

    return joined, tuple(torch.randn(2, 4) for _ in range(count)), {f"x{i}": [0] for i in range(count)}


def nested_modules(count: int) -> Case:
    return Nested(count), (torch.randn(2, 8, 16),), {"x0": [0, 1]}


CASES = {
    case.__name__: (case, count)
    for case, count in [(layers, 100), (inputs_and_outputs, 200), (dynamic_axes, 200), (nested_modules, 20)]
}


def export(case: Case) -> None:
    model, args, axes = case
    names = [f"x{i}" for i in range(len(args))]
    torch_onnx_legacy.export(model, args, io.BytesIO(), input_names=names, dynamic_axes=axes)


def measure(name: str, count: int) -> list[float]:
    torch.set_num_threads(1)
    export(CASES[name][0](2))
    case = CASES[name][0](count)
    peak, start = peak_from_now(), time.process_time()
    export(case)
    return [time.process_time() - start, peak()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--runs", type=int, default=3, help="the least of this many is reported")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one[0], int(options.one[1]))))
        return
    print("| Ten times the | Counts | Seconds | Ratio | Extra MB |\n|---|---|---|---|---|")
    for name in options.only:
        counts, figures = (CASES[name][1], 10 * CASES[name][1]), []
        for count in counts:
            command = [sys.executable, "-m", "tools.benchmarks.growth", "--one", name, str(count)]
            runs = [json.loads(subprocess.check_output(command)) for _ in range(options.runs)]
            figures.append([*map(min, zip(*runs))])
        (few, less), (many, more) = figures
        row = f"{counts[0]:,}, {counts[1]:,}", f"{few:.2f}, {many:.2f}", f"{many / few:.1f}", f"{less:.0f}, {more:.0f}"
        print(f"| {name.replace('_', ' ')} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
