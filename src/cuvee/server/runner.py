"""The parent process of the server, which owns the socket and the model snapshots and supervises the workers.

Workers are new interpreters that do not import the caller's script, so the script needs no `__main__` guard, and the
caller's interpreter settings do not change.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import cloudpickle

from cuvee.errors import CuveeError, SettingError
from cuvee.options import format_option
from cuvee.server.model_reloader import SnapshotPublisher
from cuvee.server.settings import SHUTDOWN_TIMEOUT, WorkerSettings, is_loopback
from cuvee.stored import STORED_TYPES
from cuvee.utils.atomic_write import PathLike
from cuvee.utils.progress import log_info, log_warning
from cuvee.utils.validation import check_integer

MAX_WORKERS = 256
MIN_TOKEN_LENGTH = 16
_POLL_INTERVAL = 0.1


def run_server(model: PathLike, host: str, port: int, worker_count: int, token: str | None, access_log: bool) -> None:
    """Serve the file `model` until SIGINT or SIGTERM."""
    port = check_integer("port", port, 0, 65_535)
    worker_count = check_integer("workers", worker_count, 1, MAX_WORKERS)
    token = token or os.environ.get("CUVEE_TOKEN") or None
    _check_token(host, token)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():
            # The default action of SIGTERM would skip the cleanup.
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        listener = stack.enter_context(_create_listener(host, port))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cuvee-server-")))
        stack.enter_context(SnapshotPublisher(Path(model).expanduser(), directory).watch())
        settings = WorkerSettings(directory, token, access_log, _pickle_stored_types())
        workers: list[_WorkerProcess] = []
        stack.callback(_stop_workers, workers)
        workers.extend(_WorkerProcess(listener, settings, index) for index in range(worker_count))
        while not all(worker.is_ready for worker in workers):
            _supervise_workers(workers)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log_info(f"Serving {model} at {address}, with API documentation at /docs. Ctrl-C stops it.")
        while True:
            _supervise_workers(workers)


class _WorkerProcess:
    """A worker, which stops when its standard input is closed. That also happens if the parent is killed."""

    def __init__(self, listener: socket.socket, settings: WorkerSettings, index: int) -> None:
        self._listener, self._settings = listener, settings
        self._ready_path = settings.directory / f"ready-{index}"
        self._start()

    @property
    def is_ready(self) -> bool:
        return self._ready_path.exists()

    def restart_if_exited(self) -> None:
        """Restart a worker that had been serving. A failure during startup would repeat, so it raises CuveeError."""
        if (status := self._process.poll()) is None:
            return
        if not self.is_ready:
            raise CuveeError(f"A server worker exited with status {status} during startup. See its error above.")
        log_warning(f"Server worker {self._process.pid} exited with status {status}. Starting a new one.")
        self.request_stop()
        self._ready_path.unlink()
        self._start()

    def request_stop(self) -> None:
        with suppress(OSError):
            self._pipe.close()

    def join(self) -> None:
        """Wait for the requests in progress, and kill the worker if it does not exit in time."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SHUTDOWN_TIMEOUT + 1 if self.is_ready else 0)
        finally:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PROMETHEUS_MULTIPROC_DIR": str(self._settings.directory),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cuvee.server.worker"],
            stdin=subprocess.PIPE,
            env=os.environ | environment,
            pass_fds=() if sys.platform == "win32" else (self._listener.fileno(),),
            start_new_session=True,  # Only the parent receives Ctrl-C.
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        if sys.platform == "win32":
            socket_handle = self._listener.share(self._process.pid)
        else:
            socket_handle = self._listener.fileno()
        with suppress(BrokenPipeError):  # `restart_if_exited` reports the failure.
            pickle.dump((self._settings, socket_handle, self._ready_path), self._pipe)
            self._pipe.flush()


def _supervise_workers(workers: list[_WorkerProcess]) -> None:
    time.sleep(_POLL_INTERVAL)
    for worker in workers:
        worker.restart_if_exited()


def _stop_workers(workers: list[_WorkerProcess]) -> None:
    for worker in workers:
        worker.request_stop()
    for worker in workers:
        worker.join()


def _pickle_stored_types() -> dict[str, bytes]:
    """Return each stored class as a pickle: by reference, or by value if a script or notebook defines it."""
    pickles = {}
    for tag, cls in STORED_TYPES.items():
        with suppress(Exception):  # If the model uses the class, the worker reports its tag as unknown.
            pickles[tag] = cloudpickle.dumps(cls)
    return pickles


def _check_token(host: str, token: str | None) -> None:
    advice = f"Set CUVEE_TOKEN to a secret of at least {MIN_TOKEN_LENGTH} visible ASCII characters."
    if token is None and not is_loopback(host):
        raise SettingError(f"{format_option('host', host)} is not loopback, and responses reveal users' rows. {advice}")
    if token is not None and (len(token) < MIN_TOKEN_LENGTH or not all("!" <= character <= "~" for character in token)):
        raise SettingError(f"The token is too short, or cannot be sent in a header. {advice}")


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        advice = f"Choose another {format_option('host')} or {format_option('port')}."
        raise SettingError(f"Cannot listen on {host}:{port}: {error.strerror}. {advice}") from error
    # Otherwise a response body can wait 40 ms for the acknowledgment of its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
