"""Each model that a test here gives to `assert_matches_eager` must also compile, run and match as TorchScript.

A test with models that fall short of that says how, and fails if anything else happens, better or worse:

    @pytest.mark.as_script("does not compile")                 # TorchScript, or tests/scripting.py, cannot take it
    @pytest.mark.as_script("does not run")                     # TorchScript's own interpreter raises
    @pytest.mark.as_script("loses 2 cases", only="masks-.*")   # of the results that it returns; for these test ids

A marker has one argument for each model that falls short, in order.
"""

import re
import sys

import pytest

from tests.harness import SCRIPT_SHORTFALLS

# Their models are closures and quantized modules, which tests/scripting.py cannot write out.
_TRACED_ONLY = ("tests/symbolics/test_operator_database.py", "tests/symbolics/quantized/")


def _applies(marker, item):
    return "only" not in marker.kwargs or re.fullmatch(marker.kwargs["only"], item.callspec.id)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    items = yield
    if isinstance(items, list) and items:
        for marker in items[0].iter_markers("as_script"):
            assert any(_applies(marker, item) for item in items), f"{name} has no id that matches {marker.kwargs}"
    return items


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    # Finding a lambda's source takes `co_positions`, from Python 3.11.
    if item.nodeid.startswith(_TRACED_ONLY) or sys.version_info < (3, 11):
        return (yield)
    token = SCRIPT_SHORTFALLS.set(found := [])
    try:
        result = yield
    finally:
        SCRIPT_SHORTFALLS.reset(token)
    declared = [text for marker in item.iter_markers("as_script") if _applies(marker, item) for text in marker.args]
    assert found == declared, f"As TorchScript: {found}, but the test's `as_script` markers declare {declared}."
    return result
