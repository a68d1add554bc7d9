"""What happens around a compilation: one log message, and the handling of Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from numba.core import event

from cuvee.utils.progress import log_info

_deferred_signals: ContextVar[list[int] | None] = ContextVar("deferred_signals", default=None)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delay Ctrl-C until the next compiler pass starts or the block ends.

    LLVM calls back into Python through ctypes, which discards a KeyboardInterrupt that is raised in a callback.
    """
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        with _deferred_signals.set(received):
            yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if received:
            raise KeyboardInterrupt from None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _InterruptListener(event.Listener):  # type: ignore[misc]
    """Raises a deferred KeyboardInterrupt between two compiler passes."""

    def on_start(self, _: Any) -> None:
        if _deferred_signals.get() and _is_main_thread():
            raise KeyboardInterrupt

    def on_end(self, _: Any) -> None:
        pass


class _CompileMessageListener(event.Listener):  # type: ignore[misc]
    """Logs once per process why a first run is slow."""

    has_logged = False

    def on_start(self, compilation: Any) -> None:
        if not self.has_logged and compilation.data["dispatcher"].py_func.__module__.startswith("cuvee."):
            self.has_logged = True
            log_info("Compiling kernels for this processor. They are cached, so each is compiled only once.")

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:run_pass", _InterruptListener())
event.register("numba:compile", _CompileMessageListener())
