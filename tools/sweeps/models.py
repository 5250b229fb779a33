"""Export one small member of each family of torchvision, timm and transformers, and compare it with eager PyTorch.

Weights are random. The batch is dynamic, and so is the length of a text or a sound. Each file runs at other sizes than
the example's, in ONNX Runtime with its optimizer on. Exits with 1 unless every model matches.
"""

import argparse
import collections
import importlib
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import nn

import torch_onnx_legacy
from tools.sweeps.model_cases import SOURCES, Case
from torch_onnx_legacy.lowering.decomposing import Fallback

TOLERANCE = 1e-4
"""The largest error, as a share of the largest output."""
MIN_RESPONSE = 100 * TOLERANCE
"""Other inputs must change the output by this share, or a file that ignored its input could pass."""


def randomize(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Default initialization zeroes heads and residual branches, and lets the signal fade with depth."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and name.endswith("weight"):
            parameter.normal_(0, (1.5 / parameter[0].numel()) ** 0.5)
        elif parameter.numel() == 1 or bool((parameter == parameter.flatten()[0]).all()):
            is_gain = re.search("weight|gamma|scale|gain", name.rpartition(".")[2])
            parameter.uniform_(*((0.4, 0.8) if is_gain else (-0.1, 0.1)))
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.register_forward_pre_hook(_calibrate)
    if norms:
        model(*inputs)
    for norm in norms:
        norm._forward_pre_hooks.popitem()


def _calibrate(norm: Any, args: tuple[torch.Tensor, ...]) -> None:
    # The strongest sample's variance, for all channels. With a smaller one gated networks blow up, and their float32
    # results then differ from their own float64 ones in the first digit.
    norm.running_mean.normal_(0, 0.1 * float(args[0].std()))
    norm.running_var.uniform_(0.8, 1.2).mul_(args[0].square().flatten(1).mean(1).max())


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a - b).abs().max() / b.abs().max())


def check(build: Callable[[], Case], options: dict[str, Any]) -> tuple[str, str]:
    """A verdict and its details."""
    torch.manual_seed(0)
    model, make_inputs, axes = build()
    with torch.no_grad():
        example, inputs = make_inputs(2, 0), make_inputs(3, 1)
        randomize(model.eval(), inputs)
        expected = model(*inputs)
    response = distance(expected.roll(1, 0), expected)
    decomposed, lower = set[str](), Fallback.__call__

    def noting(self: Fallback, node: Any, args: list[Any]) -> Any:
        decomposed.add(node.operator.name)
        return lower(self, node, args)

    Fallback.__call__ = noting  # type: ignore[method-assign]
    names = [f"x{index}" for index in range(len(example))]
    with tempfile.TemporaryDirectory() as folder:
        path, start = str(Path(folder, "model.onnx")), time.perf_counter()
        program = torch_onnx_legacy.export(
            model, example, path, input_names=names, dynamic_axes=dict(zip(names, axes)), **options
        )
        seconds = time.perf_counter() - start
        onnx.checker.check_model(path)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(path, settings)
        feed = {x.name: inputs[names.index(x.name)].numpy() for x in session.get_inputs()}
        result = torch.from_numpy(session.run(None, feed)[0])
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return "WRONG", f"{result.dtype}{list(result.shape)} for {expected.dtype}{list(expected.shape)}"
    error = distance(result, expected)
    notes = [f"error {error:.0e}, response {response:.0e}, export {seconds:.1f} s"]
    notes += [f"decomposed: {' '.join(sorted(decomposed))}"] if decomposed else []
    notes += [f"guard: {guard.condition}" for guard in program.guards]
    return "BLIND" if not response >= MIN_RESPONSE else "ok" if error <= TOLERANCE else "WRONG", "; ".join(notes)


def _report(pipe: Connection, build: Callable[[], Case], options: dict[str, Any]) -> None:
    try:
        pipe.send(check(build, options))
    except torch_onnx_legacy.UnsupportedOperatorError as error:
        pipe.send(("REFUSED", str(error)))
    except Exception as error:
        pipe.send(("FAILED", f"{type(error).__name__}: {error}"))


def check_in_child(build: Callable[[], Case], options: dict[str, Any]) -> tuple[str, str]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_report, args=(sender, build, options))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return "CRASHED", ""
    finally:
        child.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="models whose source/name matches")
    parser.add_argument("--source", choices=SOURCES, action="append", help="default: all")
    parser.add_argument("--opset", type=int, default=11)
    parser.add_argument("--capture", choices=("trace", "export"), default="trace")
    args = parser.parse_args()
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    verdicts = collections.Counter[str]()
    for source in args.source or SOURCES:
        preload, models = SOURCES[source]
        for name, build in models.items():
            if re.search(args.only, f"{source}/{name}"):
                importlib.import_module(preload)  # Once, for all children.
                verdict, details = check_in_child(build, {"opset_version": args.opset, "capture": args.capture})
                verdicts[verdict] += 1
                print(f"{verdict:8}{source + '/' + name:44}{' '.join(details.split())[:900]}", flush=True)
    print(f"{verdicts['ok']} of {verdicts.total()} models match at opset {args.opset}.")
    return int(not verdicts or verdicts["ok"] < verdicts.total())


if __name__ == "__main__":
    sys.exit(main())
