"""Directories with one file for each partition."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cuvee.errors import SettingError
from cuvee.utils.atomic_write import PathLike, check_output, translate_write_errors

TEMPORARY_PREFIX = ".cuvee-"


def get_partition_file_name(partition_index: int, partition_count: int, suffix: str) -> str:
    """Return the name of a partition's file. Saved models depend on this format."""
    return f"part-{partition_index + 1:03}-of-{partition_count:03}{suffix}"


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, which is removed afterward unless the block has renamed it."""
    directory = parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    check_output(directory)
    try:
        directory.mkdir()
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def create_directory_atomically(output_directory: PathLike) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `output_directory` if no exception is raised.

    An existing empty directory may be a mount point, which cannot be renamed over. The temporary directory is then
    created inside it, and its files are moved up one by one.
    """
    with translate_write_errors(output_directory):
        target = Path(output_directory).expanduser().resolve()
        is_existing = target.exists()
        if is_existing and (not target.is_dir() or any(target.iterdir())):
            raise SettingError(f"The output {output_directory} already exists and is not an empty directory.")
        with create_temporary_directory(target if is_existing else target.parent) as temporary_directory:
            yield temporary_directory
            if is_existing:
                for path in list(temporary_directory.iterdir()):
                    path.rename(target / path.name)
            else:
                temporary_directory.rename(target)
