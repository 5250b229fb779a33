"""Prints the table of networks by runtime in docs/runtimes.md.

Run it from the repository's root, after `make runtimes` and with torchvision installed:
`python -m tools.probes.networks [NETWORK ...]`.
"""

import sys

import numpy
import torch

import torch_onnx_legacy
from tools.install.runtimes import RECIPES, installed_python
from tools.probes.example_networks import NETWORKS
from tools.probes.old_runtime import Job, run_all


def error_on(target: str, model: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> float:
    """The greatest difference from eager PyTorch over the greatest output, with the optimizer off and on."""
    python = installed_python(target) or sys.exit(f"{target} is not installed. Run `make runtimes`.")
    proto = torch_onnx_legacy.export(model, args, target=target).model_proto
    feed = {value.name: arg.numpy() for value, arg in zip(proto.graph.input, args)}
    with torch.no_grad():
        expected = model(*args).numpy()
    errors = []
    for outputs in run_all(python, [Job(proto, feed, optimize) for optimize in (False, True)]):
        if isinstance(outputs, str):
            raise RuntimeError(outputs)
        if outputs[0].shape != expected.shape:
            raise RuntimeError(f"The result has the shape {outputs[0].shape}, not {expected.shape}.")
        errors.append(abs(outputs[0] - expected).max() / abs(expected).max())
    return float(numpy.max(errors))


def _cell(target: str, model: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> str:
    try:
        error = error_on(target, model, args)
    except RuntimeError as problem:
        print(f"{target}: {problem}", file=sys.stderr)
        return "refused" if isinstance(problem, torch_onnx_legacy.ExportError) else "fails"
    return f"{error:.0e}" if error else "0"


def main() -> None:
    print(f"| Network | {' | '.join(RECIPES)} |\n{'|---' * (len(RECIPES) + 1)}|")
    for name in sys.argv[1:] or NETWORKS:
        torch.manual_seed(0)
        model, args = NETWORKS[name]()
        print(f"| {name} | {' | '.join(_cell(target, model, args) for target in RECIPES)} |", flush=True)


if __name__ == "__main__":
    main()
