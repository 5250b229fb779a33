"""Run other projects' own export code, unmodified, under `patch_torch()`, and compare their files with eager PyTorch.

Usage: make clients, or python -m tools.sweeps.clients [NAME ...] where Ultralytics, Brevitas and Optimum are installed.

Weights are random, nothing is downloaded, and the clients' automatic installs and online checks are off.
"""

import contextlib
import functools
import io
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import nn

import torch_onnx_legacy

LEVELS = (onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)


def ours(path: Path | str, opset: int) -> onnx.ModelProto:
    proto = onnx.load(path)
    onnx.checker.check_model(proto, full_check=True)
    assert proto.producer_name == "torch_onnx_legacy", f"{proto.producer_name} wrote the file"
    assert [entry.version for entry in proto.opset_import if not entry.domain] == [opset]
    return proto


def compare(proto: onnx.ModelProto, x: torch.Tensor, expected: list[torch.Tensor], **tolerance) -> float:
    """The largest difference."""
    worst = 0.0
    for level in LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = level, 3
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        results = [torch.from_numpy(y) for y in session.run(None, {session.get_inputs()[0].name: x.numpy()})]
        torch.testing.assert_close(results, expected, **tolerance)
        worst = max(worst, *(float((a - b).abs().max()) for a, b in zip(results, expected)))
    return worst


def cut_points(proto: onnx.ModelProto, head: str) -> dict[str, tuple]:
    """Each Conv and each of the head's Concat of feature maps, with its result's name and its number of inputs."""
    graph, from_image = proto.graph, {"images"}
    for node in graph.node:
        if node.op_type != "Shape" and not from_image.isdisjoint(node.input):
            from_image.update(node.output)
    return {
        node.name: (node.output[0], len(node.input))
        for node in graph.node
        if node.output[0] in from_image
        and (node.op_type == "Conv" or (node.op_type == "Concat" and node.name.startswith(head)))
    }


def yolo(configuration: str, simplify: bool) -> str:
    from ultralytics import YOLO

    model, x = YOLO(configuration), torch.rand(1, 3, 128, 128)
    # With the initial statistics the signal dies out, and the results would be the biases whatever the file does.
    for norm in model.model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        model.model.train()(torch.rand(4, 3, 128, 128))
        result = model.model.eval()(x)[0]
        other = model.model(torch.rand_like(x))[0]
    expected, others = (list(y) if isinstance(y, tuple) else [y] for y in (result, other))
    assert all((a - b).abs().max() > 0.1 for a, b in zip(expected, others)), "the results hardly depend on the image"

    export = functools.partial(model.export, format="onnx", opset=11, imgsz=128, simplify=simplify, device="cpu")
    with torch_onnx_legacy.patch_torch():
        proto = ours(export(), 11)
    worst = compare(proto, x, expected, rtol=1e-3, atol=1e-3)
    head = f"/model.{len(model.model.model) - 1}/"
    names, wanted = cut_points(proto, head), cut_points(onnx.load(export()), head)
    assert names == wanted, f"names differ from the built-in exporter's: {sorted(names.items() ^ wanted.items())}"
    concats = sum("Concat" in name for name in names)
    return f"difference {worst:.1e}; {len(names) - concats} Conv and {concats} Concat names are the built-in exporter's"


def brevitas_qcdq(bits: int, per_channel: bool, dynamo: bool = False) -> str:
    from brevitas import nn as qnn
    from brevitas.export import export_onnx_qcdq
    from brevitas.quant import Int32Bias

    layer = {"weight_bit_width": bits, "weight_scaling_per_output_channel": per_channel}
    # Under torch.export Brevitas takes no quantized bias, and ONNX Runtime's optimizer would round a float one.
    layer.update({"bias": False} if dynamo else {"bias_quant": Int32Bias})
    activation = {"bit_width": bits, "return_quant_tensor": True}
    model = nn.Sequential(
        qnn.QuantIdentity(**activation),
        qnn.QuantConv2d(3, 8, 3, **layer),
        qnn.QuantReLU(**activation),
        nn.MaxPool2d(2),
        qnn.QuantConv2d(8, 8, 3, **layer),
        qnn.QuantReLU(**activation),
        nn.Flatten(),
        qnn.QuantLinear(8 * 5 * 5, 10, **layer),
    )
    example, x = torch.randn(2, 3, 16, 16), torch.randn(5, 3, 16, 16)
    with torch.no_grad():
        model(example)  # Sets the activations' scales.
        expected = [model.eval()(x)]
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    with torch_onnx_legacy.patch_torch():
        export_onnx_qcdq(model, args=example, export_path="qcdq.onnx", opset_version=13, dynamo=dynamo, **names)
    proto = ours("qcdq.onnx", 13)
    counts = {name: sum(n.op_type == name for n in proto.graph.node) for name in ("QuantizeLinear", "Clip")}
    assert counts["QuantizeLinear"] >= 3 and (counts["Clip"] >= 3 or bits == 8), counts
    return f"difference {compare(proto, x, expected, rtol=1e-4, atol=1e-5):.1e}; {counts}"


