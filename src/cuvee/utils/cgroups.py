"""The CPU and memory limits that Linux control groups, and so containers, set on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_ROOT_DIRECTORY = Path("/sys/fs/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""For cgroup v2 and v1: the files of the limit and the usage, and the prefix of the keys in memory.stat."""
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
"""For cgroup v2 and v1: the files that together hold the quota and the period."""


def read_cpu_limits() -> Iterator[int]:
    """Yield the CPU quota, rounded up to whole cores, of each enclosing group that has one."""
    for directory in _find_directories("cpu"):
        for file_names in _CPU_FILES:
            with suppress(OSError, ValueError):  # The file is of the other version, or the quota is "max".
                quota, period = map(int, " ".join((directory / name).read_text() for name in file_names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def read_memory_headrooms() -> Iterator[int]:
    """Yield the number of bytes that can still be allocated in each enclosing group that has a limit."""
    for directory in _find_directories("memory"):
        for limit_name, usage_name, key_prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # The file is of the other version, or the limit is "max".
                headroom = int((directory / limit_name).read_text()) - int((directory / usage_name).read_text())
                yield headroom + _read_page_cache_size(directory, key_prefix)


def _find_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's group and its ancestors. A container may see only the root."""
    for line in _MEMBERSHIP_PATH.read_text().splitlines() if _MEMBERSHIP_PATH.exists() else ():
        _, controllers, group_name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(group_name.lstrip("/"))
            hierarchy = _ROOT_DIRECTORY / controller if controllers else _ROOT_DIRECTORY
            yield from (hierarchy / level for level in (group, *group.parents))


def _read_page_cache_size(directory: Path, key_prefix: str) -> int:
    """Return the size of the page cache, which counts as used but is reclaimed on demand."""
    with suppress(OSError):
        sizes = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        return sum(int(sizes.get(key_prefix + key, 0)) for key in ("active_file", "inactive_file"))
    return 0
