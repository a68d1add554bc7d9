"""The directory of a saved partitioned model, which has a file for each partition and can be replaced while in use.

No rename can replace several files. New files are therefore committed together, by renaming their temporary directory
to `pending-version`, and are then moved up one by one. A reader prefers a pending file, so it finds one whole version
at any moment, also after a writer was killed.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cuvee.cluster.output_directory import (
    TEMPORARY_PREFIX,
    create_directory_atomically,
    create_temporary_directory,
    get_partition_file_name,
)
from cuvee.errors import ModelFileError
from cuvee.utils.atomic_write import PathLike, translate_write_errors
from cuvee.utils.file_lock import lock_file

MODEL_SUFFIX = ".cuvee"
_FILE_PATTERN = f"part-[0-9][0-9][0-9]-of-[0-9][0-9][0-9]{MODEL_SUFFIX}"
_PENDING_NAME = "pending-version"


class FileVersion(NamedTuple):
    """The properties of a file that a rename keeps, and that are the same on every machine."""

    size: int
    modified_at_ns: int


class PartitionFile(NamedTuple):
    """One version of a partition's file."""

    directory: Path
    name: str
    version: FileVersion | None

    def read[Result](self, read_path: Callable[[Path], Result]) -> Result:
        """Return `read_path(path)`, or raise ModelFileError if the directory no longer holds this version."""
        for path in _list_locations(self.directory, self.name):
            if _read_version(path) != self.version:
                continue
            try:
                result = read_path(path)
            except OSError, ModelFileError:
                if _read_version(path) == self.version:
                    raise
            else:
                if _read_version(path) == self.version:
                    return result
        raise ModelFileError(
            f"Cannot load {self.directory / self.name}: it was replaced after the model was opened, or this machine "
            "cannot see it. Load the model again, from a shared file system."
        )


def is_model_directory(path: PathLike) -> bool:
    """Return whether `path` is a directory with files of a partitioned model."""
    return bool(_list_file_names(Path(path).expanduser()))


def find_model_files(directory: Path) -> list[PartitionFile]:
    """Return the file of each partition in `directory`, or raise ModelFileError if one is missing."""
    directory, previous_files = directory.absolute(), None
    while (files := _list_files(directory)) != previous_files:  # A commit during one listing changes the next.
        previous_files = files
    expected_names = [get_partition_file_name(index, len(files), MODEL_SUFFIX) for index in range(len(files))]
    if not files or [file.name for file in files if file.version] != expected_names:
        raise ModelFileError(f"Cannot load {directory}: the directory does not hold all partitions of one model.")
    return files


def read_model_files[Result](directory: Path, read_path: Callable[[Path], Result]) -> list[Result]:
    """Return `read_path(path)` for each partition of one version, starting again if the model is replaced meanwhile."""
    while True:
        files = find_model_files(directory)
        try:
            return [file.read(read_path) for file in files]
        except ModelFileError:
            if find_model_files(directory) == files:
                raise


@contextmanager
def write_model_directory(path: PathLike) -> Iterator[Path]:
    """Yield a temporary directory, whose files become the model at `path` if no exception is raised."""
    if not is_model_directory(path):
        with create_directory_atomically(path) as temporary_directory:
            yield temporary_directory
        return
    directory = Path(path).expanduser().resolve()
    with translate_write_errors(path), lock_file(directory / _PENDING_NAME):
        # A writer that was killed leaves these, and they may hold users who have since been deleted.
        _move_pending_files(directory)
        for abandoned_directory in directory.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(abandoned_directory, ignore_errors=True)
        with create_temporary_directory(directory) as temporary_directory:
            yield temporary_directory
            previous_path = min(directory.glob(_FILE_PATTERN))
            for new_path in temporary_directory.iterdir():
                shutil.copymode(previous_path, new_path)
            temporary_directory.rename(directory / _PENDING_NAME)
        _move_pending_files(directory)


def _move_pending_files(directory: Path) -> None:
    if not (pending_directory := directory / _PENDING_NAME).exists():
        return
    current_names = _list_file_names(directory)
    for path in list(directory.glob(_FILE_PATTERN)):
        if path.name not in current_names:  # The partition count has changed.
            path.unlink()
    for path in sorted(pending_directory.glob(_FILE_PATTERN)):
        path.replace(directory / path.name)
    pending_directory.rmdir()


def _list_file_names(directory: Path) -> list[str]:
    """Return the names of the latest version's files. Pending files determine the partition count."""
    pending_names = [path.name for path in (directory / _PENDING_NAME).glob(_FILE_PATTERN)]
    ending = pending_names[0].partition("-of-")[2] if pending_names else MODEL_SUFFIX
    names = [path.name for path in directory.glob(_FILE_PATTERN) if path.name.endswith(ending)]
    return sorted({*pending_names, *names})


def _list_files(directory: Path) -> list[PartitionFile]:
    return [
        PartitionFile(directory, name, next(filter(None, map(_read_version, _list_locations(directory, name))), None))
        for name in _list_file_names(directory)
    ]


def _list_locations(directory: Path, name: str) -> tuple[Path, Path]:
    """Return the paths that a file can have, in the order in which it has them."""
    return directory / _PENDING_NAME / name, directory / name


def _read_version(path: Path) -> FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return FileVersion(status.st_size, status.st_mtime_ns)
