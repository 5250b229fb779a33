"""Small models whose weights outweigh their graphs, and their export at a lower precision."""

import io

import numpy as np
import onnx
import torch
from torch import nn

import torch_onnx_legacy
from tests.harness import LEVELS, as_args, eager, session

TEXT_AXES, IMAGE_AXES = {"ids": {0: "batch", 1: "length"}}, {"x": {0: "batch"}}


class Text(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, width=128):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(1000, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 512), nn.Linear(512, width)
        nn.init.normal_(self.table.weight, std=0.3)
        self.eval()

    def forward(self, ids):
        x = self.table(ids)
        return (x + self.down(nn.functional.gelu(self.up(self.norm(x)), approximate="tanh"))) @ self.table.weight.T


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU6(), nn.Conv2d(64, 64, 3, 1, 1, groups=64))
        self.head = nn.Linear(64, 200)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        return self.head(nn.functional.adaptive_avg_pool2d((x + self.body(x)).relu(), 1).flatten(1))


def ids(*shape):
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(sum(shape)))


def images(count, batch=2):
    return list(torch.randn(count, batch, 3, 8, 8, generator=torch.Generator().manual_seed(count)))


def exported(model, args, opset=11, **options):
    """The program, and the checked file."""
    program = torch_onnx_legacy.export(model, args, file := io.BytesIO(), opset_version=opset, **options)
    onnx.checker.check_model(proto := onnx.load_from_string(file.getvalue()), full_check=True)
    assert [(x.domain, x.version) for x in proto.opset_import] == [("", opset)]
    return program, proto


def relative(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    return np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want.astype(float))


def error(proto, model, args):
    """The worst of all outputs, with the runtime's optimizer off and on."""
    want, feeds = eager(model, as_args(args)), {x.name: arg.numpy() for x, arg in zip(proto.graph.input, as_args(args))}
    runs = [session(proto.SerializeToString(), level).run(None, feeds) for level in LEVELS]
    return max(relative(a, b.numpy()) for results in runs for a, b in zip(results, want))


def share(proto, model):
    return proto.ByteSize() / sum(x.nbytes for x in model.parameters())


def count(proto, op_type):
    return sum(node.op_type == op_type for node in proto.graph.node)
