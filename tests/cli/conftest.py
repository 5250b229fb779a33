import sys
from typing import NamedTuple

import pytest

from torch_onnx_legacy.cli.main import main

MODELS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return nn.functional.softplus(self.norm(self.fc(x)))

class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 4), nn.Linear(4, 50, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids, unused=None, mask=None, scale=1.0):
        return self.head(self.table(ids)) * mask[..., None] * scale

class Counting(nn.Module):
    step = 0

    def forward(self, x):
        self.step += 1
        return x * self.step

instance = Net()
number = 3

def make():
    return Net()

def wide():
    return nn.Linear(3, 40)

def broken():
    raise KeyError("no\\nluck")

def frozen(x):
    return x / len(range(len(x)))

def unique(x):
    return x.unique()
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def assert_one_line(self, words):
        assert self.status == 2 and not self.out
        assert self.err.startswith("torch-onnx-legacy: error: ") and self.err[:-1].isprintable()
        assert words in self.err


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has `nets.py` and the package `zoo`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "zoo").mkdir()
    for name in ("nets.py", "zoo/small.py"):
        (tmp_path / name).write_text(MODELS)
    yield lambda words, *more: Result(main([*words.split(), *more]), *capsys.readouterr())
    for name in ("nets", "zoo", "zoo.small", "_exported_model"):
        sys.modules.pop(name, None)
