import collections

import onnxruntime
import pytest
import torch

import torch_onnx_legacy

pytest.register_assert_rewrite("tests.harness")
torch.set_num_threads(1)
onnxruntime.set_default_logger_severity(4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def register():
    """Registers a foreign symbolic until the test ends."""
    done = []

    def add(name, function, opset=9):
        torch_onnx_legacy.register_custom_op_symbolic(name, function, opset)
        done.append((name, opset))

    yield add
    for name, opset in done:
        torch_onnx_legacy.unregister_custom_op_symbolic(name, opset)


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", ())
    if outcomes := [value for report in reports for name, value in report.user_properties if name == "scripted"]:
        counts = ", ".join(f"{count} {what}" for what, count in collections.Counter(outcomes).most_common())
        terminalreporter.write_line(f"As TorchScript, of the operator tests' {len(outcomes)} models: {counts}.")
