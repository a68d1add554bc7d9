"""Checks of available memory, which raise an error before the operating system would kill the process."""

from collections.abc import Iterator

import psutil

from cuvee.errors import CuveeError
from cuvee.utils.cgroups import read_memory_headrooms

_MAX_UNCHECKED_BYTES = 2**24
"""Up to this size, the check would take longer than the allocation."""


def check_available_memory(required_bytes: float, operation: str, advice: str) -> None:
    """Raise CuveeError, with a message that starts with `operation` and ends with `advice`, if memory is too low."""
    if required_bytes > _MAX_UNCHECKED_BYTES and required_bytes > (available_bytes := get_available_memory()):
        raise CuveeError(
            f"{operation} needs about {_format_size(required_bytes)} of memory, "
            f"but only {_format_size(available_bytes)} is free. {advice}"
        )


def get_available_memory() -> int:
    """Return the number of bytes that this process can allocate within the machine, its cgroups and `ulimit -v`."""
    return max(0, min([psutil.virtual_memory().available, *read_memory_headrooms(), *_read_address_space_headroom()]))


def _read_address_space_headroom() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 2**30:,.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:,.0f} MiB"
