"""Log messages and progress bars. Messages go to the logger `cuvee`, and by default to standard error."""

import logging
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)
_recorded_messages: ContextVar[list[str] | None] = ContextVar("recorded_messages", default=None)
_rewrite_message: ContextVar[Callable[[str], str]] = ContextVar("rewrite_message", default=str)
_display: ContextVar[_Display | None] = ContextVar("progress_display", default=None)
_logger = logging.getLogger("cuvee")


class _DefaultHandler(logging.Handler):
    """Writes to the current `sys.stderr`, unless the application handles the logger or already logs to the console."""

    def emit(self, record: logging.LogRecord) -> None:
        root_handlers = logging.root.handlers if _logger.propagate else []
        is_on_console = any(getattr(handler, "stream", self) in (sys.stderr, sys.stdout) for handler in root_handlers)
        if _logger.handlers == [self] and not is_on_console:
            logging.StreamHandler(sys.stderr).emit(record)


_logger.addHandler(_DefaultHandler())
_logger.setLevel(_logger.level or logging.INFO)


def log_info(message: str) -> None:
    """Log what was inferred or selected, unless the current call is quiet."""
    if _is_quiet.get():
        return
    message = _rewrite_message.get()(message)
    if (messages := _recorded_messages.get()) is None:
        _logger.info(message, stacklevel=2)
    else:
        messages.append(message)


def log_warning(message: str) -> None:
    """Log a problem that the operation recovers from, even if the current call is quiet."""
    _logger.warning(message, stacklevel=2)


@contextmanager
def quietly(quiet: bool = True) -> Iterator[None]:
    """Suppress informational log messages and progress bars in the block.

    Parameters
    ----------
    quiet : bool
        If False, the block keeps the setting of the enclosing block.
    """
    with _is_quiet.set(quiet or _is_quiet.get()):
        yield


@contextmanager
def rewrite_messages(rewrite: Callable[[str], str]) -> Iterator[None]:
    """Apply `rewrite` to the block's informational messages, whose authors may know only codes and not names."""
    with _rewrite_message.set(rewrite):
        yield


class _Display:
    """Progress bars that start with the first bar, since starting them takes longer than a single-user query."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bars: Progress | None = None

    def start(self) -> Progress | None:
        """Return the running bars, or None if standard error is not a terminal."""
        with self._lock:
            if self._bars is None and sys.stderr and sys.stderr.isatty():
                from rich.console import Console
                from rich.progress import Progress

                self._bars = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                self._bars.start()
        return self._bars

    def stop(self) -> None:
        if self._bars is not None:
            self._bars.stop()


@contextmanager
def record_messages() -> Iterator[list[str]]:
    """Yield a list that receives the block's informational messages, so that a worker can return them to its caller."""
    messages: list[str] = []
    with _recorded_messages.set(messages), _is_quiet.set(False), _display.set(None):
        yield messages


@contextmanager
def show_progress_bars() -> Iterator[None]:
    """Let `track_progress` draw bars in the block, if standard error is a terminal and the call is not quiet."""
    if _is_quiet.get() or _display.get():
        yield
        return
    display = _Display()
    try:
        with _display.set(display):
            yield
    finally:
        display.stop()


def track_progress[Step](steps: Collection[Step], label: str) -> Iterator[Step]:
    """Yield `steps`, and advance a progress bar named `label` after each."""
    display = _display.get()
    if display is None or (bars := display.start()) is None:
        yield from steps
        return
    task_id = bars.add_task(label, total=len(steps))
    try:
        for step in steps:
            yield step
            bars.advance(task_id)
    finally:
        bars.remove_task(task_id)
