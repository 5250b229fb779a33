"""Networks with random weights, for measuring what old runtimes run. Each gives a model and its example."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn


def _with_statistics(model, example):
    """Fresh batch norms leave a deep network's output near 0, where any result would match."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(8, *example.shape[1:]))
    return model.eval(), (example,)


def _torchvision(name):
    import torchvision

    return _with_statistics(torchvision.models.get_model(name), torch.randn(1, 3, 224, 224))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self._block(*pair) for pair in ((3, 8), (8, 16), (16, 32)))
        self.up = nn.ModuleList(self._block(*pair) for pair in ((48, 16), (24, 8)))
        self.head = nn.Conv2d(8, 2, 1)

    @staticmethod
    def _block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip, aligned in zip(self.up, skips[-2::-1], (True, False)):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:], mode="bilinear", align_corners=aligned), skip], 1))
        return self.head(x)


class _First(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def _transformer(name, example, **settings):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes, **settings))
    with torch.no_grad():  # A fault that drops a bias does not show while the biases are 0.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return _First(model).eval(), (example,)


def _quantized():
    from torch.ao import quantization

    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(576, 10)]
    model, example = quantization.QuantWrapper(nn.Sequential(*layers)).eval(), torch.randn(1, 3, 16, 16)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        observed = quantization.prepare(model)
        observed(example)
        return quantization.convert(observed), (example,)


NETWORKS = {
    "ResNet-18": lambda: _torchvision("resnet18"),
    "MobileNetV3": lambda: _torchvision("mobilenet_v3_small"),
    "U-Net": lambda: _with_statistics(UNet(), torch.randn(1, 3, 64, 64)),
    "ViT": lambda: _transformer("ViT", torch.randn(1, 3, 32, 32), image_size=32, patch_size=8),
    "BERT": lambda: _transformer("Bert", torch.randint(99, (2, 12)), vocab_size=99),
    "GPT-2": lambda: _transformer("GPT2", torch.randint(99, (2, 12)), vocab_size=99, use_cache=False),
    "LSTM": lambda: (_First(nn.LSTM(8, 16, 2, bidirectional=True)).eval(), (torch.randn(7, 2, 8),)),
    "Quantized CNN": _quantized,
}
