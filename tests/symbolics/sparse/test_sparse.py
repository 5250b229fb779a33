import pytest
import torch
from torch import nn

from tests.harness import assert_matches_eager, assert_refused, eager, export, run

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_large_adjacency_stays_sparse(layout):
    graph = nn.Module()
    graph.register_buffer("adjacency", (torch.eye(500).roll(1, 0) * torch.rand(500)).to_sparse(layout=layout))

    def convolve(x):
        return torch.sparse.mm(graph.adjacency, x), x.T @ graph.adjacency

    proto = export(convolve, torch.randn(500, 2), x := torch.randn(500, 3))
    x[0, 0] = torch.inf  # A dense product would spread NaN.
    torch.testing.assert_close(run(proto, x), eager(convolve, x))
    assert proto.ByteSize() < 100_000


def weighted(x, edges):
    return torch.sparse_coo_tensor(edges, x[edges[0], 0] * x[edges[1], 1], (x.size(0), x.size(0)))


def attend(x, edges):
    scores = weighted(x, edges)
    return torch.sparse.softmax(scores, 1) @ x, (scores.t() * 2).to_dense(), scores.coalesce().indices()


def test_a_matrix_from_edges_that_repeat():
    examples = [(torch.randn(nodes, 2), torch.randint(nodes, (2, count))) for nodes, count in ((3, 12), (5, 7))]
    assert_matches_eager(attend, *examples)
    assert_refused(lambda *args: weighted(*args)._values(), examples[0], match="coalesce")
