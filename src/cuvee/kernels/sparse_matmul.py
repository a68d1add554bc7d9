"""Rows of the product of two CSR matrices, each given as (indptr, indices, values), one row at a time.

The accumulator `sums` is a dense row that is zero on entry and on return.
"""

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, Mask
from cuvee.kernels.elementwise import arcsinh
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import prefetch
from cuvee.kernels.top_k import EligibilityArrays, clear_heap, drain_heap, push_items

type CsrArrays = tuple[Longs, Codes, Floats]
type Workspace = tuple[Floats, Codes, Codes, Floats, Mask]
"""The accumulator, its columns' codes, buffers for a sparse row's nonzero columns and their sums, and a full mask."""

_PREFETCHED_ENTRIES, _ENTRIES_PER_CACHE_LINE = 96, 16
_SCORE_GAIN = 6.0
_SECOND_HOP_ITEMS = 20


def allocate_workspace(column_count: int) -> Workspace:
    buffer_size = column_count // 8 + 1
    return (
        np.zeros(column_count, np.float32),
        np.arange(column_count, dtype=np.int32),
        np.empty(buffer_size, np.int32),
        np.empty(buffer_size, np.float32),
        np.ones(column_count, np.bool_),
    )


@kernel
def _accumulate_row(sources: Codes, weights: Floats, right: CsrArrays, workspace: Workspace) -> int:
    """Add the weighted rows `sources` of `right` to the accumulator, and return the number of terms.

    If the terms are few enough for the workspace, their columns are listed there.
    """
    indptr, indices, values = right
    sums, touched, term_count = workspace[0], workspace[2], 0
    for entry in range(len(sources)):
        source, weight = sources[entry], weights[entry]
        upcoming = indptr[sources[min(entry + 2, len(sources) - 1)]]
        for offset in range(0, _PREFETCHED_ENTRIES, _ENTRIES_PER_CACHE_LINE):
            prefetch(indices, upcoming + offset)
            prefetch(values, upcoming + offset)
        term_count += indptr[source + 1] - indptr[source]
        # Unsigned indices avoid the test for negative ones.
        for index in range(np.uint64(indptr[source]), np.uint64(indptr[source + 1])):
            sums[np.uint32(indices[index])] += weight * values[index]
    if term_count <= len(touched):
        end = 0
        for source in sources:
            for column in indices[indptr[source] : indptr[source + 1]]:
                touched[np.uint64(end)] = column
                end += 1
    return term_count


@inline
def _collect_listed_sums(workspace: Workspace, term_count: int) -> int:
    """Move the nonzero sums of the listed columns from the accumulator to the buffers, and return their number."""
    sums, _, touched, touched_sums, _ = workspace
    count = 0
    for column in touched[:term_count]:
        touched[count], touched_sums[count] = column, sums[column]
        count += sums[column] != 0
        sums[column] = 0
    return count


@kernel
def _flush_accumulator(workspace: Workspace, term_count: int, allowed: Mask, excluded: Codes, heap: Longs) -> None:
    """Push every sum to `heap`, and zero it. If the terms were few enough to be listed, visit only their columns."""
    sums, items, touched, touched_sums, _ = workspace
    start, step = 0, len(heap) if term_count <= len(touched) else len(sums)
    # Once the heap holds nothing below zero, no later untouched column can enter it.
    while start < len(sums) and heap[0] < 0:
        chunk = sums[start : start + step]
        push_items(chunk, items[start : start + step], True, allowed, excluded, heap)
        for column in range(len(chunk)):
            chunk[column] = 0
        start += step
    if start < len(sums):
        count = _collect_listed_sums(workspace, term_count)
        push_items(touched_sums, touched[:count], False, allowed, excluded, heap)


