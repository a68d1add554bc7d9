"""Output files that appear complete or not at all."""

import errno
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cuvee.errors import CuveeError, SettingError

type PathLike = str | os.PathLike[str]

_DESCRIPTOR_DIRECTORIES = {Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")}


def check_output(path: PathLike, inputs: Iterable[object] = ()) -> None:
    """Raise SettingError if `path` cannot be written, is one of `inputs`, or is inside one of them.

    An input may be a list of paths. Inputs that are not paths, such as tables and None, are ignored.
    """
    output = Path(path).expanduser()
    with translate_write_errors(path):
        if output.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise SettingError(f"The output {path} is a directory. Name a file in it.")
        if _is_stream(output):
            return
        target = output.resolve()
        if not target.parent.is_dir():
            raise SettingError(f"Cannot write {path}: the directory {target.parent} does not exist. Create it first.")
        # A rename would ignore the permissions of an existing file.
        checked_path = target if target.exists() else target.parent
        if not os.access(checked_path, os.W_OK):
            raise SettingError(f"Cannot write {path}: {checked_path} is read-only. Choose another output.")
        check_outside_inputs(path, inputs)


def check_outside_inputs(path: PathLike, inputs: Iterable[object]) -> None:
    """Raise SettingError if the output `path` is one of the paths in `inputs`, or is inside one of them."""
    target = Path(path).expanduser().resolve()
    for source in _find_paths(inputs):
        if _is_same_file(source, target):
            raise SettingError(f"The output {path} is also an input. Choose another output.")
        if any(_is_same_file(source, directory) for directory in target.parents):
            raise SettingError(f"The output {path} is inside the input directory {source}. Choose one outside it.")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the extension of `path`, whose contents replace `path` if no exception is raised.

    A symbolic link is followed, and an existing file's owner and permissions are preserved. A device, a pipe, a bind
    mount or a file in a read-only directory cannot be renamed over, so the complete contents are copied to it.
    """
    check_output(path)
    output = Path(path).expanduser()
    with translate_write_errors(path):
        if _is_stream(output):
            writer = _write_by_copying(output, "ab")
        elif os.access(output.resolve().parent, os.W_OK):
            writer = _write_by_renaming(output)
        else:
            writer = _write_by_copying(output, "wb")
        with writer as temporary_path:
            yield temporary_path


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Convert an OSError in the block to a CuveeError that names `path`."""
    try:
        yield
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        raise
    except OSError as error:
        raise CuveeError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def _write_by_renaming(output: Path) -> Iterator[Path]:
    target = output.resolve()
    previous_status = target.stat() if target.exists() else None
    temporary_path = target.with_name(f".cuvee-{secrets.token_hex(8)}{output.suffix}")
    try:
        temporary_path.touch(0o600 if previous_status else 0o666, exist_ok=False)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if previous_status:
            _copy_ownership(previous_status, temporary_path)
        try:
            temporary_path.replace(target)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EXDEV):  # These mean that `target` is a mount point.
                raise
            _copy_contents(temporary_path, target, "wb")
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _write_by_copying(output: Path, mode: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="cuvee-") as directory:
        temporary_path = Path(directory) / output.name
        temporary_path.touch()
        yield temporary_path
        _copy_contents(temporary_path, output, mode)


def _copy_contents(source: Path, destination: Path, mode: str) -> None:
    with source.open("rb") as source_file, destination.open(mode) as destination_file:
        shutil.copyfileobj(source_file, destination_file)


def _copy_ownership(status: os.stat_result, path: Path) -> None:
    # Only root can change the owner, and some file systems have no owners or permissions.
    if hasattr(os, "chown"):
        for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, user_id, group_id)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))


def _find_paths(inputs: Iterable[object]) -> Iterator[Path]:
    for source in inputs:
        for entry in source if isinstance(source, list | tuple) else [source]:
            if isinstance(entry, str | os.PathLike):
                yield Path(os.path.expanduser(entry))  # noqa: PTH111  (`Path.expanduser` raises on an ID such as "~x".)


def _is_stream(output: Path) -> bool:
    """Return whether `output` is a device or a pipe. /dev/stdout counts even if it is redirected to a regular file."""
    return output.exists() and (not output.is_file() or output.absolute().parent in _DESCRIPTOR_DIRECTORIES)


def _is_same_file(left: Path, right: Path) -> bool:
    return left.exists() and right.exists() and left.samefile(right)
