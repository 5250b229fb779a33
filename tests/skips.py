"""A pytest plugin: `--forbid-skips` fails whatever is skipped, except a test marked `gpu` where there is no GPU."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a skip that is not for lack of hardware")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")


def _lacks_hardware(node):
    return node.get_closest_marker("gpu") is not None and not torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    for item in filter(_lacks_hardware, items):
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _judged(node, report):
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if is_skipped and node.config.getoption("--forbid-skips") and not _lacks_hardware(node):
        report.outcome, report.longrepr = "failed", f"--forbid-skips: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged(item, (yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judged(collector, (yield))