@kernel
def find_top_entries(
    left: CsrArrays,
    first_row: int,
    users: Codes,
    right: CsrArrays,
    eligible: EligibilityArrays,
    workspace: Workspace,
    heap: Longs,
    items: Codes,
    scores: Floats,
) -> None:
    """Write the best eligible entries of row `first_row + i` of the product, which belongs to `users[i]`, to row i."""
    allowed, seen_indptr, seen_items = eligible
    clear_heap(heap)
    for position in range(len(users)):
        start, stop, user = left[0][first_row + position], left[0][first_row + position + 1], users[position]
        term_count = _accumulate_row(left[1][start:stop], left[2][start:stop], right, workspace)
        _flush_accumulator(workspace, term_count, allowed, seen_items[seen_indptr[user] : seen_indptr[user + 1]], heap)
        drain_heap(heap, items[position], scores[position])


@kernel
def _read_row(
    sources: Codes, weights: Floats, right: CsrArrays, columns: Codes, workspace: Workspace, heap: Longs, out: Floats
) -> float:
    """Write one row's entries at `columns`, push the whole row to `heap` if that has a size, and return its 4-norm."""
    sums, items, touched, touched_sums, all_columns = workspace
    term_count = _accumulate_row(sources, weights, right, workspace)
    for index in range(len(columns)):
        out[index] = sums[np.uint32(columns[index])]
    is_dense = term_count > len(touched)
    count = len(sums) if is_dense else _collect_listed_sums(workspace, term_count)
    values = sums if is_dense else touched_sums
    if len(heap):
        push_items(values, (items if is_dense else touched)[:count], is_dense, all_columns, items[:0], heap)
    total = 0.0
    for index in range(count):
        square = np.float64(values[index] * values[index])
        total += square * square
        values[index] = 0
    return float(np.sqrt(np.sqrt(total)))


def allocate_second_hop(is_used: bool) -> CsrArrays:
    """Return a heap and buffers for the sources of a second hop."""
    size = _SECOND_HOP_ITEMS * is_used
    return np.empty(size, np.int64), np.empty(size, np.int32), np.empty(size, np.float32)


@kernel
def compute_product_entries(
    left: CsrArrays,
    runs: Codes,
    right: CsrArrays,
    columns: Codes,
    is_normalized: bool,
    workspace: Workspace,
    second_hop: CsrArrays,
    out: Floats,
) -> None:
    """Set `out[p, i]` to the entry in column `columns[i]` of the product's row for profile p of the run `runs[i]`.

    `left` has the profiles of each run in consecutive rows. If `second_hop` has a size, a further profile consists of
    the largest entries of the first one's product. A normalized entry is asinh(6 × entry / the 4-norm of its row). The
    last row of `out` receives the logarithm of the first profile's norm.
    """
    heap, hop_sources, hop_weights = second_hop
    profile_count, start = len(out) - 1 - (len(heap) > 0), 0
    clear_heap(heap)
    while start < len(runs):
        stop = start + 1
        while stop < len(runs) and runs[stop] == runs[start]:
            stop += 1
        for profile in range(len(out) - 1):
            if profile < profile_count:
                row = runs[start] * profile_count + profile
                sources, weights = left[1][left[0][row] : left[0][row + 1]], left[2][left[0][row] : left[0][row + 1]]
            else:
                drain_heap(heap, hop_sources, hop_weights)
                count = 0
                while count < len(heap) and hop_weights[count] > 0:
                    count += 1
                sources, weights = hop_sources[:count], hop_weights[:count]
            scores, profile_heap = out[profile, start:stop], heap[: len(heap) if profile == 0 else 0]
            norm = _read_row(sources, weights, right, columns[start:stop], workspace, profile_heap, scores)
            if is_normalized:
                factor = np.float32(_SCORE_GAIN / (norm + 1e-20))
                for index in range(len(scores)):
                    scores[index] = arcsinh(factor * scores[index])
            if profile == 0:
                log_norm = np.log(norm + 1e-3)
                for index in range(start, stop):
                    out[-1, index] = log_norm
        start = stop


@kernel
def add_pair_counts(indptr: Longs, indices: Codes, weights: Floats, counts: Floats) -> None:
    """Add the lower triangle of XᵀWX to `counts`, for a binary X with sorted indices. A row's `weights` are equal."""
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            counts_row, weight = counts[indices[entry]], weights[entry]
            for other in range(np.uint64(indptr[row]), np.uint64(entry + 1)):
                counts_row[np.uint32(indices[other])] += weight
