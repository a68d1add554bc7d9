"""Grouping, searching and reducing rows by their codes."""

from typing import Any

from numpy.typing import NDArray

from cuvee.arrays import Codes, Doubles, Floats, Longs, Mask
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import dot


@kernel
def sort_by_code(codes: Codes, order: Codes, indptr: Longs, rows: Codes) -> None:
    """Write a stable counting sort of `order` by code to `rows`, and its offsets to `indptr`, which must be zero."""
    for code in codes:
        indptr[code] += 1
    for code in range(1, len(indptr)):
        indptr[code] += indptr[code - 1]
    for position in range(len(order) - 1, -1, -1):
        code = codes[order[position]]
        indptr[code] -= 1
        rows[indptr[code]] = order[position]


@inline
def lower_bound(keys: NDArray[Any], start: int, stop: int, key: Any) -> int:
    """Return the first position in the sorted `keys[start:stop]` whose key is at least `key`, or else `stop`."""
    length = stop - start
    while length > 1:
        half = length >> 1
        start += half if keys[start + half - 1] < key else 0
        length -= half
    return start + 1 if length == 1 and keys[start] < key else start


@inline
def is_member(sorted_codes: Codes, code: int) -> bool:
    """Return whether `code` is among `sorted_codes`."""
    position = lower_bound(sorted_codes, 0, len(sorted_codes), code)
    return bool(position < len(sorted_codes) and sorted_codes[position] == code)


@kernel
def find_runs(codes: Codes, run_codes: Codes, runs: Codes) -> int:
    """Write the code of each run of equal `codes`, and the run of each position. Return the number of runs."""
    count = 0
    for position in range(len(codes)):
        count += position == 0 or codes[position] != codes[position - 1]
        run_codes[count - 1], runs[position] = codes[position], count - 1
    return count


@kernel
def find_entries(indptr: Longs, indices: Codes, rows: Codes, columns: Codes, is_stored: Mask) -> None:
    """Write whether a sparse matrix with sorted `indices` has an entry at each pair of `rows` and `columns`."""
    for pair in range(len(rows)):
        is_stored[pair] = is_member(indices[indptr[rows[pair]] : indptr[rows[pair] + 1]], columns[pair])


@kernel
def add_pair_dots(left: Floats, left_codes: Codes, right: Floats, right_codes: Codes, out: Floats) -> None:
    """Add the dot product of `left[left_codes[row]]` and `right[right_codes[row]]` to each `out[row]`."""
    dim = left.shape[1]
    for row in range(len(out)):
        out[row] += dot(left, left_codes[row] * dim, right, right_codes[row] * dim, dim)


@kernel
def add_moments(
    codes: Codes, other_codes: Codes, offsets: Doubles, target: Floats, weights: Floats, out: Doubles
) -> None:
    """Add Σ w, Σ w y and Σ w y² to `out[code]`, with y = target − offsets[other code]. Empty `weights` are all 1."""
    for row in range(len(codes)):
        weight, residual = weights[row] if len(weights) else 1.0, target[row] - offsets[other_codes[row]]
        out[codes[row], 0] += weight
        out[codes[row], 1] += weight * residual
        out[codes[row], 2] += weight * residual * residual


@kernel
def factorize_hashes(keys: Longs, slots: Codes, unique_keys: Longs, unique_count: int, indices: Codes) -> int:
    """Write each key's index in `unique_keys`, append the new keys to it, and return the new `unique_count`.

    `slots` is an open-addressing hash table of indices, with −1 in its empty slots. Its size must be a power of two
    above the number of distinct keys. The keys must be hashes, whose low bits are random.
    """
    mask = len(slots) - 1
    for row in range(len(keys)):
        slot = keys[row] & mask
        while slots[slot] >= 0 and unique_keys[slots[slot]] != keys[row]:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot], unique_keys[unique_count] = unique_count, keys[row]
            unique_count += 1
        indices[row] = slots[slot]
    return unique_count


@kernel
def find_latest_rows(indptr: Longs, rows: Codes, items: Codes, time: Doubles, by_item: Codes, latest: Codes) -> None:
    """For each of `rows`, which `indptr` groups by user, write the latest row with the same user and item.

    If times are equal or NaN, or `time` is empty, the row that is later in the table is the latest.
    `by_item` is scratch space with an entry for each item.
    """
    for user in range(len(indptr) - 1):
        user_rows = rows[indptr[user] : indptr[user + 1]]
        for row in user_rows[::-1]:
            by_item[items[row]] = row
        for row in user_rows:
            if not (len(time) and time[row] < time[by_item[items[row]]]):
                by_item[items[row]] = row
        for row in user_rows:
            latest[row] = by_item[items[row]]
