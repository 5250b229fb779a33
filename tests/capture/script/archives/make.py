"""Writes the archives in this folder, each with an input and the result that its own PyTorch gave.

    python make.py FOLDER

The committed ones come from PyTorch 1.13.1 on Python 3.9, conda-forge's CPU build.
"""

import io
import json
import sys
import zipfile

import torch
import torch.nn.functional as F
from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(2, 3)

    def forward(self, x):
        y = F.interpolate(F.gelu(self.norm(self.conv(x))), scale_factor=2.0, mode="bilinear", align_corners=False)
        y = F.max_pool2d(y, 2).view(x.size(0), 2, -1)
        return self.head(y.mean(2) / 2) + x.size(3) // 2


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = Network()

    def forward(self, x):
        kept = []
        for row in self.network(x):
            kept.append(row if row.sum() > 9 else -row)
        return torch.stack(kept)


def quantized(x):
    tools = torch.quantization
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3)
    model = nn.Sequential(tools.QuantStub(), *layers, tools.DeQuantStub()).eval()
    model.qconfig = tools.get_default_qconfig(torch.backends.quantized.engine)
    tools.prepare(model, inplace=True)(x)
    return tools.convert(model)


def save(model, path):
    """Without the debugging records, which hold the paths of the machine."""
    torch.jit.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as whole, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))


def main(folder):
    torch.manual_seed(0)
    x, other = torch.randn(2, 1, 5, 6), torch.randn(3, 1, 6, 4).mul(8).round() / 8
    dynamic = torch.quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(4), nn.Linear(4, 3)))
    models = {
        "scripted": torch.jit.script(Looping().eval()),
        "traced": torch.jit.trace(Network().eval(), x),
        "frozen": torch.jit.freeze(torch.jit.script(Looping().eval())),
        "quantized": torch.jit.script(quantized(x)),
        "quantized_frozen": torch.jit.freeze(torch.jit.trace(quantized(x), x)),
        "quantized_dynamic": torch.jit.script(dynamic.eval()),
    }
    results = {"input": other.tolist()}
    for name, model in models.items():
        save(model, f"{folder}/{name}.pt")
        results[name] = model(other).tolist()
    with open(f"{folder}/results.json", "w") as file:
        json.dump(results, file)


if __name__ == "__main__":
    main(sys.argv[1])
