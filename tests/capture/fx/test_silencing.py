"""`capture="export"` drops what torch says of errors that it also raises, and nothing else."""

import logging
import sys
import threading

import pytest
import torch

from torch_onnx_legacy import CaptureError, export


def test_the_output_of_the_model_and_of_other_threads_is_kept(capsys, caplog):
    def report(who, logger):
        print(f"{who} prints", file=sys.stderr)
        logging.getLogger(logger).warning("%s logs", who)

    def model(x):
        report("model", "torchlike")
        if torch.compiler.is_exporting():
            logging.getLogger("torch.somewhere").warning("torch logs")
        (thread := threading.Thread(target=report, args=("thread", "torch.somewhere"))).start()
        thread.join()
        return x + 1

    (logger := logging.getLogger("torch.somewhere")).addHandler(caplog.handler)  # Torch's logs do not reach the root.
    try:
        export(model, torch.ones(2), capture="export")
    finally:
        logger.removeHandler(caplog.handler)
    assert {"model prints", "thread prints"} <= set(capsys.readouterr().err.splitlines())
    assert set(caplog.messages) == {"model logs", "thread logs"}


@pytest.mark.parametrize("model", [lambda x: x if x.sum() > 0 else -x, lambda x: x @ x.new_ones(3)])
def test_a_failure_is_only_raised(capfd, model):
    with pytest.raises(CaptureError):
        export(model, torch.ones(2), capture="export")
    assert capfd.readouterr() == ("", "")
