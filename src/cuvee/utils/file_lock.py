"""An exclusive lock that serializes read-modify-write cycles on a file across processes."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cuvee.utils.atomic_write import PathLike, translate_write_errors
from cuvee.utils.progress import log_info


@contextmanager
def lock_file(path: PathLike) -> Iterator[None]:
    """Hold an exclusive advisory lock on `path` during the block, and wait for it if another holder has it.

    `path` need not exist and may be replaced in the block. The lock is released if its process is killed.
    """
    from filelock import FileLock, Timeout  # Its import is slow, and most commands take no lock.

    lock = FileLock(_get_lock_path(path))
    with translate_write_errors(path):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log_info(f"Waiting for another process to finish writing {path}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _get_lock_path(path: PathLike) -> Path:
    target = Path(path).expanduser().resolve()
    if os.access(target.parent, os.W_OK):
        return target.with_name(f".{target.name}.lock")
    # A writable file can be bind-mounted into a read-only directory.
    return Path(tempfile.gettempdir()) / f"cuvee-{hashlib.sha256(bytes(target)).hexdigest()[:16]}.lock"
