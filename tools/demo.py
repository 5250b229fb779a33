"""Exports a pretrained sentence encoder at opset 11, and compares ONNX Runtime with PyTorch at other sizes."""

import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
import transformers

import torch_onnx_legacy

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-4


def load() -> torch.nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoModel.from_pretrained(NAME)
    except OSError:
        print(f"{NAME} could not be downloaded, so this is its architecture with random weights.")
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        return transformers.BertModel(transformers.BertConfig(**sizes)).eval()


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    """Random token ids, with padding at the end of the last row."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 :] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask}


def main() -> int:
    torch.manual_seed(0)
    model, example = load(), tokens(2, 9)
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "minilm.onnx"), time.perf_counter()
        axes = {name: {0: "batch", 1: "length"} for name in example}
        torch_onnx_legacy.export(model, (), path, kwargs=example, opset_version=11, dynamic_axes=axes)
        seconds, megabytes = time.perf_counter() - start, path.stat().st_size / 2**20
        print(f"Exported {NAME} at opset 11 in {seconds:.1f} s ({megabytes:.0f} MB).")
        session = onnxruntime.InferenceSession(path)
    worst = 0.0
    for batch, length in ((2, 9), (1, 4), (5, 60)):
        inputs = tokens(batch, length)
        result = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]
        with torch.no_grad():
            difference = (model(**inputs).last_hidden_state - torch.from_numpy(result)).abs().max().item()
        print(f"  batch {batch}, length {length:2}: ONNX Runtime and PyTorch differ by at most {difference:.1e}")
        worst = max(worst, difference)
    return int(not worst < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
