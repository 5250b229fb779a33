"""Export time and extra memory, beside both of PyTorch's exporters.

Each run is a fresh process that has built the model and called it once. The time includes the exporter's own imports,
but not that of `onnx`, which all need. It needs Linux, transformers and onnxscript, and matplotlib for `--chart`.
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
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx  # noqa: F401
import torch

OPSET, DYNAMO_OPSET = 14, 18  # The lowest with attention in the TorchScript exporter, and the other's lowest.
MODELS = ("resnet50", "vit", "bert", "gpt2", "gated100", "gated1000")
COLOURS = {"ours": "#1b6ec2", "TorchScript": "#e08a1e", "dynamo": "#8a8a8a"}
_TOO_SLOW = {("gated1000", "dynamo")}
Rows = dict[tuple[str, str], list[float]]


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
        return self.inner(x, **{} if x.is_floating_point() else {"attention_mask": x > 0})[0]


def build(name: str) -> tuple[torch.nn.Module, torch.Tensor, list[int]]:
    """A model with random weights, its example, and the dynamic axes."""
    if name.startswith("gated"):
        layers = (GatedLayer() for _ in range(int(name.removeprefix("gated"))))
        return torch.nn.Sequential(*layers), torch.randn(2, 8, 16), [0, 1]
    import transformers

    family = {"resnet50": "ResNet", "vit": "ViT", "bert": "Bert", "gpt2": "GPT2"}[name]
    model = FirstResult(getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")()))
    model.inner.config.use_cache = False
    if name in ("resnet50", "vit"):
        return model, torch.randn(2, 3, 224, 224), [0]
    return model, torch.randint(1000, (2, 64)), [0, 1]


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_from_now() -> Callable[[], float]:
    """Gives a function for the most megabytes that this process has since had, above those that it has now."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident = _megabytes("VmRSS")
    return lambda: _megabytes("VmHWM") - resident


def _export(exporter: str, model: torch.nn.Module, x: torch.Tensor, axes: list[int], path: str) -> None:
    options: dict[str, Any] = {"opset_version": OPSET, "input_names": ["x"], "dynamic_axes": {"x": axes}}
    if exporter == "ours":
        import torch_onnx_legacy

        torch_onnx_legacy.export(model, (x,), path, **options)
    elif exporter == "TorchScript":
        torch.onnx.export(model, (x,), path, dynamo=False, **options)
    else:
        shapes = (dict.fromkeys(axes, torch.export.Dim.AUTO),)
        torch.onnx.export(model, (x,), path, input_names=["x"], opset_version=DYNAMO_OPSET, dynamic_shapes=shapes)


def measure(name: str, exporter: str, path: str) -> list[float]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x, axes = build(name)
    with torch.no_grad():
        model.eval()(x)
    peak, start = peak_from_now(), time.perf_counter()
    _export(exporter, model, x, axes, path)
    seconds, extra = time.perf_counter() - start, peak()

    return [seconds, extra]


def draw(rows: Rows, path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    models = list(dict.fromkeys(name for name, _ in rows))
    for column, (panel, title, form) in enumerate(
        zip(panels, ("Seconds to export", "Extra memory, MB"), ("%.1f", "%.0f"))
    ):
        for offset, (exporter, colour) in enumerate(COLOURS.items()):
            found = {
                i + 0.27 * (offset - 1): rows[name, exporter][column]
                for i, name in enumerate(models)
                if (name, exporter) in rows
            }
            panel.bar_label(
                panel.barh([*found], [*found.values()], 0.25, color=colour, label=exporter), fmt=form, padding=2
            )
        panel.set(title=title, xticks=[], xmargin=0.1)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(models)), models)
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Creator": None, "Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--exporters", nargs="+", choices=COLOURS, default=[*COLOURS])
    parser.add_argument("--runs", type=int, default=3, help="the median of this many; dynamo, which is slow, runs once")
    parser.add_argument("--chart", nargs="+", default=[], metavar="FILE", help="also draw the figures, as SVG or PNG")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(*options.one, f"{folder}/model.onnx")))
        return
    print("| Model | Exporter | Seconds | Extra MB |\n|---|---|---|---|")
    rows: Rows = {}
    for name in options.models:
        for exporter in (exporter for exporter in options.exporters if (name, exporter) not in _TOO_SLOW):
            command = [sys.executable, "-m", "tools.benchmarks.exporters", "--one", name, exporter]
            count = 1 if exporter == "dynamo" else options.runs
            runs = [json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(count)]
            seconds, extra = rows[name, exporter] = [*map(statistics.median, zip(*runs))]
            print(f"| {name} | {exporter} | {seconds:.2f} | {extra:,.0f} |", flush=True)
    for path in options.chart:
        draw(rows, path)


if __name__ == "__main__":
    main()
