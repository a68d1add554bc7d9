"""Sparse products and regressions that keep only the largest entries of each row, so that memory is linear in items."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cuvee.arrays import Floats, Longs, as_floats, as_longs
from cuvee.data.dataset import Dataset
from cuvee.data.sparse import Sparse, build_indptr
from cuvee.kernels.cooccurrence import RowBuffers, multiply_truncated, solve_local_ridges
from cuvee.kernels.sparse_matmul import CsrArrays
from cuvee.utils.collectives import Communicator
from cuvee.utils.parallel import parallel_map, split_by_work

_MAX_HISTORY_LENGTH = 1000
_ENTRIES_PER_BATCH = 40_000
_SWEEP_COUNT = 5
_thread_state = threading.local()


def _get_row_buffers(column_count: int) -> RowBuffers:
    """Return this thread's buffers, which would take longer to allocate than one user's row takes to compute."""
    buffers: RowBuffers | None = getattr(_thread_state, "buffers", None)
    if buffers is None or len(buffers[0]) < column_count:
        size = 2 * column_count
        buffers = np.zeros(column_count, np.float32), np.empty(size, np.int32), np.empty(size, np.int64)
        _thread_state.buffers = buffers
    return buffers


def build_truncated_rows(
    write_rows: Callable[[int, RowBuffers, CsrArrays], None], work: Longs, column_count: int, k: int
) -> Sparse:
    """Return the matrix that `write_rows(first row, buffers, out)` writes. `work` is their inputs' indptr."""

    def build_batch(rows: slice) -> CsrArrays:
        capacity = (rows.stop - rows.start) * min(k, column_count)
        out = (
            np.zeros(rows.stop - rows.start + 1, np.int64),
            np.empty(capacity, np.int32),
            np.empty(capacity, np.float32),
        )
        write_rows(rows.start, _get_row_buffers(column_count), out)
        return np.diff(out[0]), out[1][: out[0][-1]].copy(), out[2][: out[0][-1]].copy()

    batches = split_by_work(work, _ENTRIES_PER_BATCH, 1) if len(work) > 2 else [slice(0, len(work) - 1)]
    lengths, indices, values = map(np.concatenate, zip(*parallel_map(build_batch, batches), strict=True))
    return Sparse(indptr=as_longs(build_indptr(lengths)), indices=indices, values=values, column_count=column_count)


def multiply_top_k(left: Sparse, right: Sparse, k: int, scales: Floats | None = None) -> Sparse:
    """Return the `k` largest entries of each row of the non-negative `left @ right`.

    With `scales`, the product is item-item: its diagonal is dropped, and the selection scales its columns.
    """
    column_scales = np.ones(right.column_count, np.float32) if scales is None else as_floats(scales)

    def write_rows(first_row: int, buffers: RowBuffers, out: CsrArrays) -> None:
        multiply_truncated(left.arrays, first_row, right.arrays, column_scales, k, scales is not None, buffers, out)

    return build_truncated_rows(write_rows, left.indptr, right.column_count, k)


def scale_entries(
    matrix: Sparse, row_factors: np.ndarray | None = None, column_factors: np.ndarray | None = None
) -> Sparse:
    """Return `matrix` with its rows and columns multiplied by the factors."""
    values = (
        matrix.values if row_factors is None else matrix.values * as_floats(row_factors).repeat(np.diff(matrix.indptr))
    )
    return replace(
        matrix, values=values if column_factors is None else values * as_floats(column_factors)[matrix.indices]
    )


def sum_over_partitions(table: Sparse, communicator: Communicator, k: int, scales: Floats) -> Sparse:
    """Return the sum of every partition's truncated `table`, truncated again."""
    if communicator.partition_count == 1:
        return table
    total = communicator.all_gather_sum("item-item table", table.scipy)
    return multiply_top_k(Sparse.identity(len(table)), Sparse.from_scipy(total), k, scales)


def binarize_pairs(data: Dataset) -> Sparse:
    """Return users by items with ones. A history costs the square of its length, so the longest are subsampled."""
    pairs = replace(data.pairs, values=np.ones_like(data.pairs.values))
    lengths = np.diff(pairs.indptr)
    if lengths.max() <= _MAX_HISTORY_LENGTH:
        return pairs
    return pairs.filter_entries(
        np.random.default_rng(0).random(len(pairs.values)) * lengths.repeat(lengths) < _MAX_HISTORY_LENGTH
    )


def solve_neighborhood_ridges(targets: Sparse, gram: Sparse, diagonal: np.ndarray) -> Sparse:
    """Return sources by targets: each target's non-negative ridge regression on the sources in its row of `targets`.

    `targets` has the right-hand sides, `gram` the off-diagonal Gram entries, and `diagonal` includes the penalty.
    """
    size, diagonal = int(np.diff(targets.indptr).max(initial=1)), as_floats(diagonal)
    coefficients = np.zeros_like(targets.values)

    def solve_batch(rows: slice) -> None:
        slots = np.full(len(diagonal), size, np.int32)
        local_gram, residuals = np.empty((size, size + 1), np.float32), np.empty(size, np.float32)
        solve_local_ridges(
            targets.arrays,
            rows.start,
            rows.stop,
            gram.arrays,
            diagonal,
            _SWEEP_COUNT,
            slots,
            local_gram,
            residuals,
            coefficients,
        )

    parallel_map(solve_batch, split_by_work(targets.indptr, 4 * _ENTRIES_PER_BATCH))
    return replace(targets, values=coefficients).filter_entries(coefficients > 0).transposed
