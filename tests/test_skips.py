"""Under `--forbid-skips`, as in CI, only a lack of hardware excuses a test."""

import pytest
import torch

TESTS = """
import pytest

@pytest.mark.gpu
def test_hardware(): assert False

@pytest.mark.xfail
def test_known_gap(): assert False

@pytest.mark.skip(reason="needs a GPU")
def test_marked(): pass

def test_called(): pytest.importorskip("not_installed")
"""


@pytest.mark.parametrize(
    "flags, outcomes", [([], {"skipped": 4}), (["--forbid-skips"], {"skipped": 1, "failed": 1, "errors": 2})]
)
def test_skips(pytester, monkeypatch, flags, outcomes):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pytester.makepyfile(test_functions=TESTS, test_module="import pytest; pytest.importorskip('not_installed')")
    result = pytester.runpytest("-p", "tests.skips", "--continue-on-collection-errors", *flags)
    result.assert_outcomes(xfailed=1, **outcomes)
