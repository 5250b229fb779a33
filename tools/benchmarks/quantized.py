"""Size, agreement and latency of torchvision's quantizable networks against their float files. Needs torchvision.

The weights are random, and calibration is on random images.
"""

import collections
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch.ao import quantization
from torchvision.models import quantization as networks

import torch_onnx_legacy

FORMS = (("qdq", 13), ("qoperator", 11), ("qoperator", 10), ("qdq", 11))


def build(name: str) -> tuple[torch.nn.Module, torch.nn.Module]:
    """The float network and its quantized twin."""
    torch.manual_seed(0)
    model = getattr(networks, name)(weights=None, quantize=False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # So that one batch gives it statistics that keep the activations alive.
    with torch.no_grad():
        model(torch.randn(8, 3, 224, 224))
        model.eval().fuse_model()
        model.qconfig = quantization.get_default_qconfig("x86")
        prepared = quantization.prepare(model)
        prepared(torch.randn(8, 3, 224, 224))
    return model, quantization.convert(prepared)


def measure(path: Path, image: torch.Tensor) -> tuple[torch.Tensor, float, collections.Counter[str]]:
    """The result, the median milliseconds on one thread, and the optimized graph's operators."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path.with_suffix(".optimized"))
    session = onnxruntime.InferenceSession(path, options)
    feed, laps = {"x": image.numpy()}, []
    for _ in range(30):
        start = time.perf_counter()
        (result,) = session.run(None, feed)
        laps.append(1000 * (time.perf_counter() - start))
    nodes = onnx.load(options.optimized_model_filepath, format="protobuf").graph.node
    return torch.from_numpy(result), statistics.median(laps), collections.Counter(node.op_type for node in nodes)


def main() -> None:
    warnings.simplefilter("ignore")
    print(
        "| Network | Form | Opset | Size | Steps off, mean and most | Integer convolutions | ms |\n" + "|---" * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for name in ("resnet18", "mobilenet_v3_large"):
            (plain, quantized), image = build(name), torch.randn(1, 3, 224, 224)
            step = [module for module in quantized.modules() if hasattr(module, "out_features")][-1].scale
            torch_onnx_legacy.export(plain, image, path)
            size = path.stat().st_size
            print(f"| {name} | float | 11 | {size / 2**20:.1f} MB | | | {measure(path, image)[1]:.1f} |")
            for form, opset in FORMS:
                torch_onnx_legacy.export(quantized, image, path, opset_version=opset, quantization=form)
                result, milliseconds, counts = measure(path, image)
                steps = (result - quantized(image)).abs() / step
                total = sum(count for op_type, count in counts.items() if "Conv" in op_type)
                print(
                    f"| | {form} | {opset} | {path.stat().st_size / size:.0%} | {steps.mean():.1f}, {steps.max():.0f} "
                    f"| {counts['QLinearConv']} of {total} | {milliseconds:.1f} |"
                )


if __name__ == "__main__":
    main()
