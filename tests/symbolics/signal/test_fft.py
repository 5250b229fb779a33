import pytest
import torch
from torch import fft, nn

from tests.harness import assert_matches_eager, assert_refused, op_types

KINDS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


def signal(kind, *shape):
    return torch.randn(shape, dtype=torch.float32 if kind in ("rfft", "ihfft") else torch.complex64)


@pytest.mark.parametrize("opset", [9, 11, 17, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_every_transform_with_sizes_and_norms(kind, opset):
    one, two, many = (getattr(fft, kind + suffix) for suffix in ("", "2", "n"))

    def model(x):
        lines = one(x), one(x, 5, 1, "ortho"), one(x, 16, norm="forward"), one(x, 1), one(x, 3, 0)
        return *lines, two(x), two(x, (4, 11), norm="ortho"), many(x, (-1, 7)), many(x, dim=(2, 1), norm="forward")

    assert_matches_eager(model, signal(kind, 2, 6, 8), signal(kind, 4, 6, 8), opset=opset)


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.parametrize("kind", KINDS)
def test_dynamic_lengths(kind, opset):
    examples = [signal(kind, *shape) for shape in ((2, 10), (3, 37), (1, 2))]
    assert_matches_eager(getattr(fft, kind), *examples, opset=opset)


@pytest.mark.parametrize("opset, length", [(11, 16000), (11, 4099), (11, 262), (11, None), (17, 16384), (17, 1000)])
def test_long_signals_are_accurate_and_small(opset, length):
    examples = [torch.randn(2, length)] if length else [torch.randn(2, 100), torch.randn(2, 16000)]
    proto = assert_matches_eager(lambda x: fft.rfft(x, norm="ortho"), *examples, opset=opset, rtol=0, atol=5e-6)
    assert proto.ByteSize() < 600_000
    assert ("DFT" in op_types(proto)) == (length == 16384)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("lengths", [[8], [256], [131], [12, 20]])
def test_float64_keeps_its_precision(lengths, opset):
    examples = [torch.randn(2, length, dtype=torch.float64) for length in lengths]
    assert_matches_eager(fft.fft, *examples, opset=opset, rtol=0, atol=1e-11)


def test_real_bins_have_pytorchs_angle():
    assert_matches_eager(lambda x: fft.rfft(x).angle()[:, ::100], torch.randn(9, 200))


def test_shifts_and_frequencies():
    def model(x):
        shifted = fft.fftshift(x), fft.ifftshift(x, 1), fft.fftshift(x * 1j, 0)
        return *shifted, fft.fftfreq(x.shape[1], 0.1), fft.rfftfreq(x.shape[1])

    assert_matches_eager(model, torch.randn(3, 4), torch.randn(4, 7))


def test_fourier_neural_operator():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 2, 4, 4, dtype=torch.cfloat))

        def forward(self, x):
            out = torch.zeros(x.shape[0], 2, x.size(-2), x.size(-1) // 2 + 1, dtype=torch.cfloat)
            out[:, :, -4:, :4] = torch.einsum("bixy,ioxy->boxy", fft.rfft2(x)[:, :, -4:, :4], self.weight)
            return fft.irfft2(out, s=(x.size(-2), x.size(-1)))

    assert_matches_eager(Spectral(), torch.randn(2, 3, 10, 12), torch.randn(3, 3, 10, 12))
    assert_matches_eager(Spectral(), torch.randn(2, 3, 10, 12), torch.randn(3, 3, 9, 15))


@pytest.mark.parametrize("opset", [9, 11, 17])
@pytest.mark.parametrize(
    "n_fft, hop, width, options",
    [
        (16, 4, 16, {}),
        (15, 4, 10, {"normalized": True}),
        (16, None, 16, {"onesided": False}),
        (16, 5, 16, {"center": False}),
        (600, 150, 600, {"normalized": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@pytest.mark.as_script("does not compile", only="600-.*")
def test_stft_and_its_inverse(n_fft, hop, width, options, opset):
    settings = n_fft, hop, width, torch.hamming_window(width)

    def model(x):
        spectrum = torch.stft(x, *settings, return_complex=True, **options)
        masked = spectrum * spectrum.abs().sigmoid()
        return spectrum, *(torch.istft(masked, *settings, length=n, **options) for n in (None, x.shape[-1]))

    assert_matches_eager(model, torch.randn(2, 4 * n_fft), torch.randn(3, 5 * n_fft + 3), opset=opset)


@pytest.mark.parametrize("window", [torch.hann_window(8), torch.polar(torch.ones(8), torch.arange(8) / 10)])
@pytest.mark.as_script("does not compile", only="window1")
def test_stft_of_one_complex_signal(window):
    def model(z):
        spectrum = torch.stft(z, 8, 2, window=window)
        return spectrum, torch.istft(spectrum, 8, 2, window=window, return_complex=True)

    assert_matches_eager(model, signal("fft", 30), signal("fft", 41))


def test_stft_aligned_to_the_window_is_refused():
    options = {"window": torch.ones(4), "center": False, "return_complex": True, "align_to_window": True}
    assert_refused(lambda x: torch.stft(x, 8, 2, 4, **options), torch.randn(30), match="align_to_window")
