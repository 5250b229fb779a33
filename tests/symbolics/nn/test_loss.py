import math

import pytest
import torch
from torch.nn import functional as F

from tests.harness import assert_matches_eager, assert_refused

pytestmark = [
    pytest.mark.parametrize("reduction", ["none", "mean", "sum"]),
    pytest.mark.parametrize("opset", [9, 11, 18]),
    pytest.mark.filterwarnings("ignore:reduction"),
]


@pytest.mark.as_script("does not compile")
def test_elementwise_losses(reduction, opset):
    def model(x, y, p):
        options = {"reduction": reduction}
        return (
            [loss(x, y, **options) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.soft_margin_loss)],
            [F.smooth_l1_loss(x, y, beta=0.0, **options), F.huber_loss(x, y, delta=0.3, **options)],
            [F.binary_cross_entropy(p, p * p, y, **options), F.binary_cross_entropy(p, 1 - p, **options)],
            F.binary_cross_entropy_with_logits(x * 50, p, y, pos_weight=p + 1, **options),
            [F.kl_div(x, p, **options), F.kl_div(x, y, log_target=True, **options)],
            [F.poisson_nll_loss(x, p * 4, full=True, **options), F.poisson_nll_loss(p, y, False, **options)],
            F.margin_ranking_loss(x, y, (p - 0.5).sign(), 0.2, **options),
            F.hinge_embedding_loss(x, y.sign(), 0.5, **options),
        )

    examples = ((torch.randn(n, 3), torch.randn(n, 3), torch.randn(n, 3).clamp(0, 1)) for n in (4, 7, 0))
    assert_matches_eager(model, *examples, opset=opset)


@pytest.mark.parametrize("shapes", [[(5,), (7,)], [(4, 5), (6, 3), (0, 3)], [(2, 5, 3, 2), (3, 4, 1, 5)]])
@pytest.mark.as_script("does not compile")
def test_classification_losses(shapes, reduction, opset):
    def model(x, labels, weight):
        options = {"reduction": reduction, "ignore_index": 1}
        return (
            F.cross_entropy(x, labels, **options),
            F.cross_entropy(x, labels, weight, label_smoothing=0.2, **options),
            F.cross_entropy(x, x.sigmoid(), weight, label_smoothing=0.2, reduction=reduction),
            F.nll_loss(x, labels, weight, **options),
            F.nll_loss(x, labels.masked_fill(labels == 2, -100), reduction=reduction),
        )

    def example(shape):
        classes = shape[len(shape) > 1]
        return (
            torch.randn(shape),
            torch.randint(classes, shape[:1] + shape[2:] if shape[1:] else ()),
            torch.rand(classes),
        )

    assert_matches_eager(model, *map(example, shapes), opset=opset)


def test_ignored_samples_hide_their_infinities(reduction, opset):
    x = torch.tensor([[-math.inf, 0], [-1, -2]])
    examples = (x, torch.tensor([-100, 1])), (x, torch.tensor([-100, -100]))
    number = ["none", "mean", "sum"].index(reduction)
    assert_matches_eager(lambda x, y: torch.ops.aten.nll_loss_forward(x, y, None, number, -100), *examples, opset=opset)


@pytest.mark.as_script("does not compile")
def test_margin_losses(reduction, opset):
    def model(a, b, c, labels):
        options = {"reduction": reduction}
        return (
            F.cosine_embedding_loss(a, b, c[:, 0].sign(), 0.1, **options),
            [F.triplet_margin_loss(a, b, c, **options), F.triplet_margin_loss(a, b, c, p=1, swap=True, **options)],
            F.multi_margin_loss(a, labels[:, 0].abs(), 2, 0.5, b[0], **options),
            F.multi_margin_loss(a[0], labels[0, 0].abs(), **options),
            [F.multilabel_margin_loss(a, labels, **options), F.multilabel_margin_loss(a[0], labels[0], **options)],
            F.multilabel_soft_margin_loss(a, b, **options),
        )

    examples = ((*torch.randn(3, *shape), torch.randint(-1, shape[1], shape)) for shape in ((4, 5), (9, 3)))
    assert_matches_eager(model, *examples, opset=opset)


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.as_script("does not compile")
def test_ctc_loss_needs_a_static_number_of_steps(zero_infinity, reduction, opset):
    def model(scores, targets, steps, lengths):
        options = {"blank": 3, "reduction": reduction, "zero_infinity": zero_infinity}
        single = F.ctc_loss(scores[:, 0], targets[0], steps[0], lengths[0] * 0 + targets.shape[1], **options)
        joined = targets[torch.arange(targets.shape[1]) < lengths[:, None]]
        return single, [F.ctc_loss(scores, labels, steps, lengths, **options) for labels in (targets, joined)]

    def example(*tensors, count=6):
        return (torch.randn(count, len(tensors[1]), 4) * 40).log_softmax(2), *map(torch.tensor, tensors)

    first = [[0, 0, 1], [2, -1, -1], [1, 1, 1]], [6, 3, 4], [3, 1, 3]
    assert_matches_eager(model, example(*first), example([[1, 2], [9, 9]], [5, 6], [2, 0]), opset=opset)
    assert_refused(model, example(*first), example(*first, count=7), opset=opset, match="axis 0.*Make that static")
