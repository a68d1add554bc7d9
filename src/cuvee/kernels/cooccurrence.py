"""Item-item tables, one truncated row at a time.

A row is accumulated in `sums`, which is zero on entry and on return. `touched` and `keys` have room for twice its
columns. Each kernel writes up to `k` entries for each row to `indices` and `values`, and their end to `indptr`.
"""

import numpy as np

from cuvee.arrays import Codes, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import prefetch
from cuvee.kernels.sparse_matmul import CsrArrays

type RowBuffers = tuple[Floats, Codes, Longs]
"""`sums`, `touched` and `keys`."""

_KEYS_PER_RESULT = 3
_PREFETCH_DISTANCE = 8
_MIN_DENSE_TERMS_PER_COLUMN = 2
"""With more terms in a row, scanning all columns costs less than recording the touched ones."""


@inline
def _select_largest(keys: Longs, count: int, k: int) -> None:
    """Move the `k` largest of the first `count` keys to the front, by quickselect."""
    low, high = 0, count
    while high - low > 1 and low < k < high:
        middle = (low + high) >> 1
        pivot = keys[middle]
        keys[middle] = keys[high - 1]
        boundary = low
        for index in range(low, high - 1):
            key = keys[np.uint64(index)]
            keys[np.uint64(index)] = keys[np.uint64(boundary)]
            keys[np.uint64(boundary)] = key
            boundary += key > pivot
        keys[high - 1] = keys[boundary]
        keys[boundary] = pivot
        if boundary < k:
            low = boundary + 1
        else:
            high = boundary


@inline
def _touch_all(touched: Codes, column_count: int) -> int:
    for column in range(column_count):
        touched[column] = column
    return column_count


@kernel
def _emit_row(buffers: RowBuffers, count: int, diagonal: int, scales: Floats, k: int, row: int, out: CsrArrays) -> None:
    """Write the `k` positive sums outside column `diagonal` that are largest after scaling by `scales`, unscaled."""
    sums, touched, keys = buffers
    indptr, indices, values = out
    key_count = min_key = 0
    for column in touched[:count]:
        value = sums[np.uint32(column)]
        key = np.int64(np.float32(value * scales[np.uint32(column)]).view(np.int32)) << 32 | column
        keys[np.uint64(key_count)] = key
        key_count += (column != diagonal) & (value > 0) & (key >= min_key)
        if key_count == _KEYS_PER_RESULT * k:  # from here on, most keys fail the comparison with `min_key`
            _select_largest(keys, key_count, k)
            key_count, min_key = k, keys[0]
            for index in range(k):
                min_key = min(min_key, keys[index])
    _select_largest(keys, key_count, k)
    end = indptr[row]
    for key in keys[: min(key_count, k)]:
        indices[end] = key & 0xFFFFFFFF
        values[end] = sums[key & 0xFFFFFFFF]
        end += 1
    indptr[row + 1] = end
    for column in touched[:count]:
        sums[np.uint32(column)] = 0


@kernel
def multiply_truncated(
    left: CsrArrays,
    first_row: int,
    right: CsrArrays,
    scales: Floats,
    k: int,
    drops_diagonal: bool,
    buffers: RowBuffers,
    out: CsrArrays,
) -> None:
    """Write the rows of `left @ right` from `first_row` on. The values of both must not be negative."""
    sums, touched, _ = buffers
    indptr, indices, values = right
    for row in range(len(out[0]) - 1):
        entries, term_count = range(left[0][first_row + row], left[0][first_row + row + 1]), 0
        for entry in entries:
            term_count += indptr[left[1][entry] + 1] - indptr[left[1][entry]]
        is_dense = term_count > _MIN_DENSE_TERMS_PER_COLUMN * len(scales)
        count = _touch_all(touched, len(scales)) if is_dense else 0
        for entry in entries:
            source, weight = left[1][entry], left[2][entry]
            if is_dense:
                for index in range(np.uint64(indptr[source]), np.uint64(indptr[source + 1])):
                    sums[np.uint32(indices[index])] += abs(weight * values[index])
                continue
            for index in range(np.uint64(indptr[source]), np.uint64(indptr[source + 1])):
                column = np.uint32(indices[index])
                previous = sums[column]
                touched[np.uint64(count)] = column
                count += previous == 0
                sums[column] = previous + abs(weight * values[index]) + np.float32(1e-20)
        _emit_row(buffers, count, first_row + row if drops_diagonal else -1, scales, k, row, out)


