"""Blocks of real networks, and random chains of them, for trying a target on what its profile's single nodes miss.

A block takes an image of a batch of 1, and gives one. A function here takes the input's channels, height and width.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """`function(x, *parts)`, where a part is a layer or a tensor."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.count = function, len(parts)
        for index, part in enumerate(parts):
            setattr(self, f"part{index}", nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, x):
        return self.function(x, *(getattr(self, f"part{index}") for index in range(self.count)))


def _plain(function):
    return lambda c, h, w: Block(function)


def _on_tokens(function, *parts):
    """`function` takes and gives [1, pixels, channels]."""

    def run(x, *own):
        return function(x.flatten(2).mT, *own).mT.reshape(1, -1, *x.shape[2:])

    return Block(run, *parts)


def _attention(attend):
    def run(x, fused):
        queries, keys, values = fused(x).view(1, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        is_padding = torch.arange(x.shape[1]) >= x.shape[1] - 2 + x[:, :1, 0].relu().clamp(max=0)  # At run time.
        return attend(queries, keys, values, is_padding[:, None, None]).transpose(1, 2).flatten(2)

    return lambda c, h, w: _on_tokens(run, nn.Linear(c, 24))


def _windows(x, linear):
    _, c, h, w = x.shape
    x = F.pad(x, (0, w % 2, 0, h % 2)).roll(1, 3)
    rows, columns = x.shape[2] // 2, x.shape[3] // 2
    tokens = x.view(1, c, rows, 2, columns, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 4, c)
    mixed = (tokens @ tokens.mT / c).softmax(-1) @ linear(tokens)
    return mixed.view(1, rows, columns, 2, 2, c).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


def _decoding(x, head, grid):
    boxes = head(x).view(1, 2, 3, *x.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid()
    centres, sides = boxes.split([2, 1], -1)
    return torch.cat([centres * 2 + grid, (sides * 2) ** 2], -1).permute(0, 1, 4, 2, 3).flatten(1, 2)


def _assignment(x):
    x = x.clone()
    x[..., ::2] = x[..., ::2].tanh()
    x[:, 0] = 1
    x[:, :, 1:] *= 2
    return x


def _rows(layer):
    """A layer for sequences, on an image's rows."""
    return lambda c, h, w: Block(lambda x, own: own(x.mean(3).mT)[0].mT[..., None] + x[:, :1], layer(c))


def _warp(x, flow):
    return F.grid_sample(x, flow(x).permute(0, 2, 3, 1).tanh(), align_corners=True)


BLOCKS = {
    "convolution": lambda c, h, w: nn.Sequential(nn.Conv2d(c, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.SiLU()),
    "pointwise": lambda c, h, w: nn.Conv2d(c, 6, 1),
    "depthwise": lambda c, h, w: nn.Sequential(nn.Conv2d(c, c, 3, 1, 2, 2, c), nn.ReLU6()),
    "same padding": lambda c, h, w: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(c, 4, 2)),
    "reflection": lambda c, h, w: nn.Conv2d(c, 4, 3, 1, 1, padding_mode="reflect"),
    "filled padding": lambda c, h, w: nn.Sequential(nn.ConstantPad2d(1, 0.5), nn.Conv2d(c, 4, 3), nn.Hardtanh()),
    "shift first": lambda c, h, w: Block(lambda x, own: own(x * -2 + 1) * -0.5 + 1, nn.Conv2d(c, 4, 3, 1, 1)),
    "shift in a pool": _plain(lambda x: F.avg_pool2d(1 - F.max_pool2d(x * -2, 3, 1, 1), 3, 1, 1)),
    "transposed": lambda c, h, w: nn.ConvTranspose2d(c, 4, 3, 2, 1, 1),
    "lines": lambda c, h, w: Block(lambda x, own: own(F.pad(x.flatten(2), (2, 0))).view(x.shape), nn.Conv1d(c, c, 3)),
    "excitation": lambda c, h, w: Block(
        lambda x, own: x * F.hardsigmoid(own(x.mean((2, 3))))[..., None, None], nn.Linear(c, c)
    ),
    "spatial gate": _plain(lambda x: x * (x.amax(1, True) + x.mean(1, True)).sigmoid()),
    "by channel": lambda c, h, w: Block(lambda x, a, b: (x - a) / b, torch.randn(c, 1, 1), torch.rand(c, 1, 1) + 1),
    "by column": lambda c, h, w: Block(lambda x, a, b: x * a + b, torch.randn(w), torch.randn(h, 1)),
    "numbers": _plain(lambda x: (2 - x) / 3 + x**2 * 0.25 + 1 / (x.abs() + 1)),
    "batch norm": lambda c, h, w: nn.BatchNorm2d(c),
    "group norm": lambda c, h, w: nn.GroupNorm(2 - c % 2, c),
    "unit length": _plain(lambda x: F.normalize(x + 3, dim=1)),
    "layer norm": lambda c, h, w: _on_tokens(lambda x, a, b: b(a(x)), nn.Linear(c, 8), nn.LayerNorm(8)),
    "rms norm": lambda c, h, w: _on_tokens(
        lambda x, gain: x * (x.pow(2).mean(-1, True) + 0.1).rsqrt() * gain, torch.rand(c)
    ),
    "perceptron": lambda c, h, w: _on_tokens(lambda x, a, b: x + b(F.gelu(a(x))), nn.Linear(c, 8), nn.Linear(8, c)),
    "attention": _attention(lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v)),
    "causal attention": _attention(lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True)),
    "bool mask": _attention(lambda q, k, v, hidden: F.scaled_dot_product_attention(q, k, v, ~hidden)),
    "filled mask": _attention(lambda q, k, v, hidden: (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v),
    "added mask": _attention(lambda q, k, v, hidden: (q @ k.mT + hidden.float() * -1e30).softmax(-1) @ v),
    "einsum": _plain(
        lambda x: torch.einsum("bchw,bdhw->bcd", x, x.tanh())[..., None] / x[0, 0].numel() + x[..., :1, :2]
    ),
    "windows": lambda c, h, w: Block(_windows, nn.Linear(c, c)),
    "decoding": lambda c, h, w: Block(_decoding, nn.Conv2d(c, 6, 1), torch.rand(1, 1, h, w, 2)),
    "lstm": _rows(lambda c: nn.LSTM(c, 3, batch_first=True, bidirectional=True)),
    "gru": _rows(lambda c: nn.GRU(c, 4, batch_first=True)),
    "pixel shuffle": lambda c, h, w: nn.Sequential(nn.Conv2d(c, 8, 1), nn.PixelShuffle(2)),
    "pixel unshuffle": _plain(lambda x: F.pixel_unshuffle(x[:, :2].repeat(1, 1, 2, 2), 2)),
    "channel shuffle": _plain(lambda x: F.channel_shuffle(torch.cat([x, x.relu()], 1), 2)),
    "max pool": lambda c, h, w: nn.MaxPool2d(2, 1, 1, ceil_mode=True),
    "zeros in a max pool": lambda c, h, w: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)),
    "edges in a mean": lambda c, h, w: nn.Sequential(nn.ReplicationPad2d(1), nn.AvgPool2d(3, 1)),
    "wide max pool": lambda c, h, w: nn.MaxPool2d(9, 1, 4),
    "padded mean": lambda c, h, w: nn.AvgPool2d(3, 1, 1),
    "unpadded mean": lambda c, h, w: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "adaptive mean": lambda c, h, w: nn.AdaptiveAvgPool2d((5, 3)),
    "global max": _plain(lambda x: x - F.adaptive_max_pool2d(x, 1) / 2),
    "nearest": _plain(lambda x: F.interpolate(x, (7, 4))),
    "bilinear": _plain(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "bicubic": _plain(lambda x: F.interpolate(x, (6, 9), mode="bicubic")),
    "warp": lambda c, h, w: Block(_warp, nn.Conv2d(c, 2, 1)),
    "softmax": _plain(lambda x: x.softmax(1) + x.log_softmax(2) / 4 + x.logsumexp(3, True) / 4),
    "activations": _plain(lambda x: F.mish(x) + F.gelu(x, approximate="tanh") - F.hardswish(x) + F.elu(x)),
    "own hard swish": _plain(lambda x: x * F.hardsigmoid(x)),
    "leaky": lambda c, h, w: nn.Sequential(nn.PReLU(c), nn.LeakyReLU(0.5)),
    "clamps": _plain(lambda x: x.clamp(min=0.1) + x.clamp(-1, 0.5) + torch.minimum(x, x.flip(1))),
    "choice": _plain(lambda x: torch.where((x > 0) & (x <= 1), x * x, x)),
    "top two": _plain(lambda x: x.topk(2, 3)[0]),
    "running sum": _plain(lambda x: x.cumsum(3) / 2),
    "flips": _plain(lambda x: x.flip(3) - x.transpose(2, 3).flip(3).mT),
    "assignment": _plain(_assignment),
    "unfold": _plain(lambda x: F.unfold(x[:, :2], (1, 3), padding=(0, 1)).view(1, -1, *x.shape[2:])),
}
_LARGEST = 1200  # Elements, beyond which a chain is pooled.


def chain(names, shape=(1, 4, 6, 5)):
    """These blocks in a row, and an input. Norms get weights that would show a fault."""
    layers, y = nn.Sequential(), (x := torch.randn(shape))
    for name in names:
        for make in [BLOCKS["pointwise"], lambda *_: nn.AdaptiveAvgPool2d(6)] * (y.numel() > _LARGEST) + [BLOCKS[name]]:
            layers.append(block := make(*y.shape[1:]).eval())
            for layer in block.modules():
                if isinstance(layer, (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)):
                    nn.init.uniform_(layer.weight, 0.5, 1.5), nn.init.normal_(layer.bias, 0, 0.3)
            y = block(y).detach()
    return layers.eval(), (x,)


def random_chain(seed, length=3):
    """Its description, the model and its input."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    names = draw.choices(list(BLOCKS), k=length)
    shape = draw.choice([(1, 3, 5, 7), (1, 4, 4, 4), (1, 8, 8, 8), (1, 16, 3, 4), (1, 6, 6, 6), (1, 2, 8, 2)])
    return f"{', '.join(names)} on {list(shape)}", *chain(names, shape)
