"""How many nodes onnxslim still removes from static exports of the benchmark's networks. It needs onnxslim.

Its fusion of MatMul and Add into Gemm is off. Untrained norms multiply by ones, and untrained biases add zeros, which
it would remove as well; so every weight gets noise, unless `--untrained` is given.
"""

import argparse
import collections
import sys

import onnx
import onnxslim
import torch

import torch_onnx_legacy
from tools.benchmarks.exporters import MODELS, OPSET, build

MOST = 0.03


def operators(model: onnx.ModelProto) -> collections.Counter[str]:
    return collections.Counter(node.op_type for node in model.graph.node if node.op_type != "Constant")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opset", type=int, default=OPSET)
    parser.add_argument("--untrained", action="store_true")
    options, shares = parser.parse_args(), []
    print("| Model | Nodes | Removed | Which |\n|---|---|---|---|")
    for name in (name for name in MODELS if not name.startswith("gated")):
        torch.manual_seed(0)
        model, x, _ = build(name)
        for parameter in () if options.untrained else model.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.01)
        proto = torch_onnx_legacy.export(model, x, opset_version=options.opset).model_proto
        before = operators(proto)
        removed = before - operators(onnxslim.slim(proto, skip_fusion_patterns=["FusionGemm"]))
        shares.append(removed.total() / before.total())
        print(f"| {name} | {before.total()} | {shares[-1]:.1%} | {dict(removed) or ''} |", flush=True)
    return int(max(shares) >= MOST)


if __name__ == "__main__":
    sys.exit(main())
