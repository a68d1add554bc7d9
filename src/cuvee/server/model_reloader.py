"""Reloading of the model file when it changes.

Writing into a mapped file would corrupt the model in use, and Windows cannot replace one. The parent process therefore
copies each valid version of the file to a new snapshot, which never changes, and every worker maps the latest snapshot.
"""

import os
import shutil
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuvee.cluster import PartitionedModel
from cuvee.cluster.model_directory import find_model_files
from cuvee.data.dataset import USER
from cuvee.errors import CuveeError, ModelFileError
from cuvee.models.base import BaseModel
from cuvee.models.recommender.model import Model
from cuvee.persistence import load
from cuvee.storage import copy_uncompressed
from cuvee.utils.progress import log_info, log_warning, quietly

_POLL_INTERVAL = 0.2


class FileWatcher(ABC):
    """Polls the state of a file, and reloads it once a change is complete."""

    niceness = 19
    """Requests take precedence over a reload."""

    @abstractmethod
    def read_state(self) -> object:
        """Return a value that changes whenever the file does."""

    @abstractmethod
    def load_file(self) -> None:
        """Load the current file, or raise an exception and change nothing."""

    def reload_file(self) -> None:
        """Load a changed file. This runs on the polling thread."""
        self.load_file()

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Load the file, and reload it on a thread during the block. Only a failure of the first load is raised."""
        state, stop = self.read_state(), threading.Event()
        self.load_file()
        thread = threading.Thread(target=self._poll_file, args=(state, stop), daemon=True, context=copy_context())
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _poll_file(self, loaded_state: object, stop: threading.Event) -> None:
        if sys.platform == "linux":  # There, this lowers the priority of the current thread only.
            os.nice(self.niceness)
        previous_state = loaded_state
        while not stop.wait(_POLL_INTERVAL):
            state = self.read_state()
            # A file that has changed since the previous poll may still be incomplete.
            if state == previous_state and state != loaded_state:
                loaded_state = state
                try:
                    self.reload_file()
                except Exception as error:
                    log_warning(f"{error} The previous model is still served.")
            previous_state = state


class SnapshotPublisher(FileWatcher):
    """Copies each valid version of the model at `path`, uncompressed, to a new snapshot in `directory`."""

    def __init__(self, path: Path, directory: Path) -> None:
        self._path, self._directory = path, directory
        self._sequence_number = 0

    def read_state(self) -> object:
        try:
            if self._path.is_dir():
                return find_model_files(self._path)
            status = self._path.stat()
        except OSError, ModelFileError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def load_file(self) -> None:
        if not (self._path.is_file() or self._path.is_dir()):
            raise ModelFileError(f"Cannot serve {self._path}: it is not a file or a directory.")
        self._sequence_number += 1
        temporary_path = self._directory / f"{self._sequence_number:012}.tmp"
        try:
            modification_time = _copy_model(self._path, temporary_path)
            os.utime(temporary_path, ns=(modification_time, modification_time))
            load(temporary_path, mmap=True)
            temporary_path.rename(temporary_path.with_suffix(".cuvee"))
        except ModelFileError as error:
            raise ModelFileError(str(error).replace(str(temporary_path), str(self._path))) from error
        except OSError as error:
            raise ModelFileError(f"Cannot copy {self._path} to {self._directory}: {error.strerror}.") from error
        finally:
            _remove_snapshot(temporary_path)
        for snapshot in _list_snapshots(self._directory)[:-1]:
            _remove_snapshot(snapshot)

    def reload_file(self) -> None:
        self.load_file()
        log_info(f"Reloading {self._path}.")


class ServedModel(NamedTuple):
    """A model and the modification time of its file, which identifies its version."""

    model: BaseModel
    modified_at: datetime

    @property
    def recommenders(self) -> list[Model]:
        """The models of users and items that make up `model`: its partitions, itself, or none."""
        if isinstance(self.model, PartitionedModel):
            return self.model.local_partitions
        return [self.model] if isinstance(self.model, Model) else []


class ModelLoader(FileWatcher):
    """Maps the latest snapshot in `directory`."""

    niceness = 10
    """The thread shares the GIL with requests, so on a busy machine it must not wait long while holding it."""
    served: ServedModel
    """It is replaced by one assignment, so a request uses one model from start to end."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read_state(self) -> object:
        return _list_snapshots(self._directory)[-1:]

    def load_file(self) -> None:
        snapshot = _list_snapshots(self._directory)[-1]
        try:
            modified_at = datetime.fromtimestamp(snapshot.stat().st_mtime, UTC)
            model = load(snapshot, mmap=True)
        except OSError, ModelFileError:
            if snapshot == _list_snapshots(self._directory)[-1]:
                raise
            self.load_file()  # A newer snapshot has superseded it.
            return
        served = ServedModel(model, modified_at)
        for recommender in served.recommenders:
            _warm_up_model(recommender)
        self.served = served


def _list_snapshots(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.cuvee"))


def _copy_model(source: Path, destination: Path) -> int:
    """Copy one version of the model file or directory `source`, and return its modification time in nanoseconds."""
    if source.is_dir():
        destination.mkdir()
        files = find_model_files(source)
        return max(file.read(partial(_copy_model, destination=destination / file.name)) for file in files)
    modification_time = source.stat().st_mtime_ns
    copy_uncompressed(source, destination)
    return modification_time


def _remove_snapshot(path: Path) -> None:
    with suppress(OSError):  # Windows cannot delete a mapped file. The next reload tries again.
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _warm_up_model(model: Model) -> None:
    """Load a recommender's kernels and build its indexes, so that no request waits for them."""
    with quietly(), suppress(CuveeError):  # A model without users or items cannot recommend.
        model.recommend(model.schema.get_vocabulary(USER).decode(np.ones(1, np.int32)), threads=1)