@kernel
def count_in_windows(
    occurrence_indptr: Longs,
    occurrences: Codes,
    first_item: int,
    users: Codes,
    sequences: CsrArrays,
    lag_weights: Floats,
    reach_before: int,
    user_weights: Floats,
    scales: Floats,
    k: int,
    buffers: RowBuffers,
    out: CsrArrays,
) -> None:
    """Write, for each item from `first_item` on, the weighted counts of the items near it in the users' sequences.

    `occurrences` has each item's positions in `sequences`. An event d positions later counts
    `lag_weights[reach_before + d]`, times both events' weights and the user's.
    """
    sums, touched, _ = buffers
    indptr, items, weights = sequences
    user_floats, item_floats, indptr_floats = users.view(np.float32), items.view(np.float32), indptr.view(np.float32)
    for row in range(len(out[0]) - 1):
        item = first_item + row
        term_count = (occurrence_indptr[item + 1] - occurrence_indptr[item]) * len(lag_weights)
        is_dense = term_count > 2 * _MIN_DENSE_TERMS_PER_COLUMN * len(scales)  # short sequences truncate the windows
        count = _touch_all(touched, len(scales)) if is_dense else 0
        for occurrence in range(occurrence_indptr[item], occurrence_indptr[item + 1]):
            # Occurrences are scattered, and a user's bounds can be requested only once the user has arrived.
            near = occurrences[min(occurrence + _PREFETCH_DISTANCE // 2, len(occurrences) - 1)]
            far = occurrences[min(occurrence + _PREFETCH_DISTANCE, len(occurrences) - 1)]
            prefetch(user_floats, far)
            prefetch(item_floats, far)
            prefetch(weights, far)
            prefetch(indptr_floats, 2 * users[near])
            prefetch(user_weights, users[near])
            for other in range(max(near - 2, 0), min(near + 3, len(items))):
                prefetch(sums, items[other])
                prefetch(scales, items[other])
            position = occurrences[occurrence]
            user, window_start = users[position], position - reach_before
            weight = user_weights[user] * weights[position]
            for other in range(max(indptr[user], window_start), min(indptr[user + 1], window_start + len(lag_weights))):
                column = np.uint32(items[np.uint64(other)])
                previous = sums[column]
                if not is_dense:
                    touched[np.uint64(count)] = column
                    count += previous == 0
                term = weight * weights[np.uint64(other)] * lag_weights[np.uint64(other - window_start)]
                sums[column] = previous + abs(term) + np.float32(1e-20)
        _emit_row(buffers, count, item, scales, k, row, out)


@kernel
def solve_local_ridges(
    targets: CsrArrays,
    first_row: int,
    stop_row: int,
    gram: CsrArrays,
    diagonal: Floats,
    sweep_count: int,
    slots: Codes,
    local_gram: Floats,
    residuals: Floats,
    out: Floats,
) -> None:
    """For each row of `targets`, solve the non-negative ridge regression on its entries' items by coordinate descent.

    `targets` has the right-hand sides, and `out` (zero on entry) receives a coefficient for each. `gram` is truncated,
    so it is symmetrized. `slots` is filled with `len(local_gram)`, the index of a spare column of `local_gram`.
    """
    indptr, indices, values = gram
    for row in range(first_row, stop_row):
        start, count = targets[0][row], targets[0][row + 1] - targets[0][row]
        members, coefficients = targets[1][start : start + count], out[start : start + count]
        for slot in range(count):
            slots[members[slot]] = slot
        for slot in range(count):
            gram_row = local_gram[slot]
            for other in range(count):
                gram_row[other] = 0
            for index in range(np.uint64(indptr[members[slot]]), np.uint64(indptr[members[slot] + 1])):
                gram_row[np.uint32(slots[np.uint32(indices[index])])] = values[index]
        for slot in range(count):
            slots[members[slot]] = len(local_gram)
            for other in range(slot):
                local_gram[slot, other] = local_gram[other, slot] = max(
                    local_gram[slot, other], local_gram[other, slot]
                )
            local_gram[slot, slot] = diagonal[members[slot]]
            residuals[slot] = targets[2][start + slot]
        for _ in range(sweep_count):
            for slot in range(count):
                step = max(residuals[slot] / local_gram[slot, slot], -coefficients[slot])
                if step != 0:
                    coefficients[slot] += step
                    gram_row = local_gram[slot]
                    for other in range(count):
                        residuals[other] -= step * gram_row[other]
