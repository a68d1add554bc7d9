"""The model file, which holds a graph of `@stored` objects as data only. docs/model-file.md describes the format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from cuvee.errors import ModelFileError, SettingError
from cuvee.storage import container
from cuvee.storage.serialization import deserialize, serialize
from cuvee.utils.atomic_write import PathLike, translate_write_errors, write_atomically

type PathOrFile = PathLike | BinaryIO


def save(value: object, path: PathOrFile) -> None:
    """Write `value` as a model file.

    Parameters
    ----------
    value : object
        A `@stored` object, or any value that a field of one may hold.
    path : str, os.PathLike or binary file object
        A path is replaced atomically. A file object is written from its current position and stays open.

    Raises
    ------
    ModelFileError
        If `value` holds something that `load` would reject. Nothing is written in that case.
    """
    name = _get_display_name(path, "write")
    try:
        description, arrays = serialize(value)
    except ModelFileError as error:
        raise ModelFileError(f"Cannot save {name}: {error}.") from error
    if isinstance(path, str | os.PathLike):
        with write_atomically(path) as temporary_path:
            container.write(temporary_path, description, arrays)
    else:
        with translate_write_errors(name):
            container.write(path, description, arrays)


def load(path: PathOrFile, *, mmap: bool = False) -> Any:
    """Return the value in a model file.

    Parameters
    ----------
    path : str, os.PathLike or binary file object
        A file object is read from its current position to its end, and stays open.
    mmap : bool
        Map the file copy-on-write instead of reading it, so that processes share its memory. The file must not be
        overwritten in place while the value is in use.

    Returns
    -------
    object
        The value that was saved.

    Raises
    ------
    ModelFileError
        If the file cannot be read, is corrupt, or holds an unknown type or an invalid object.
    """
    name = _get_display_name(path, "read")
    if mmap and not isinstance(path, str | os.PathLike):
        raise SettingError(f"path must be a path if mmap=True, got {type(path).__name__}.")
    with _translate_read_errors(name):
        return deserialize(*container.read(path, use_mmap=mmap))


def copy_uncompressed(source: PathLike, destination: PathLike) -> None:
    """Copy a model file with every array uncompressed, so that processes can map and share all of it."""
    with _translate_read_errors(str(source)):
        contents = container.read(source)
    container.write(destination, *contents, is_compressed=False)


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ModelFileError as error:
        raise ModelFileError(f"Cannot load {name}: {error}.") from error
    except OSError as error:
        raise ModelFileError(f"Cannot load {name}: {error.strerror or error}.") from error
    except MemoryError:
        raise
    except Exception as error:  # A correct checksum does not imply valid contents.
        raise ModelFileError(f"Cannot load {name}: its contents are not valid ({error!r:.200}).") from error


def _get_display_name(path: Any, method_name: str) -> str:
    """Return the name of `path` for messages, after checking that it is a path or a binary file object."""
    if isinstance(path, str | os.PathLike):
        return str(path)
    if not hasattr(path, method_name) or hasattr(path, "encoding"):
        raise SettingError(f"path must be a path or a binary file object, got {type(path).__name__}.")
    return str(getattr(path, "name", None) or "the file object")
