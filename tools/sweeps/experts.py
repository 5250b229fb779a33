"""Exports tiny mixtures of experts from transformers at opset 11, and runs them on inputs that route otherwise.

The example has two tokens, so that most experts get none. Each model is tried with both of transformers' ways to run
its experts: a Python loop over those that were hit, and one grouped product.
"""

import argparse
import sys
import warnings
from typing import Any

import torch
import transformers

import torch_onnx_legacy

_SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEEPSEEK = {
    "n_routed_experts": 8,
    "first_k_dense_replace": 0,
    "n_group": 2,
    "topk_group": 1,
    "n_shared_experts": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
_MODELS: dict[str, dict[str, Any]] = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {"num_experts": 8},
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "olmoe": {"num_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
}
_SHAPES = ((1, 2), (1, 3), (3, 17), (2, 40))
_TOLERANCE = 1e-4


def error_of(kind: str, implementation: str) -> float:
    """The largest error on any input, relative to the largest output."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **_MODELS[kind])
    model = transformers.AutoModel.from_config(config, experts_implementation=implementation).eval()

    def hidden(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids).last_hidden_state

    inputs = [torch.randint(3, 99, shape) for shape in _SHAPES]
    program = torch_onnx_legacy.export(hidden, inputs[0], opset_version=11, dynamic_axes={"ids": [0, 1]})
    with torch.no_grad():
        return max(float((program(ids) - hidden(ids)).abs().max() / hidden(ids).abs().max()) for ids in inputs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(_MODELS))
    cases = [(kind, way) for kind in parser.parse_args().kinds for way in ("eager", "grouped_mm")]
    warnings.simplefilter("ignore")
    errors = []
    for case in cases:
        try:
            errors.append(error_of(*case))
            print(*case, f"{errors[-1]:.0e}", flush=True)
        except torch_onnx_legacy.ExportError as error:
            print(*case, error, flush=True)
    matching = sum(error <= _TOLERANCE for error in errors)
    print(f"{matching} of {len(cases)} match; the largest error is {max(errors, default=0):.0e}")
    return int(matching < len(cases))


if __name__ == "__main__":
    sys.exit(main())
