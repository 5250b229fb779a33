"""Measures `precision=` on a pretrained decoder and on pretrained image classifiers.

It needs transformers and timm, the photographs in scikit-image's wheel (`pip install --no-deps scikit-image`), and
ONNX Runtime 1.2 from `make runtimes`.
"""

import argparse
import importlib.metadata
import math
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

import torch_onnx_legacy
from tools.benchmarks.timing import in_turns, session
from tools.install.runtimes import installed_python
from torch_onnx_legacy.verification.tool_chains import Job, run_jobs

DECODER, OLD_RUNTIME = "HuggingFaceTB/SmolLM2-135M-Instruct", "onnxruntime-1.2"
TEXTS, TOKENS = 8, 192
PHOTOGRAPHS = (
    "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png clock_motion.png"
)
CALIBRATED_ON, JUDGED_ON, BATCH = 32, 320, 8


def decoder(folder: Path, rows: list[str]) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32, use_cache=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    texts = [" ".join(text[:3000].split()) for _, text in sorted(topics.items()) if len(text) > 3000][:TEXTS]
    ids = [torch.tensor([tokenizer(text).input_ids[:TOKENS]]) for text in texts]
    print("| Precision | Opset | MB | Of the float size | Perplexity | One token, ms |")
    for precision, opset in (row.split(":") for row in rows):
        options = {"opset_version": int(opset), "precision": precision, "dynamic_axes": {"input_ids": {1: "length"}}}
        example = torch.tensor([tokenizer("The quick brown fox jumps over the lazy dog.").input_ids])
        torch_onnx_legacy.export(model, example, path := folder / "decoder.onnx", **options)
        runner, losses = session(path), []
        for row in ids:
            logits = torch.from_numpy(runner.run(None, {"input_ids": row.numpy()})[0])
            losses.append(torch.nn.functional.cross_entropy(logits[0, :-1], row[0, 1:]).item())
        size, [step] = path.stat().st_size, in_turns([runner], {"input_ids": ids[0][:, :1].numpy()})
        whole = size if precision == "float32" else sum(x.nbytes for x in model.parameters())
        figures = f"{size / 1e6:.1f} | {size / whole:.1%} | {math.exp(statistics.mean(losses)):.2f} | {step:.0f}"
        print(f"| {precision} | {opset} | {figures} |", flush=True)


def crops(count: int, config: dict) -> list[torch.Tensor]:
    from PIL import Image
    from torchvision import transforms

    data = importlib.metadata.distribution("scikit-image").locate_file("skimage/data")
    photographs = [Image.open(f"{data}/{name}").convert("RGB") for name in PHOTOGRAPHS.split()]
    steps = [transforms.RandomResizedCrop(224, scale=(0.25, 1)), transforms.RandomHorizontalFlip()]
    prepare = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])])
    return list(torch.stack([prepare(photographs[i % len(photographs)]) for i in range(count)]).split(BATCH))


def by_onnx_runtime(source: Path, path: Path, examples: list[torch.Tensor], form: str, opset: int) -> None:
    """With its defaults, but by channel where it can, and in uint8. Its operators by channel take int8 anyway."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": x.numpy()} for x in examples])

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    kind = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
    types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    by_channel = {"per_channel": True, "extra_options": {"WeightSymmetric": True}}
    by_channel = by_channel if opset >= 13 or form == "qoperator" else {}
    quantization.quantize_static(source, path, Reader(), kind, **types, **by_channel)


def classifier(folder: Path, name: str) -> None:
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True).eval()
    examples, images = (crops(count, model.pretrained_cfg) for count in (CALIBRATED_ON, JUDGED_ON))
    plain, path, axes = folder / "float.onnx", folder / "small.onnx", {"dynamic_axes": {"x": {0: "batch"}}}
    with torch.no_grad():
        expected = torch.cat([model(x) for x in images]).numpy()

    rows = {}

    def show(label: str, results: list[np.ndarray] | None = None) -> None:
        runner = session(path)
        logits = np.concatenate(results or [runner.run(None, {"x": x.numpy()})[0] for x in images])
        kept = np.mean(logits.argmax(1) == expected.argmax(1))
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected - expected.mean())
        row = f"| {label} | {path.stat().st_size / plain.stat().st_size:.1%} | {kept:.1%} | {error:.1%} |"
        rows[row] = None if results else runner

    print(f"| {name} | Size | Top answer kept | Error of the logits | ms |")
    for form, opset in (("qdq", 13), ("qdq", 11), ("qoperator", 11)):
        torch_onnx_legacy.export(model, images[0], plain, opset_version=opset, **axes)
        options = {"precision": "int8", "calibration": examples, "quantization": form, **axes}
        torch_onnx_legacy.export(model, images[0], path, opset_version=opset, **options)
        show(f"ours, {form}, opset {opset}")
        by_onnx_runtime(plain, path, examples, form, opset)
        show(f"ONNX Runtime's, {form}, opset {opset}")
        if opset == 11:
            torch_onnx_legacy.export(model, images[0], path, target=OLD_RUNTIME, **options)
            job = Job(path, {"x": torch.cat(images).numpy()}, ["output"], True)
            [ran] = run_jobs(str(installed_python(OLD_RUNTIME)), "onnxruntime", [job])
            show(f"ours, {form}, on ONNX Runtime 1.2", list(ran.outputs))
    timed = {row: runner for row, runner in rows.items() if runner} | {"| float32 | | | |": session(plain)}
    times = dict(zip(timed, in_turns([*timed.values()], {"x": images[0][:1].numpy()})))
    for row in rows | timed:
        print(row, f"{times[row]:.0f} |" if row in times else "|")


def main() -> None:
    rows = "float32:11 float16:11 int8-weights:11 int8-weights:13 int4-weights:11 int4-weights:21"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decoder", nargs="*", default=rows.split(), metavar="PRECISION:OPSET")
    parser.add_argument("--classifiers", nargs="*", default=["resnet18.a1_in1k"], metavar="NAME", help="timm's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.decoder:
            decoder(Path(folder), options.decoder)
        for name in options.classifiers:
            classifier(Path(folder), name)


if __name__ == "__main__":
    main()
