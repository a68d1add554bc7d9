"""What the parent process and the workers of a server share."""

from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

SHUTDOWN_TIMEOUT = 10
"""The number of seconds that a stopping worker waits for the requests in progress."""


class WorkerSettings(NamedTuple):
    """The settings that the parent process sends to each worker."""

    directory: Path
    """The temporary directory of the model snapshots and the metric files."""
    token: str | None
    access_log: bool
    pickled_types: dict[str, bytes]
    """The stored classes of the parent process, by tag."""


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address."""
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