def optimum(class_name: str, task: str, runner: str, **sizes) -> str:
    """Optimum's own classes then generate from the files."""
    import transformers
    from optimum import onnxruntime as runners
    from optimum.exporters.onnx import main_export

    kind, folder = getattr(transformers, class_name), Path(class_name)
    tokens = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    model = kind(kind.config_class(**tokens, **sizes)).eval()
    with torch.no_grad():  # With its initial weights it would repeat one token.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)
    model.save_pretrained(folder)
    with torch_onnx_legacy.patch_torch():
        main_export(str(folder), folder / "onnx", task=task, opset=11)
    files = sorted((folder / "onnx").glob("*.onnx"))
    for file in files:
        if "merged" in file.name:  # Optimum joins two of the others, and signs the result.
            assert {entry.version for entry in onnx.load(file).opset_import if not entry.domain} == {11}
        else:
            ours(file, 11)
    inputs = {"input_ids": torch.randint(3, 100, (2, 6)), "attention_mask": torch.tensor([[1] * 6, [0, 0] + [1] * 4])}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(2, 80, 3000)}
    expected, result = (
        transformers.GenerationMixin.generate(each, **inputs, min_new_tokens=32, max_new_tokens=32)
        for each in (model, getattr(runners, runner).from_pretrained(folder / "onnx"))
    )
    assert torch.equal(result, expected) and len(expected[:, -32:].unique()) > 2, (result, expected)
    return f"32 greedy tokens for each of 2 inputs, from {', '.join(file.name for file in files)}"


_DECODER = functools.partial(
    optimum,
    task="text-generation-with-past",
    runner="ORTModelForCausalLM",
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
)
_WHISPER = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
CASES = {
    "yolov8n": functools.partial(yolo, "yolov8n.yaml", simplify=False),
    "yolov8n-seg": functools.partial(yolo, "yolov8n-seg.yaml", simplify=False),
    "yolov8n-slimmed": functools.partial(yolo, "yolov8n.yaml", simplify=True),
    "yolov8n-seg-slimmed": functools.partial(yolo, "yolov8n-seg.yaml", simplify=True),
    "brevitas-8-bit": functools.partial(brevitas_qcdq, 8, per_channel=False),
    "brevitas-4-bit-per-channel": functools.partial(brevitas_qcdq, 4, per_channel=True),
    "brevitas-dynamo": functools.partial(brevitas_qcdq, 4, per_channel=True, dynamo=True),
    "optimum-llama": functools.partial(_DECODER, "LlamaForCausalLM", intermediate_size=32, num_key_value_heads=2),
    "optimum-qwen2": functools.partial(_DECODER, "Qwen2ForCausalLM", intermediate_size=32, num_key_value_heads=2),
    "optimum-gemma": functools.partial(
        _DECODER, "GemmaForCausalLM", intermediate_size=32, num_key_value_heads=2, head_dim=8
    ),
    "optimum-gpt2": functools.partial(_DECODER, "GPT2LMHeadModel"),
    "optimum-t5": functools.partial(
        optimum,
        "T5ForConditionalGeneration",
        "text2text-generation-with-past",
        "ORTModelForSeq2SeqLM",
        d_model=32,
        d_kv=4,
        d_ff=32,
        num_layers=2,
    ),
    "optimum-whisper": functools.partial(
        optimum,
        "WhisperForConditionalGeneration",
        "automatic-speech-recognition-with-past",
        "ORTModelForSpeechSeq2Seq",
        d_model=32,
        begin_suppress_tokens=None,
        **_WHISPER,
    ),
}


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"There is no case {unknown[0]!r}. There are: {', '.join(CASES)}")
    failures, start = 0, os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=folder)
        os.chdir(folder)
        for name in names or CASES:
            torch.manual_seed(0)
            try:
                with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                    warnings.simplefilter("ignore")
                    warnings.simplefilter("always", torch_onnx_legacy.ExportWarning)
                    outcome = f"matches: {CASES[name]()}"
            except Exception:
                outcome, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
            print(f"{name:28}{outcome}", flush=True)
        os.chdir(start)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
