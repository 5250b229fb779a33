"""Tiny random models, saved as a Hub's repository is."""

import torch
import transformers as hf

TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
GROUPED = {**TOKENS, **SMALL, "num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 64}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
TWO_SIDED = {**TOKENS, "d_model": 16, "decoder_start_token_id": 1}
TWO_SIDED |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDES.items()}
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {**GROUPED, "num_hidden_layers": 2, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", GROUPED),
    "gemma2": ("Gemma2ForCausalLM", {**GROUPED, "sliding_window": 6}),
    "gpt2": ("GPT2LMHeadModel", {**TOKENS, "n_embd": 16, "n_layer": 1, "n_head": 2}),
    "mixtral": ("MixtralForCausalLM", {**GROUPED, "num_local_experts": 3}),
    "bloom": ("BloomForCausalLM", {**TOKENS, "hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        {**TOKENS, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**TWO_SIDED, "num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
    ),
    "vit": ("ViTForImageClassification", {**SMALL, "image_size": 16, "patch_size": 8}),
    "bert": ("BertForSequenceClassification", {**TOKENS, **SMALL}),
    "gpt-neo": (
        "GPTNeoForCausalLM",
        {
            **TOKENS,
            "hidden_size": 8,
            "num_layers": 1,
            "num_heads": 2,
            "attention_types": [[["local"], 1]],
            "max_position_embeddings": 16,
        },
    ),
}


def saved(architecture, folder, dtype=torch.float32):
    """The model, in float32. With their initial weights, most would repeat one token whatever the cache holds."""
    name, sizes = ARCHITECTURES[architecture]
    model = (kind := getattr(hf, name))(kind.config_class(**sizes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)
    model.to(dtype).save_pretrained(folder)
    return model.float()
