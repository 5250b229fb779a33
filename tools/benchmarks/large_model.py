"""Exports a 5 GB Llama from sharded safetensors, converts the file, and reports each process's peak memory.

Each step is a process of its own. It needs transformers, Linux, 12 GB of memory and 16 GB of temporary files.
"""

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import torch_onnx_legacy

MOST_GIGABYTES, MOST_TO_CONVERT, TOLERANCE = 1.5, 1.0, 1e-4
OTHER_IDS = torch.arange(22).reshape(2, 11) * 1234


def build() -> torch.nn.Module:
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 26, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, vocab_size=32000, use_cache=False)
    return transformers.LlamaForCausalLM(config).eval()


def prepare(folder: Path, _: str) -> None:
    torch.manual_seed(0)
    model = build()
    model.save_pretrained(folder, max_shard_size="1GB")
    with torch.no_grad():
        torch.save(model(OTHER_IDS).logits, folder / "logits.pt")
    print(f"Weights: {sum(p.nbytes for p in model.parameters()) / 1e9:.2f} GB")


def export(folder: Path, capture: str) -> None:
    start = time.perf_counter()
    importlib.import_module("transformers.models.llama.modeling_llama")
    with torch_onnx_legacy.enable_fake_mode():
        model = build()
    axes = {"input_ids": {0: "batch", 1: "length"}}
    program = torch_onnx_legacy.export(model, torch.randint(32000, (3, 8)), dynamic_axes=axes, capture=capture)
    program.apply_weights(folder / "model.safetensors.index.json")
    program.save(folder / "llama.onnx")
    finish("Export", start, MOST_GIGABYTES)


def convert(folder: Path, _: str) -> None:
    start = time.perf_counter()
    torch_onnx_legacy.convert(folder / "llama.onnx", folder / "llama.onnx", opset_version=13)
    finish("Conversion", start, MOST_TO_CONVERT)


def shrink(folder: Path, precision: str) -> None:
    start, calibration = time.perf_counter(), [OTHER_IDS]
    program = torch_onnx_legacy.convert(
        folder / "llama.onnx", folder / "small.onnx", precision=precision, calibration=calibration
    )
    print(program.precision_report)
    finish(f"Conversion to {precision}, with its report", start, MOST_GIGABYTES)


def finish(step: str, start: float, most: float) -> None:
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    print(f"{step}: {time.perf_counter() - start:.0f} s, with a peak of {peak:.2f} GB")
    sys.exit(peak >= most)


def compare(folder: Path, _: str) -> None:
    import onnxruntime

    [logits] = onnxruntime.InferenceSession(folder / "llama.onnx").run(None, {"input_ids": OTHER_IDS.numpy()})
    expected = torch.load(folder / "logits.pt")
    error = float((torch.from_numpy(logits) - expected).abs().max() / expected.abs().max())
    print(f"ONNX Runtime at another size: an error of {error:.1e} of the largest logit")
    sys.exit(not error <= TOLERANCE)


STEPS = {step.__name__: step for step in (prepare, export, convert, shrink, compare)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capture", nargs="+", choices=("trace", "export"), default=["trace", "export"])
    parser.add_argument("--precision", nargs="*", default=["float16", "int4-weights", "int8"])
    parser.add_argument("--step", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        STEPS[options.step[0]](Path(options.step[1]), options.step[2])
        return 0
    with tempfile.TemporaryDirectory() as folder:

        def fails(step: str, choice: str = "") -> bool:
            flags = ["--step", step, folder, choice]
            return subprocess.run([sys.executable, "-m", "tools.benchmarks.large_model", *flags]).returncode != 0

        if fails("prepare"):
            return 1
        failures = 0
        for capture in options.capture:
            print(f'capture="{capture}"', flush=True)
            failures += fails("export", capture) + fails("compare", capture)
        failures += fails("convert") + fails("compare")
        failures += sum(fails("shrink", precision) for precision in options.precision)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
