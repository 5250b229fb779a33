"""Runs a trace in a thread of its own, since a failed trace can corrupt the tracer's thread-local state for good."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from torch_onnx_legacy import releases

T = TypeVar("T")


def run_in_fresh_thread(work: Callable[[], T], interrupt: Callable[[], None]) -> T:
    """Call `work` with this thread's torch settings. If the wait is interrupted, `interrupt` must make it stop."""
    outcome: dict[str, Any] = {}
    settings = _thread_settings()
    context = contextvars.copy_context()
    done = threading.Event()

    def run() -> None:
        try:
            torch.init_num_threads()  # Or the first product would take every core, whatever the user has set.
            with contextlib.ExitStack() as stack:
                for setting in settings:
                    stack.enter_context(setting())
                outcome["result"] = context.run(work)
        except BaseException as error:
            outcome["error"] = error
        finally:
            done.set()

    thread = threading.Thread(target=run, name="torch_onnx_legacy trace", daemon=True)
    try:
        thread.start()
        while not done.wait(0.1):  # On Windows, and from another thread, an interrupt does not end a wait.
            pass
    except BaseException:
        interrupt()
        if thread in threading.enumerate():
            done.wait()  # The model cannot be restored while it still runs.
        raise
    thread.join()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]


def _thread_settings() -> list[Callable[[], Any]]:
    settings: list[Callable[[], Any]] = [torch.no_grad]

    def autocast(device: str, dtype: torch.dtype) -> Callable[[], Any]:
        return lambda: torch.autocast(device, dtype, cache_enabled=False)  # A cached cast would be a constant.

    settings += [autocast(*pair) for pair in releases.autocast_dtypes().items()]
    if (default := releases.default_device()).type not in ("cpu", "meta"):
        settings.append(lambda: default)
    if torch.cuda.is_initialized():
        stream = torch.cuda.current_stream()
        settings += [lambda: torch.cuda.device(stream.device), lambda: torch.cuda.stream(stream)]
    return settings


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Torch without the caller's autograd, autocast, default device or fake mode, for computing constants."""
    with torch.no_grad(), releases.without_autocast(), torch.DisableTorchFunction(), releases.outside_fake_mode():
        yield
