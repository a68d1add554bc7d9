"""Hash tables of the target sums and counts of combinations of codes.

A table is an array of 32-bit keys with linear probing, in which 0 marks an empty entry. Its last entry stays empty and
stands for every key that is absent.
"""

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Codes, Doubles, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.random import bits

type Keys = NDArray[np.uint32]

_MAX_PROBES = 32


@kernel
def hash_codes(codes: Codes, keys: Keys) -> None:
    """Replace each key by a nonzero hash of itself and its row's code."""
    for row in range(len(keys)):
        keys[row] = max(bits(int(np.int64(keys[row]) << 32), codes[row] + 1) >> np.uint64(32), np.uint64(1))


@inline
def _find_entry(table: Keys, key: int) -> int:
    """Return the entry that holds `key`, or else an empty one in which it may be stored, or else the last."""
    capacity = len(table) - 1
    entry = int(np.int64((np.uint64(key) * np.uint64(capacity)) >> np.uint64(32)))
    for _ in range(min(_MAX_PROBES, capacity)):
        if table[entry] == key or table[entry] == 0:
            return entry
        entry = entry + 1 if entry + 1 < capacity else 0
    return capacity


@kernel
def accumulate_statistics(keys: Keys, values: Floats, max_key_count: int, table: Keys, statistics: Doubles) -> None:
    """Add each row's two `values` to its key's `statistics`. Keys beyond the first `max_key_count` are left out."""
    key_count = 0
    for row in range(len(keys)):
        entry = _find_entry(table, keys[row])
        if entry == len(table) - 1 or (table[entry] == 0 and key_count == max_key_count):
            continue
        key_count += table[entry] == 0
        table[entry] = keys[row]
        statistics[entry, 0] += values[row, 0]
        statistics[entry, 1] += values[row, 1]


@kernel
def find_entries(table: Keys, keys: Keys, entries: Codes) -> None:
    """Write the entry of each key. An absent key gets the last entry."""
    for row in range(len(keys)):
        entry = _find_entry(table, keys[row])
        entries[row] = entry if table[entry] else len(table) - 1


@kernel
def compute_out_of_fold_statistics(
    entries: Codes, values: Floats, indptr: Longs, is_ordered: bool, statistics: Doubles, result: Floats
) -> None:
    """Write each row's `statistics` without the first fold and its own, or if `is_ordered` without all up to its own.

    `indptr` delimits the folds. `statistics` is overwritten.
    """
    absent = len(statistics) - 1
    for fold in range(len(indptr) - 1):
        rows = range(indptr[fold], indptr[fold + 1])
        for row in rows:
            statistics[entries[row], 0] -= values[row, 0]
            statistics[entries[row], 1] -= values[row, 1]
        statistics[absent, 0] = statistics[absent, 1] = 0
        for row in rows:
            result[row, 0], result[row, 1] = statistics[entries[row], 0], statistics[entries[row], 1]
        if fold > 0 and not is_ordered:
            for row in rows:
                statistics[entries[row], 0] += values[row, 0]
                statistics[entries[row], 1] += values[row, 1]
