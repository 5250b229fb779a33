"""Node and value names are an interface: they follow the scheme of PyTorch's TorchScript exporter."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import assert_matches_eager


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU()

    def forward(self, x):
        return self.act(self.norm(self.conv(x))) + x


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.cv2 = nn.ModuleList([nn.Sequential(Block(), nn.ReLU6())])

    def forward(self, x):
        near, far = self.cv2[0](x).chunk(2, 1)
        boxes = torch.cat([(near + far) / 2, far - near], 1) * 8
        return torch.cat([F.interpolate(boxes, scale_factor=2.0).view(x.size(0), -1), x.view(x.size(0), -1)], 1)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(Block(), Head())

    def forward(self, x):
        return self.model[1](self.model[0](self.model[0](x))).sigmoid()


def test_names_follow_modules_calls_and_counters():
    graph = assert_matches_eager(Detector(), torch.randn(1, 4, 2, 2)).graph
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    block = "/model.1/cv2.0/cv2.0.0"
    assert [node.name for node in nodes] == [
        *("/model.0/conv/Conv", "/model.0/act/Sigmoid", "/model.0/act/Mul", "/model.0/Add"),
        *("/model.0/conv_1/Conv", "/model.0/act_1/Sigmoid", "/model.0/act_1/Mul", "/model.0_1/Add"),
        *(f"{block}/conv/Conv", f"{block}/act/Sigmoid", f"{block}/act/Mul", f"{block}/Add"),
        "/model.1/cv2.0/cv2.0.1/Clip",
        *(f"/model.1/{name}" for name in ("Slice", "Slice_1", "Add_1", "Div_1", "Sub", "Concat", "Mul_2", "Resize")),
        *("/model.1/Reshape", "/model.1/Reshape_1", "/model.1/Concat_1", "/Sigmoid"),
    ]
    assert all(list(node.output) == [f"{node.name}_output_0"] for node in nodes[:-1])


def test_counters_allow_for_the_helper_nodes_of_pytorchs_exporter():
    class Decoder(nn.Module):
        def forward(self, x):
            rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
            anchors = torch.stack((columns, rows), -1).view(-1, 2).transpose(0, 1)
            padded = F.pad(F.interpolate(x, size=(2, 2)), (1, 1, 1, 1))
            return torch.cat([padded.flatten(2) + anchors, x.view(1, 2, -1)], 1).transpose(1, 2)

    graph = assert_matches_eager(Decoder(), torch.randn(1, 2, 4, 4)).graph
    names = [node.name for node in graph.node if node.op_type != "Constant"]
    assert names == ["/Resize", "/Pad", "/Reshape_3", "/Add", "/Reshape_4", "/Concat_4", "/Transpose_2"]


def test_a_concatenation_that_only_feeds_another_has_no_node_and_takes_no_name():
    def model(x):
        merged, shared = torch.cat([x, x + 1], 1), torch.cat([x, x * 2], 1)
        return torch.cat([merged, shared, torch.cat([x[:1], x[1:]], 0)], 1), shared

    proto = assert_matches_eager(model, torch.randn(2, 3), torch.randn(4, 3))
    concats = {node.name: len(node.input) for node in proto.graph.node if node.op_type == "Concat"}
    assert concats == {"/Concat": 2, "/Concat_1": 2, "/Concat_2": 4}
