import onnxruntime
import pytest
import torch

pytest.register_assert_rewrite("tests.harness")
torch.set_num_threads(1)
onnxruntime.set_default_logger_severity(4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
