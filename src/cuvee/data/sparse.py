"""Compressed sparse rows in the types that kernels take."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from cuvee.arrays import (
    Codes,
    Floats,
    Longs,
    Mask,
    allocate_aligned,
    as_codes,
    as_floats,
    as_longs,
    round_up_to_lanes,
    sort_unique,
)
from cuvee.kernels.feature_maps import map_features
from cuvee.kernels.indexing import find_entries, sort_by_code
from cuvee.storage.invariants import are_indices_in_range, is_valid_indptr
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map, split_by_work

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PRODUCTS_PER_BATCH = 2**23
_MAX_SORTED_ENTRIES = 2000
"""Up to this size, sorting takes less time than SciPy's validation of a matrix."""


class Grouping(NamedTuple):
    """Row indices grouped by entity. Entity `a` has the rows `rows[indptr[a]:indptr[a + 1]]`."""

    indptr: Longs
    rows: Codes


def group_rows(codes: Codes, size: int, order: Codes | None = None) -> Grouping:
    """Return the rows of each of `size` entities, in the order of `order` or else ascending."""
    grouping = Grouping(np.zeros(size + 1, np.int64), np.empty(len(codes), np.int32))
    sort_by_code(codes, np.arange(len(codes), dtype=np.int32) if order is None else order, *grouping)
    return grouping


def expand_indptr(indptr: Longs) -> Codes:
    """Return the row index of each entry of a sparse matrix with the offsets `indptr`."""
    return np.arange(len(indptr) - 1, dtype=np.int32).repeat(indptr[1:] - indptr[:-1])


def build_indptr(lengths: Longs) -> Longs:
    """Return the offsets of consecutive rows with the given `lengths`, followed by their total."""
    return np.concatenate([[0], np.cumsum(lengths)])


@stored("cuvee.sparse")
class Sparse:
    """A matrix in compressed sparse row (CSR) format."""

    indptr: Longs
    indices: Codes
    values: Floats
    column_count: int

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """Return a SciPy sparse `matrix` of any format in the types that kernels take."""
        rows = matrix.tocsr()
        indptr, indices, values = as_longs(rows.indptr), as_codes(rows.indices), as_floats(rows.data)
        return cls(indptr=indptr, indices=indices, values=values, column_count=int(rows.shape[1]))

    @classmethod
    def from_pairs(cls, rows: Codes | Longs, indices: Codes, shape: tuple[int, ...]) -> Self:
        """Return the matrix with sorted indices that has a 1 at each distinct pair of `rows` and `indices`."""
        keys = sort_unique(as_longs(rows) * shape[1] + indices)
        indptr = as_longs(np.searchsorted(keys, np.arange(shape[0] + 1) * shape[1]))
        values = np.ones(len(keys), np.float32)
        return cls(indptr=indptr, indices=as_codes(keys % shape[1]), values=values, column_count=shape[1])

    @classmethod
    def from_entries(cls, rows: Codes, indices: Codes, values: Floats, shape: tuple[int, ...]) -> Self:
        """Return the matrix with sorted indices that has the sum of the `values` at each distinct pair."""
        if not 0 < len(rows) <= _MAX_SORTED_ENTRIES:
            from scipy.sparse import coo_array

            return cls.from_scipy(coo_array((values, (rows, indices)), shape=shape))
        keys = rows * np.int64(shape[1]) + indices
        order, is_first = keys.argsort(kind="stable"), np.ones(len(keys), np.bool_)
        keys = keys[order]
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        starts = is_first.nonzero()[0]
        indptr = as_longs(keys[starts].searchsorted(np.arange(0, (shape[0] + 1) * shape[1], shape[1])))
        sums = as_floats(np.add.reduceat(values[order], starts))
        return cls(indptr=indptr, indices=as_codes(indices[order[starts]]), values=sums, column_count=shape[1])

    @classmethod
    def from_dense(cls, matrix: Floats) -> Self:
        """Return `matrix` with every entry stored, zeros included, which is much faster than finding the zeros."""
        row_count, column_count = matrix.shape
        indptr = np.arange(row_count + 1) * column_count
        indices = np.tile(np.arange(column_count, dtype=np.int32), row_count)
        return cls(indptr=indptr, indices=indices, values=as_floats(matrix).ravel(), column_count=column_count)

    @classmethod
    def empty(cls, row_count: int, column_count: int) -> Self:
        """Return a matrix without entries."""
        indptr = np.zeros(row_count + 1, np.int64)
        return cls(indptr=indptr, indices=as_codes([]), values=as_floats([]), column_count=column_count)

    @classmethod
    def identity(cls, size: int) -> Self:
        """Return the identity matrix of `size` rows."""
        indptr = np.arange(size + 1, dtype=np.int64)
        return cls(indptr=indptr, indices=as_codes(indptr[:-1]), values=np.ones(size, np.float32), column_count=size)

    @property
    def arrays(self) -> tuple[Longs, Codes, Floats]:
        return self.indptr, self.indices, self.values

    @cached_property
    def transposed(self) -> Sparse:
        return Sparse.from_scipy(self.scipy.T)

    def multiply(self, dense: Floats, offset: Floats | float = 0.0) -> Floats:
        """Return `self @ dense + offset`, computed in parallel. Each call copies `dense`."""
        row_count, column_count = dense.shape
        padded_count = round_up_to_lanes(column_count)
        matrix, out = allocate_aligned(row_count + 1, padded_count), allocate_aligned(len(self), padded_count)
        matrix[:-1, :column_count], matrix[-1, :column_count] = dense, offset
        rows = np.arange(len(self), dtype=np.int32)
        batches = split_by_work(self.indptr, _PRODUCTS_PER_BATCH // padded_count, overhead=2)
        parallel_map(lambda batch: map_features(*self.arrays, rows[batch], matrix, out[batch]), batches)
        return out[:, :column_count]

    def contains(self, rows: Codes, columns: Codes) -> Mask:
        """Return whether each pair of `rows` and `columns` is a stored entry. The indices must be sorted."""
        is_stored = np.empty(len(rows), np.bool_)
        find_entries(self.indptr, self.indices, rows, columns, is_stored)
        return is_stored

    def filter_entries(self, keep_mask: Mask) -> Sparse:
        """Return the matrix with only the stored entries for which `keep_mask` is true."""
        indptr = build_indptr(keep_mask.astype(np.int64))[self.indptr]
        return replace(self, indptr=indptr, indices=self.indices[keep_mask], values=self.values[keep_mask])

    @cached_property
    def scipy(self) -> csr_array:
        from scipy.sparse import csr_array

        # With a 64-bit indptr, SciPy would copy the indices to 64 bits too.
        indptr = as_codes(self.indptr) if len(self.values) < 2**31 else self.indptr
        return csr_array((self.values, self.indices, indptr), shape=(len(self), self.column_count))

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def check(self) -> None:
        entry_count = self.values.size
        require(self.indices.shape == self.values.shape == (entry_count,), "Sparse must have an index for each value")
        require(is_valid_indptr(self.indptr, entry_count), "Sparse.indptr must ascend from 0 to the number of values")
        require(are_indices_in_range(self.indices, self.column_count), "Sparse.indices must be valid column indices")
