import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from tests.harness import assert_matches_eager, assert_refused, op_types, randn

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
    "projected_without_bias": lambda: nn.LSTM(3, 5, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, 2, nonlinearity="relu"),
}


def state_for(layer, *batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    states = randn((count, *batch, layer.proj_size or layer.hidden_size), (count, *batch, layer.hidden_size))
    return states if isinstance(layer, nn.LSTM) else states[0]


class Packed(nn.Module):
    def __init__(self, layer, between=lambda data: data):
        super().__init__()
        self.layer, self.between = layer, between

    def forward(self, x, lengths, state=None):
        steps, final = self.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return rnn.pad_packed_sequence(steps._replace(data=self.between(steps.data)), padding_value=-1.0), final


def padded(*lengths):
    return torch.randn(max(lengths) + 1, len(lengths), 3), torch.tensor(lengths)


@pytest.mark.parametrize("opset", [9, 14])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.as_script("does not compile", "does not compile")
def test_layers(name, opset):
    layer = LAYERS[name]()
    examples = [(torch.randn(time, batch, 3), state_for(layer, batch)) for time, batch in ((4, 2), (1, 3))]
    assert_matches_eager(layer, *examples, opset=opset)
    layer.batch_first = True
    assert_matches_eager(layer, *randn((2, 4, 3), (3, 6, 3)), opset=opset)


@pytest.mark.as_script("does not compile")
def test_a_sequence_without_a_batch():
    layer = LAYERS["gru"]()
    assert_matches_eager(layer, *((x, state_for(layer)) for x in randn((4, 3), (6, 3))))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.as_script("does not compile", "does not compile")
def test_packed_sequences(name):
    layer, batches = LAYERS[name](), (padded(3, 5), padded(2, 6, 1, 6))
    proto = assert_matches_eager(Packed(layer), *batches)
    assert "NonZero" not in op_types(proto)
    assert_matches_eager(Packed(layer, torch.tanh), *((*b, state_for(layer, len(b[1]))) for b in batches), opset=13)


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.as_script("does not compile")
def test_packing_alone(opset):
    def repack(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths)
        return packed.data, packed.batch_sizes, rnn.pad_packed_sequence(packed, True, total_length=x.shape[0])

    def pad(data, batch_sizes):
        return rnn.pad_packed_sequence(rnn.PackedSequence(data, batch_sizes))

    batches = padded(4, 2), padded(5, 5, 1)
    assert_matches_eager(repack, *batches, opset=opset)
    assert_matches_eager(pad, *(repack(*batch)[:2] for batch in batches), opset=opset)


def test_lists_of_sequences():
    def join(a, b):
        packed = rnn.pack_sequence([a, b], enforce_sorted=False)
        return packed.data, rnn.pad_sequence([a, b], True, 2.0, "left")

    assert_matches_eager(join, randn((2, 3), (4, 3)), randn((5, 3), (1, 3)))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    def example(batch):
        x, *states = randn((batch, 3), (batch, 4), (batch, 4))
        return x, tuple(states) if cell is nn.LSTMCell else states[0]

    assert_matches_eager(cell(3, 4), example(2), example(5))


def test_float64_is_refused():
    assert_refused(nn.GRU(3, 4).double(), torch.randn(2, 1, 3).double(), match="no float64 kernel for GRU")
