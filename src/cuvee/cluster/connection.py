"""The Dask client, and the checks that its cluster can run cuvee."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cuvee.errors import SettingError
from cuvee.utils.optional_dependencies import require_extra
from cuvee.version import __version__

if TYPE_CHECKING:
    from distributed import Client

_WORKER_TIMEOUT = 30
"""The number of seconds to wait for a cluster's first worker."""


@contextmanager
def connect_client(address: str | None) -> Iterator[Client | None]:
    """Yield a client of the Dask scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    _require_dask()
    from distributed import Client

    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SettingError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error
    with client:
        yield client


def check_client(client: Any) -> Client:
    """Return `client` if it is an open Dask client whose scheduler and workers have this version of cuvee."""
    _require_dask()
    from distributed import Client

    if not isinstance(client, Client) or client.asynchronous or client.status != "running":
        raise SettingError(f"client must be an open distributed.Client, such as Client(address), got {client!r}.")

    def get_version() -> str | None:
        # A local function is pickled by value, so it runs in a process that lacks cuvee.
        try:
            return import_module("cuvee").__version__
        except ImportError:
            return None

    # The scheduler unpickles each task graph, so it imports cuvee too.
    versions = {"scheduler": client.run_on_scheduler(get_version)}
    versions |= {
        f"worker at {address}": version for address, version in client.run(get_version, on_error="ignore").items()
    }
    for name, version in versions.items():
        if version != __version__:
            raise SettingError(
                f"The Dask {name} {f'has cuvee {version}' if version else 'cannot import cuvee'}. "
                f"Install cuvee {__version__} with the cluster extra on the scheduler and on every worker."
            )
    return client


def get_worker_thread_counts(client: Client) -> dict[str, int]:
    """Return the thread count of each worker by address, after waiting for the first worker."""
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT)
    except TimeoutError:
        raise SettingError("The cluster has no workers. Start one with: dask worker ADDRESS") from None
    return dict(sorted(client.nthreads().items()))


def _require_dask() -> None:
    require_extra("cluster", "distributed", "pandas", "pyarrow")
