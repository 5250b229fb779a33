import functools

import pytest

from tests.harness import ALSO_SCRIPTED


@pytest.fixture(autouse=True)
def also_scripted(record_property):
    token = ALSO_SCRIPTED.set(functools.partial(record_property, "scripted"))
    yield
    ALSO_SCRIPTED.reset(token)
