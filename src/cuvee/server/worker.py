"""The main module of a worker process. The parent sends its settings on standard input, and closes that to stop it."""

import gc
import os
import pickle
import shutil
import socket
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvicorn

from cuvee.server.app import create_app
from cuvee.server.model_reloader import ModelLoader
from cuvee.server.settings import SHUTDOWN_TIMEOUT, WorkerSettings
from cuvee.stored import STORED_TYPES
from cuvee.utils.parallel import limit_threads

_SWITCH_INTERVAL = 0.0002
"""A request releases the GIL many times, and by default would wait 5 ms for a busy thread each time."""


def run_worker(settings: WorkerSettings, listener: socket.socket, ready_path: Path) -> None:
    """Serve requests from `listener` until standard input is closed. Create `ready_path` once the model is loaded."""
    for tag, pickled_type in settings.pickled_types.items():
        with suppress(Exception):  # If the model uses the class, loading reports its tag as unknown.
            STORED_TYPES[tag] = pickle.loads(pickled_type)
    loader = ModelLoader(settings.directory)

    @asynccontextmanager
    async def run_lifespan(_: object) -> AsyncIterator[None]:
        with loader.watch(), limit_threads(1):  # This limits BLAS once, instead of in each request.
            gc.freeze()  # Otherwise each full collection would stall requests while it scans the libraries' objects.
            sys.setswitchinterval(_SWITCH_INTERVAL)
            ready_path.touch()
            yield

    config = uvicorn.Config(
        create_app(loader, settings, run_lifespan),
        lifespan="on",
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
    )
    server = uvicorn.Server(config)
    parent_id = os.getppid()
    threading.Thread(target=_stop_at_end_of_input, args=(server,), daemon=True).start()
    server.run([listener])
    if os.getppid() != parent_id:  # The parent was killed, so it cannot clean up.
        shutil.rmtree(settings.directory, ignore_errors=True)
    sys.exit(0 if server.started else 1)


def _stop_at_end_of_input(server: uvicorn.Server) -> None:
    os.read(sys.stdin.fileno(), 1)  # A read of `sys.stdin` would hold its lock at interpreter shutdown.
    server.should_exit = True


def _open_socket(handle: int | bytes) -> socket.socket:
    return socket.socket(fileno=handle) if isinstance(handle, int) else socket.fromshare(handle)  # type: ignore[attr-defined]


if __name__ == "__main__":
    worker_settings, socket_handle, worker_ready_path = pickle.load(sys.stdin.buffer)
    run_worker(worker_settings, _open_socket(socket_handle), worker_ready_path)
