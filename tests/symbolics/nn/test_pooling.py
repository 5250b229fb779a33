import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, op_types, randn

SHAPES = (2, 2, 7, 8), (1, 2, 9, 5), (3, 2, 6, 10)
WINDOWS = [(2, None, 0), (3, 2, 1), (2, 2, 1), ((3, 2), (1, 3), (0, 1)), (1, 3, 0), (4, 3, 2)]


def with_ties(*shapes):
    return [torch.randint(-2, 2, shape).float() for shape in shapes]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("dtype", "opset"), [(torch.float32, 9), (torch.float32, 19), (torch.float64, 11)])
@pytest.mark.as_script("does not compile")
def test_average_pools(dtype, opset, count):
    def pools(x):
        settings = [(False, True, None), (True, True, None), (True, False, None), (True, False, 3)]
        return [F.avg_pool2d(x, *window, *more) for window in WINDOWS for more in settings]

    assert_matches_eager(pools, *(x.to(dtype) for x in randn(*SHAPES[:count])), opset=opset)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("opset", [9, 10, 12])
def test_max_pools(opset, count):
    def pools(x):
        return [
            F.max_pool2d(x, *window, gap, ceil)
            for window in WINDOWS[:5]
            for gap, ceil in ((1, True), (2, True), (2, False))
        ]

    assert_matches_eager(pools, *(x - 3 for x in randn(*SHAPES[:count])), opset=opset)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.as_script("loses 1 case")
def test_indices_are_of_the_first_peak_or_the_last_nan(opset):
    def pools(x):
        plain = [F.max_pool2d(x, 3, 2, 1, gap, True, return_indices=True) for gap in (1, 2)]
        return plain, [F.adaptive_max_pool2d(x, size, return_indices=True) for size in (1, (3, 4), (None, 11))]

    examples = with_ties(*SHAPES)
    examples[1][0, 0, 1:3, 1:4] = torch.nan
    examples[2][0, 0] = -torch.inf
    assert_matches_eager(pools, *examples, opset=opset)


def test_integer_pools_are_exact():
    x, other = (torch.randint(-(2**55), 2**55, shape) for shape in SHAPES[:2])
    assert_matches_eager(lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False)), x, other)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.as_script("loses 2 cases")
def test_adaptive_average_pools(opset, count):
    def pools(x):
        return [F.adaptive_avg_pool2d(x, size) for size in (1, (None, 1), (7, 4), (3, 5), (11, None))]

    examples = randn(*SHAPES[:count])
    examples[-1][0, 0, 2, 3] = torch.inf
    assert_matches_eager(pools, *examples, opset=opset)


def test_one_and_three_dimensions_with_and_without_a_batch():
    def pools(x):
        line = x.flatten(2)
        return (
            (F.max_pool1d(line, 3, 2, 1, return_indices=True), F.avg_pool1d(line[0], 4, ceil_mode=True)),
            (F.adaptive_avg_pool1d(line, 5), F.adaptive_max_pool1d(line[0], 3), F.lp_pool1d(line, 2, 3)),
            (F.max_pool3d(x, 2, 1, 1, return_indices=True), F.avg_pool3d(x[None], 2, 2, 1, True)),
            (F.adaptive_avg_pool3d(x, (2, 3, 4)), F.adaptive_max_pool3d(x[None], 2, True), F.lp_pool2d(x, 2, 2)),
        )

    assert_matches_eager(pools, *with_ties(*SHAPES))


@pytest.mark.as_script("loses 1 case")
def test_windows_may_follow_the_image():
    def pools(x):
        half = x.shape[2] // 2, x.shape[3] // 2
        windows = x.shape[2:], (1, x.shape[3]), half
        return [pool(x, window) for pool in (F.avg_pool2d, F.max_pool2d) for window in windows], F.adaptive_avg_pool2d(
            x, half
        )

    assert_matches_eager(pools, *randn(*SHAPES))


@pytest.mark.parametrize("opset", [9, 11])
def test_unpooling(opset):
    def unpool(x):
        line = x.flatten(2)
        return (
            F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
            F.max_unpool1d(*F.max_pool1d(line, 3, return_indices=True), 3),
            F.max_unpool3d(*F.max_pool3d(x, 2, 1, return_indices=True), 2, 1),
        )

    assert_matches_eager(unpool, *randn(*SHAPES), opset=opset)


@pytest.mark.parametrize("opset", [9, 13])
def test_fractional_pools_with_given_samples(opset):
    def pools(x, samples):
        return (
            F.fractional_max_pool2d(x[:, :, 0], (2, 3), (4, 3), None, True, samples[..., :2].contiguous()),
            F.fractional_max_pool3d(x, 2, (1, 3, 4), None, True, samples),
        )

    examples = [(torch.randn(shape), torch.rand(*shape[:2], 3)) for shape in ((2, 2, 3, 7, 9), (3, 2, 4, 12, 8))]
    assert_matches_eager(pools, *examples, opset=opset)


def test_common_pools_are_one_node_each():
    def pools(x):
        return F.max_pool2d(x, 3, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)

    proto = assert_matches_eager(pools, *randn((1, 2, 6, 8), (2, 2, 6, 8)))
    assert op_types(proto) == ["MaxPool", "AveragePool", "GlobalAveragePool"]


@pytest.mark.parametrize("leading", [pytest.param((), marks=pytest.mark.as_script("does not run")), (2, 3, 2)])
def test_a_global_average_pool_takes_any_number_of_leading_axes(leading):
    assert_matches_eager(
        lambda x: F.adaptive_avg_pool2d(x, 1), torch.randn(*leading, 3, 2), torch.randn(*leading, 3, 5)
    )
