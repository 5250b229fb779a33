"""The common layers and functions, for `layers.py`. Each case is `(model, *inputs)`, with the batch as first axis."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

ROWS, LINE, IMAGE, VOLUME = (
    torch.randn(2, 8),
    torch.randn(2, 8, 12),
    torch.randn(2, 8, 12, 12),
    torch.randn(2, 8, 4, 6, 6),
)
TOKENS, HEADS = torch.randn(2, 6, 8), torch.randn(2, 4, 6, 8)
IDS, LABELS, GRID = torch.randint(8, (2, 6)), torch.tensor([1, 5]), torch.rand(2, 5, 5, 2) * 2 - 1
PADDING = torch.arange(6) >= torch.tensor([[4], [6]])
CHANCES, SIGNS = torch.rand(2, 8), torch.tensor([1.0, -1.0])
Case = tuple[Any, ...]


class Call(nn.Module):
    """`function(*inputs)`, or `function(layer, *inputs)`."""

    def __init__(self, function: Callable[..., Any], *layer: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layer)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*self.layers, *inputs)


def _written(x: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[:, :4] = x[:, :4].sigmoid()
    return x


_NAMES = {"nn": nn, "F": F, "torch": torch, "Call": Call, "attend": F.scaled_dot_product_attention, "written": _written}
_PLAIN = (
    "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 RReLU SELU "
    "SiLU Sigmoid Softmax2d Softplus Softshrink Softsign Tanh Tanhshrink Dropout Dropout2d AlphaDropout Flatten"
)
_METHODS = (
    "abs neg exp log sqrt rsqrt reciprocal square sin cos tan atan erf floor ceil round trunc sign log1p log2 log10 "
    "sum mean amax max min argmax argmin std var norm prod tril triu nan_to_num isnan isinf isfinite"
)
# By their inputs. Each is Python's text for a module, or for a function's result.
_LAYERS: list[tuple[Case, str]] = [
    ((IMAGE,), "; ".join(f"nn.{name}()" for name in _PLAIN.split())),
    ((IMAGE,), "; ".join(f"x.{name}()" for name in _METHODS.split())),
    (
        (IMAGE,),
        """nn.GELU('tanh'); nn.PReLU(8); nn.Threshold(0.1, 0); nn.Softmax(1); nn.Softmax(-1); nn.LogSoftmax(1)
        nn.LogSoftmax(-1); nn.Softmin(-1); nn.Softplus(2); nn.CELU(2); nn.GLU(1)
        nn.Conv2d(8, 4, 3, 2, 1); nn.Conv2d(8, 8, 3, groups=8); nn.Conv2d(8, 4, 2, padding='same')
        nn.Conv2d(8, 4, 3, 1, 1, padding_mode='reflect'); nn.Conv2d(8, 4, 3, 1, 1, padding_mode='circular')
        nn.ConvTranspose2d(8, 4, 3, 2, 1, 1); nn.Sequential(nn.Conv2d(8, 4, 3), nn.BatchNorm2d(4))
        nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 3))
        nn.BatchNorm2d(8); nn.InstanceNorm2d(8); nn.InstanceNorm2d(8, affine=True); nn.GroupNorm(2, 8)
        nn.GroupNorm(1, 8); nn.GroupNorm(8, 8); nn.LayerNorm([8, 12, 12]); nn.LocalResponseNorm(3)
        nn.MaxPool2d(2); nn.MaxPool2d(3, 2, 1); nn.MaxPool2d(3, 2, ceil_mode=True); nn.MaxPool2d(2, dilation=2)
        nn.MaxPool2d(2, return_indices=True); nn.MaxPool2d(3, 2, 1, return_indices=True); nn.LPPool2d(2, 2)
        nn.AvgPool2d(2); nn.AvgPool2d(3, 1, 1); nn.AvgPool2d(3, 2, 1, count_include_pad=False)
        nn.AvgPool2d(3, 2, ceil_mode=True); nn.AvgPool2d(3, 2, 1, ceil_mode=True)
        nn.AdaptiveAvgPool2d(1); nn.AdaptiveAvgPool2d(3); nn.AdaptiveMaxPool2d(1); nn.AdaptiveMaxPool2d(3)
        nn.AdaptiveMaxPool2d(3, True); nn.AdaptiveAvgPool2d((None, 1))
        nn.ZeroPad2d(1); nn.ConstantPad2d(1, 2.0); nn.ReflectionPad2d(1); nn.ReplicationPad2d(1); nn.CircularPad2d(1)
        nn.ZeroPad2d(-1); nn.PixelShuffle(2); nn.PixelUnshuffle(2); nn.ChannelShuffle(2); nn.Unflatten(1, (2, 4))
        nn.Unfold(3, padding=1); nn.Unfold(2, stride=2); nn.Upsample(scale_factor=2); nn.Upsample(18)
        nn.Upsample(scale_factor=0.5); nn.Upsample(scale_factor=2, mode='bilinear'); nn.Upsample(17, mode='bilinear')
        nn.Upsample(scale_factor=2, mode='bicubic'); nn.UpsamplingBilinear2d(scale_factor=2)
        nn.Upsample(6, mode='area'); nn.Upsample(scale_factor=1.3); nn.Upsample(scale_factor=1.3, mode='bilinear')
        F.normalize(x); F.normalize(x, 1); x.clamp(min=0); x.clamp(max=1); x.clamp(-1, 1); x ** 2; x ** 0.5; 2 ** x
        1 - x; 1 / x; x // 2; x % 2; x.fmod(2); x >= 0; x <= 0; x == 0; x != 0; (x > 0).any(1); (x > 0).all(1)
        x.sum(1); x.mean((2, 3)); x.max(1); x.amin(1); x.argmax(1); x.logsumexp(1); x.std(1); x.var(1, False)
        x.norm(dim=1); x.cumsum(1); x.topk(3); x.topk(3, 1, False); x.sort(); x.argsort(); torch.var_mean(x, 1)
        x.flip(3); x.flip(2, 3); x.roll(1, 2); x.roll((1, 1), (2, 3)); x.chunk(2, 1); x.chunk(4, 1); x.split(2, 1)
        x.unbind(1); x[:, 0]; x[:, 1:3]; x[..., ::2, ::2]; x[:, :, 1:-1, 1:-1]; x[:, [0, 2]]; x[:, None]; x[:, -1]
        x.flatten(2); x.flatten(2).transpose(1, 2); x.view(x.size(0), -1); x.view(-1, 2, 4, 12, 12); x.flatten(0, 1)
        x.permute(0, 2, 3, 1); x.repeat(1, 2, 1, 1); x.repeat_interleave(2, 1); x[:, :1].expand_as(x); x.unfold(2, 3, 3)
        x.diagonal(0, 2, 3); x.masked_fill(x > 0, 0); torch.zeros_like(x) + x; written(x)""",
    ),
    (
        (IMAGE, IMAGE + 1),
        """x + y; x * y; x / y; x @ y; torch.maximum(x, y); torch.where(x > 0, x, y); torch.cat([x, y], 1)
        torch.stack([x, y], 1); torch.lerp(x, y, 0.3); torch.atan2(x, y); torch.addcmul(x, x, y); nn.CosineSimilarity()
        torch.einsum('bhid,bhjd->bhij', x, y); torch.einsum('bchw,bdhw->bcd', x, y); nn.MSELoss(); nn.L1Loss()""",
    ),
    (
        (LINE,),
        """nn.Conv1d(8, 4, 3); nn.ConvTranspose1d(8, 4, 3, 2); nn.BatchNorm1d(8); nn.InstanceNorm1d(8); nn.MaxPool1d(2)
        nn.AvgPool1d(2); nn.AdaptiveAvgPool1d(1); nn.AdaptiveMaxPool1d(1); nn.ReflectionPad1d(2); nn.GroupNorm(2, 8)
        nn.Upsample(scale_factor=2, mode='linear'); nn.MaxPool1d(2, return_indices=True); nn.Fold((4, 5), 2)""",
    ),
    (
        (VOLUME,),
        """nn.Conv3d(8, 4, 3); nn.ConvTranspose3d(8, 4, 2, 2); nn.BatchNorm3d(8); nn.MaxPool3d(2); nn.AvgPool3d(2)
        nn.AdaptiveAvgPool3d(1); nn.AdaptiveMaxPool3d(1); nn.Upsample(scale_factor=2, mode='trilinear')""",
    ),
    (
        (ROWS,),
        """nn.Linear(8, 4); nn.Linear(8, 4, False); nn.BatchNorm1d(8)
        nn.RNNCell(8, 4); nn.GRUCell(8, 4); nn.LSTMCell(8, 4)""",
    ),
    (
        (ROWS, ROWS + 1),
        """nn.RNNCell(8, 8); nn.GRUCell(8, 8); Call(lambda m, x, y: m(x, (y, y)), nn.LSTMCell(8, 8))
        nn.Bilinear(8, 8, 4); nn.PairwiseDistance(); torch.cdist(x, y)
        nn.KLDivLoss(reduction='sum'); nn.SmoothL1Loss()""",
    ),
    (
        (ROWS, LABELS),
        """nn.CrossEntropyLoss(); nn.NLLLoss()
        x.gather(1, y[:, None]); x.index_select(1, y); x.scatter(1, y[:, None], 1.0)""",
    ),
    ((ROWS, CHANCES), "nn.BCEWithLogitsLoss()"),
    ((IDS,), "nn.Embedding(8, 4); nn.EmbeddingBag(8, 4); F.one_hot(x, 8)"),
    ((IMAGE, GRID), "F.grid_sample(x, y, align_corners=False); F.grid_sample(x, y, 'nearest', 'border', True)"),
    (
        (TOKENS,),
        """nn.Linear(8, 4); nn.LayerNorm(8); nn.LayerNorm(8, elementwise_affine=False); nn.RMSNorm(8)
        nn.RNN(8, 4, batch_first=True); nn.GRU(8, 4, batch_first=True); nn.LSTM(8, 4, batch_first=True)
        nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True); nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        Call(lambda m, x: m(x, x, x), nn.MultiheadAttention(8, 2, batch_first=True))
        Call(lambda m, x: m(x, x, x, need_weights=False)[0], nn.MultiheadAttention(8, 2, batch_first=True))""",
    ),
    ((TOKENS, TOKENS + 1), "nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)"),
    (
        (TOKENS, PADDING),
        """Call(lambda m, x, y: m(x, x, x, y), nn.MultiheadAttention(8, 2, batch_first=True))
        Call(lambda m, x, y: m(x, None, y), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))""",
    ),
    ((HEADS,), "attend(x, x, x); attend(x, x, x, is_causal=True); attend(x, x[:, :2], x[:, 2:], enable_gqa=True)"),
    (
        (HEADS, ~PADDING[:, None, None]),
        "attend(x, x, x, y); attend(x, x, x, y.float()); x[..., :6].masked_fill(y, -torch.inf).softmax(-1)",
    ),
]


def _model(text: str, count: int) -> nn.Module:
    if text.startswith(("nn.", "Call")):
        return eval(text, _NAMES).eval()
    return Call(eval(f"lambda {', '.join('xy'[:count])}: {text}", _NAMES)).eval()


CASES: dict[str, Case] = {
    f"{text.strip()} on {' and '.join(str(list(x.shape)) for x in inputs)}": (
        _model(text.strip(), len(inputs)),
        *inputs,
    )
    for inputs, texts in _LAYERS
    for text in texts.replace("\n", ";").split(";")
}
