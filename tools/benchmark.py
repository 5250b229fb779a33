"""Export time and extra memory, beside PyTorch's TorchScript exporter. Needs transformers and Linux.

Each run is a fresh process that has built the model and called it once. The time includes the exporter's own imports,
but not that of `onnx`, which both need.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import onnx
import torch

OPSET = 14  # The lowest at which the TorchScript exporter has attention.


class GatedLayer(torch.nn.Module):
    """Many nodes and little arithmetic."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.norm = torch.nn.Linear(16, 32), torch.nn.LayerNorm(16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        value, gate = self.project(x).view(*x.shape[:2], 2, 16).unbind(2)
        return self.norm(x + value * gate.sigmoid())


class FirstResult(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x)[0]


def build(name: str) -> tuple[torch.nn.Module, torch.Tensor, list[int]]:
    """A model with random weights, its example, and the dynamic axes."""
    if name == "gated100":
        return torch.nn.Sequential(*(GatedLayer() for _ in range(100))), torch.randn(2, 8, 16), [0, 1]
    import transformers

    if name == "resnet50":
        return FirstResult(transformers.ResNetModel(transformers.ResNetConfig())), torch.randn(2, 3, 224, 224), [0]
    return FirstResult(transformers.BertModel(transformers.BertConfig())), torch.randint(1000, (2, 64)), [0, 1]


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str, exporter: str, path: str) -> list[float]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    model, x, axes = build(name)
    with torch.no_grad():
        model.eval()(x)
    options = {"opset_version": OPSET, "input_names": ["x"], "dynamic_axes": {"x": axes}}
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, start = _megabytes("VmRSS"), time.perf_counter()
    if exporter == "ours":
        import torch_onnx_legacy

        torch_onnx_legacy.export(model, (x,), path, **options)
    else:
        torch.onnx.export(model, (x,), path, dynamo=False, **options)
    seconds, extra = time.perf_counter() - start, _megabytes("VmHWM") - resident
    return [seconds, extra, sum(node.op_type != "Constant" for node in onnx.load(path).graph.node)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(*options.one, f"{folder}/model.onnx")))
        return
    print("| Model | Exporter | Seconds | Extra MB | Nodes |\n|---|---|---|---|---|")
    for name in ("resnet50", "bert", "gated100"):
        for exporter in ("ours", "TorchScript"):
            command = [sys.executable, "-m", "tools.benchmark", "--one", name, exporter]
            runs = [json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(options.runs)]
            seconds, extra, nodes = map(statistics.median, zip(*runs))
            print(f"| {name} | {exporter} | {seconds:.2f} | {extra:.0f} | {nodes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
