import torch
from torch import nn

from tests.harness import eager, session
from torch_onnx_legacy import enable_fake_mode, export


class Net(nn.Module):
    """Folded and tied weights, running statistics, and a buffer that no checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
        self.head.weight = self.table.weight
        self.conv, self.norm, self.fc = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.register_buffer("frequencies", 1 / 3 ** torch.arange(4.0), persistent=False)

    def forward(self, ids):
        x = self.table(ids) + torch.tensor([1.0, 2, 3, 4], device=self.fc.weight.device)
        x = x * (torch.arange(ids.size(1))[:, None] * self.frequencies).cos()
        return self.head(self.fc(self.norm(self.conv(x.mT)).mT))


IDS = torch.tensor([[1, 5, 2], [7, 0, 3]])
OTHER = torch.tensor([[4, 9, 10, 6, 1]])


def trained():
    model = Net()
    model(IDS)
    return model.eval()


def weightless(build=Net, example=IDS, **options):
    with enable_fake_mode():
        model = build()
    return export(model, example, input_names=["x"], dynamic_axes={"x": [0, 1]}, **options)


def assert_file_matches(path, model, x=OTHER, **weights):
    [result] = session(str(path)).run(None, {"x": x.numpy(), **weights})
    torch.testing.assert_close(torch.from_numpy(result), eager(model, x)[0], rtol=1e-4, atol=1e-5)
