"""The models of `tools.sweeps.models`. None is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

BATCH, BATCH_AND_LENGTH = {0: "batch"}, {0: "batch", 1: "length"}


class Case(NamedTuple):
    model: nn.Module
    make_inputs: Callable[[int, int], tuple[torch.Tensor, ...]]
    """From a batch size, and 0 or 1 for the shorter or the longer length."""
    dynamic_axes: list[dict[int, str]]


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return next(iter(self.model(**dict(zip(self.names, inputs))).values()))


def _on_images(model: nn.Module, side: int) -> Case:
    def images(batch: int, _: int) -> tuple[torch.Tensor]:
        # Each has its own color, since pooling averages plain noise away.
        return (torch.randn(batch, 3, side, side) + 2 * torch.randn(batch, 3, 1, 1),)

    return Case(model, images, [BATCH])


def _torchvision(name: str, side: int = 64, **options: Any) -> Case:
    import torchvision

    if name.startswith(("fcn", "deeplab", "lraspp")):
        model = torchvision.models.get_model(name, weights_backbone=None)
        return _on_images(FirstOutput(model, "input" if name.startswith("lraspp") else "x"), side)
    return _on_images(torchvision.models.get_model(name, **options), side)


def _timm(name: str, side: int = 64, **options: Any) -> Case:
    import timm

    return _on_images(timm.create_model(name, **options), side)


def _transformer(kind: str, **options: Any) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(kind, **options)
    config.use_cache = False
    return transformers.AutoModel.from_config(config)


def _tokens(batch: int, longer: int) -> tuple[torch.Tensor, ...]:
    """Ids and a mask that pads the first row."""
    ids = torch.randint(3, 99, (batch, 7 + 5 * longer))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return ids, mask


def _text(kind: str, **options: Any) -> Case:
    model = _transformer(kind, vocab_size=99, pad_token_id=0, **options)
    return Case(FirstOutput(model, "input_ids", "attention_mask"), _tokens, [BATCH_AND_LENGTH] * 2)


def _mamba() -> Case:
    """It loops over the tokens in Python, so its length is static."""
    model = _text("mamba", hidden_size=32, num_hidden_layers=2).model
    return Case(model, lambda batch, _: _tokens(batch, 0), [BATCH] * 2)


def _text_to_text(kind: str, **options: Any) -> Case:
    model = _transformer(kind, vocab_size=99, pad_token_id=0, **options)
    return Case(
        FirstOutput(model, "input_ids", "attention_mask", "decoder_input_ids"),
        lambda batch, longer: (*_tokens(batch, longer), torch.randint(3, 99, (batch, 4 + longer))),
        [BATCH_AND_LENGTH, BATCH_AND_LENGTH, {0: "batch", 1: "target"}],
    )


def _vision(kind: str, **options: Any) -> Case:
    return _on_images(FirstOutput(_transformer(kind, **options), "pixel_values"), 32)


def _sound(kind: str) -> Case:
    layers = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
    model = FirstOutput(_transformer(kind, **_SMALL, **layers), "input_values")
    return Case(model, lambda batch, longer: (torch.randn(batch, 400 + 130 * longer),), [BATCH_AND_LENGTH])


def _whisper() -> Case:
    model = _transformer("whisper", **_BART, num_mel_bins=8, max_source_positions=15, vocab_size=99, pad_token_id=0)
    return Case(
        FirstOutput(model, "input_features", "decoder_input_ids"),
        lambda batch, longer: (torch.randn(batch, 8, 30), _tokens(batch, longer)[0]),
        [BATCH, BATCH_AND_LENGTH],
    )


def _table(build: Callable[..., Case], names: str, *args: Any, **options: Any) -> dict[str, Callable[[], Case]]:
    return {name: partial(build, name, *args, **options) for name in names.split()}


_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_BART = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_TORCHVISION = {
    **_table(_torchvision, "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s mnasnet0_5"),
    **_table(_torchvision, "mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d"),
    **_table(_torchvision, "shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 wide_resnet50_2"),
    **_table(_torchvision, "googlenet inception_v3", 96, init_weights=False, aux_logits=False),
    **_table(_torchvision, "vit_b_32", image_size=64),
    **_table(_torchvision, "maxvit_t", 224),
    **_table(_torchvision, "fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large"),
}
_TIMM = {
    **_table(_timm, "convnextv2_atto cspresnet50 dla34 dpn68 edgenext_xx_small efficientvit_b0 fastvit_t8"),
    **_table(_timm, "focalnet_tiny_srf ghostnet_050 lcnet_035 mixnet_s mobilenetv4_conv_small mobileone_s0"),
    **_table(_timm, "mobilevit_xxs nf_regnet_b0 poolformer_s12 pvt_v2_b0 repvit_m0_9 res2net50_48w_2s"),
    **_table(_timm, "resnest14d rexnet_100 skresnet18 tf_efficientnet_lite0 ese_vovnet19b_dw"),
    **_table(_timm, "deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 resmlp_12_224", 112, img_size=112),
    **_table(_timm, "coat_lite_tiny pit_ti_224 xcit_nano_12_p16_224 convit_tiny", img_size=64),
    **_table(_timm, "levit_128s efficientformerv2_s0 tiny_vit_5m_224 crossvit_tiny_240", 224),
    **_table(_timm, "davit_tiny twins_pcpvt_small inception_next_atto mambaout_femto hrnet_w18_small eca_nfnet_l0"),
    **_table(_timm, "resnetblur18 gcresnext26ts starnet_s050 hgnetv2_b0"),
    **_table(_timm, "eca_halonext26ts lambda_resnet26t botnet26t_256 mobilevitv2_050", 256),
    **_table(_timm, "swin_tiny_patch4_window7_224 cait_xxs24_224 mvitv2_tiny volo_d1_224", img_size=64),
}
_TRANSFORMERS = {
    **_table(_text, "bert roberta albert electra deberta-v2 mpnet gpt_neox phi falcon", **_SMALL),
    **_table(_text, "llama qwen2 qwen3 gemma phi3", **_SMALL, num_key_value_heads=2, head_dim=8),
    **_table(_text, "mistral gemma2", **_SMALL, num_key_value_heads=2, head_dim=8, sliding_window=9),
    **_table(_text, "mixtral", **_SMALL, num_key_value_heads=2, num_local_experts=4),
    **_table(_text, "modernbert roformer convbert mobilebert", **_SMALL),
    **_table(_text, "gptj", n_embd=32, n_layer=2, n_head=4, rotary_dim=4),
    **_table(_text, "xlnet", d_model=32, n_layer=2, n_head=4, d_inner=48),
    "mamba": _mamba,
    **_table(_vision, "segformer convnext"),
    **_table(_text, "distilbert", dim=32, n_layers=2, n_heads=4, hidden_dim=48),
    **_table(_text, "gpt2 bloom", hidden_size=32, n_layer=2, n_head=4),
    **_table(_text, "opt", **_SMALL, ffn_dim=48, word_embed_proj_dim=32),
    **_table(_text_to_text, "t5", d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4),
    **_table(_text_to_text, "bart marian", **_BART),
    **_table(_vision, "vit beit dinov2 clip_vision_model", **_SMALL, image_size=32, patch_size=8),
    **_table(_sound, "wav2vec2 hubert wavlm"),
    "whisper": _whisper,
}
SOURCES = {
    "torchvision": ("torchvision", _TORCHVISION),
    "timm": ("timm", _TIMM),
    "transformers": ("transformers.modeling_utils", _TRANSFORMERS),
}
"""For each source, the module that is slow to import, and the models."""
