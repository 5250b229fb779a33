"""Nodes and latency of our files, beside those of PyTorch's exporters at the same opset.

The files run on one thread and take turns, so that other work on the machine slows them alike. It needs transformers
and onnxscript.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch

import torch_onnx_legacy
from tools.benchmarks.exporters import MODELS, build
from tools.benchmarks.timing import in_turns, session

LAST_OF_TORCHSCRIPT = 20


def with_noise(name: str) -> tuple[torch.nn.Module, torch.Tensor, list[int]]:
    """As `build`. No weight is all ones or zeros, which an exporter could drop."""
    torch.manual_seed(0)
    model, x, axes = build(name)
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.001)
    return model.eval(), x, axes


def nodes(path: Path) -> int:
    return sum(node.op_type != "Constant" for node in onnx.load(path, load_external_data=False).graph.node)


def compare(name: str, opset: int, folder: Path) -> None:
    model, x, axes = with_noise(name)
    paths = [folder / f"{exporter}.onnx" for exporter in ("ours", "dynamo", "TorchScript")]
    options = {"opset_version": opset, "input_names": ["x"]}
    torch_onnx_legacy.export(model, (x,), paths[0], dynamic_axes={"x": axes}, **options)
    shapes = (dict.fromkeys(axes, torch.export.Dim.AUTO),)
    torch.onnx.export(model, (x,), paths[1], dynamic_shapes=shapes, verbose=False, **options)
    if opset <= LAST_OF_TORCHSCRIPT:
        torch.onnx.export(model, (x,), paths[2], dynamic_axes={"x": axes}, dynamo=False, **options)
    else:
        paths.pop()
    runners, feeds, expected = [*map(session, paths)], {"x": x.numpy()}, model(x).detach().numpy()
    for runner in runners:
        np.testing.assert_allclose(runner.run(None, feeds)[0], expected, atol=1e-2 * np.abs(expected).max())
    columns = [f"{nodes(path):,}" for path in paths], [f"{ms:.4g}" for ms in in_turns(runners, feeds)]
    print(f"| {name} | {opset} |", *(" | ".join([*cells, ""][:3]) + " |" for cells in columns), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[x for x in MODELS if x != "gated1000"])
    parser.add_argument("--opsets", nargs="+", type=int, default=[18, 23])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Opset | Nodes: ours | dynamo | TorchScript | Run, ms: ours | dynamo | TorchScript |")
    for name in options.models:
        for opset in options.opsets:
            with tempfile.TemporaryDirectory() as folder:
                compare(name, opset, Path(folder))


if __name__ == "__main__":
    main()
