"""The removal of ratings that a later rating of the same IDs replaces."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Codes, as_codes, as_longs
from cuvee.data.dataset import USER, Dataset
from cuvee.data.sparse import group_rows
from cuvee.kernels.indexing import find_latest_rows


def keep_latest_rows(data: Dataset) -> Dataset:
    """Return the latest row of each combination of codes, in the original order."""
    keys, key_count = _combine_codes(data.codes[1:], data.sizes[1:])
    if not _has_duplicates(data, keys, key_count):
        return data
    time = np.zeros(0) if data.time is None else data.time
    latest_rows = np.empty(len(data), np.int32)
    rows_by_user = group_rows(data.codes[USER], data.sizes[USER])
    find_latest_rows(*rows_by_user, keys, time, np.empty(key_count, np.int32), latest_rows)
    return data.take(latest_rows == np.arange(len(data), dtype=np.int32))


def _has_duplicates(data: Dataset, keys: Codes, key_count: int) -> bool:
    """Return whether a user has a key twice. Most tables have no duplicates, and this sort is the faster test."""
    dtype = np.int32 if key_count * data.sizes[USER] < 2**31 else np.int64
    row_keys: NDArray[np.integer] = data.codes[USER].astype(dtype)
    row_keys *= key_count
    row_keys += keys
    row_keys.sort()
    return bool((row_keys[1:] == row_keys[:-1]).any())


def _combine_codes(codes: Sequence[Codes], sizes: Sequence[int]) -> tuple[Codes, int]:
    """Return one key for each row's combination of `codes`, and an upper bound on the keys."""
    combined, key_count = codes[0], sizes[0]
    for mode_codes, mode_size in zip(codes[1:], sizes[1:], strict=True):
        keys = as_longs(combined) * mode_size + mode_codes
        key_count *= mode_size
        if key_count > len(keys):
            distinct, keys = np.unique(keys, return_inverse=True)
            key_count = len(distinct)
        combined = as_codes(keys)
    return combined, key_count
