"""`load`, which opens every kind of saved model."""

import os
from pathlib import Path
from typing import Any

from cuvee import storage
from cuvee.errors import ModelFileError
from cuvee.models.base import BaseModel


def load(path: storage.PathOrFile, *, client: Any = None, mmap: bool = False) -> BaseModel:
    """Return a saved model.

    Parameters
    ----------
    path : str, os.PathLike or binary file object
        A model file, or the directory of a partitioned model.
    client : distributed.Client, optional
        The Dask cluster on which a recommender runs its queries.
    mmap : bool
        Map the file instead of reading it, so that processes share its memory. The file must not be overwritten in
        place while the model is in use.

    Returns
    -------
    BaseModel
        The model. With a directory or a `client`, it is a `cuvee.cluster.PartitionedModel`.

    Raises
    ------
    ModelFileError
        If the file cannot be read, is corrupt, or does not hold a model.
    """
    if client is not None:
        from cuvee.cluster import spread

        return spread(path, client)
    if isinstance(path, str | os.PathLike) and (directory := Path(path).expanduser()).is_dir():
        from cuvee.cluster.partitioned_model import load_directory

        return load_directory(directory, mmap)
    model = storage.load(path, mmap=mmap)
    if not isinstance(model, BaseModel):
        raise ModelFileError(f"Cannot load {path}: it holds no model.")
    return model
