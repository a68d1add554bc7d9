"""The matrices of a nearest-neighbor model: the residuals by rater, and each entity's most similar entities."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs, allocate_aligned, as_codes, as_floats, as_longs, round_mantissas
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.sparse import Sparse, build_indptr, group_rows
from cuvee.kernels.knn_similarity import BUCKET_COUNT, TERM_ROW_COUNT, find_nearest_neighbors
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map, split_by_work

_OPERATIONS_PER_ROW, _MIN_OPERATION_BUDGET = 500, 100_000_000
"""The budget of the similarity search, which bounds the pool of candidate neighbors."""
_NEIGHBORS_PER_ROW, _MIN_NEIGHBOR_BUDGET = 3, 4_000_000
"""The budget of stored neighbors."""
_ROWS_PER_BATCH = 20_000


def get_other_mode(mode: int) -> int:
    """Return ITEM for USER, and USER for ITEM."""
    return USER + ITEM - mode


@stored("cuvee.residual_matrix")
class ResidualMatrix:
    """Residuals with sorted indices. Several ratings of one pair are merged into their mean, at the latest time."""

    matrix: Sparse
    times: Floats
    """The time of each entry, accurate to about two minutes. It is empty if the data has no times."""

    @classmethod
    def from_dataset(cls, data: Dataset, mode: int, residuals: Floats) -> Self:
        """Return the matrix of `residuals` with a row for each entity of `mode`."""
        other_mode = get_other_mode(mode)
        if (weight := data.relative_weight) is not None:  # a low weight shrinks a rating toward the baseline
            residuals = residuals * np.minimum(weight, 1)
        indptr, rows = group_rows(data.codes[mode], data.sizes[mode], data.group_by(other_mode).rows)
        indices, values = data.codes[other_mode][rows], residuals[rows]
        times = as_floats([] if data.time is None else data.time[rows])
        starts_pair = np.ones(len(rows) + 1, np.bool_)
        starts_pair[1:-1] = indices[1:] != indices[:-1]
        starts_pair[indptr] = True
        if not starts_pair.all():
            pair_indptr = np.flatnonzero(starts_pair)
            indptr, indices = as_longs(np.searchsorted(pair_indptr, indptr)), indices[pair_indptr[:-1]]
            values = as_floats(np.add.reduceat(values, pair_indptr[:-1]) / np.diff(pair_indptr))
            times = times[pair_indptr[1:] - 1] if len(times) else times
        matrix = Sparse(indptr=indptr, indices=indices, values=values, column_count=data.sizes[other_mode])
        return cls(matrix=matrix, times=times)

    def check(self) -> None:
        is_valid = self.times.shape in ((0,), self.matrix.values.shape)
        require(is_valid, "ResidualMatrix.times must be empty or have a time for each entry")


@stored("cuvee.neighbor_pool")
class CandidatePool:
    """The entities that can be neighbors: all of them or, if that exceeds the budget, those with the most ratings."""

    codes: Codes
    by_rater: Sparse
    """The candidates' residuals. A column index is a position in `codes`."""

    @classmethod
    def select(cls, by_entity: Sparse, by_rater: Sparse) -> Self:
        """Return the pool for the residual matrix `by_entity`, whose transpose is `by_rater`."""
        counts, rater_counts = np.diff(by_entity.indptr), np.diff(by_rater.indptr)
        # A candidate costs an operation for each rating of each of its raters, and two for each entity.
        cumulative_costs = build_indptr(rater_counts[by_entity.indices])
        costs = np.diff(cumulative_costs[by_entity.indptr]) + 2 * np.count_nonzero(counts)
        order = np.argsort(-counts, kind="stable")
        budget = max(_OPERATIONS_PER_ROW * len(by_entity.values), _MIN_OPERATION_BUDGET)
        pool_size = int(np.searchsorted(np.cumsum(costs[order]), budget)) + 1
        if pool_size >= len(counts):
            return cls(codes=as_codes(np.arange(len(counts))), by_rater=by_rater)
        codes = as_codes(np.sort(order[:pool_size]))
        return cls(codes=codes, by_rater=Sparse.from_scipy(by_rater.scipy[:, codes]))

    def check(self) -> None:
        require(self.codes.shape == (self.by_rater.column_count,), "CandidatePool must have a code for each column")


@stored("cuvee.similarity_index")
class SimilarityIndex:
    """Each entity's nearest neighbors."""

    similarities: Sparse
    """A row for each entity, in order of descending similarity."""
    differences: Floats
    """For each entry, the entity's mean residual minus the neighbor's, over their shared raters."""

    @classmethod
    def build(
        cls,
        by_entity: Sparse,
        pool: CandidatePool,
        code_count: int,
        max_neighbors: int,
        shrinkage: float,
        is_fold_in: bool = False,
    ) -> Self:
        """Return the neighbors in `pool` of each row of `by_entity`. The neighbors' codes are below `code_count`.

        With `is_fold_in`, the rows are new entities, whose codes are unrelated to those of the pool.
        """
        pool_size, entity_count = len(pool.codes), int(np.count_nonzero(np.diff(by_entity.indptr)))
        budget = max(_NEIGHBORS_PER_ROW * len(by_entity.values), _MIN_NEIGHBOR_BUDGET)
        max_neighbors = min(max_neighbors, pool_size, budget // max(entity_count, 1))
        # The kernel skips the candidate with an entity's own code. A complemented code matches no entity.
        pool_codes = ~pool.codes if is_fold_in else pool.codes

        def search_batch(batch: slice) -> tuple[Longs, Codes, Floats, Floats]:
            shape = batch.stop - batch.start, max_neighbors
            nearest = np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(shape, np.float32)
            lengths = np.empty(shape[0], np.int64)
            scratch = (
                allocate_aligned(pool_size + TERM_ROW_COUNT, LANES),
                np.empty((2, pool_size), np.float32),
                np.empty(BUCKET_COUNT + pool_size + 2, np.int32),
            )
            find_nearest_neighbors(
                batch.start, by_entity.arrays, pool.by_rater.arrays, pool_codes, shrinkage, nearest, lengths, *scratch
            )
            is_filled = np.arange(max_neighbors) < lengths[:, None]
            return lengths, nearest[0][is_filled], nearest[1][is_filled], nearest[2][is_filled]

        results = parallel_map(search_batch, split_by_work(by_entity.indptr, _ROWS_PER_BATCH, overhead=10))
        lengths, codes, similarities, differences = map(np.concatenate, zip(*results, strict=True))
        indices = ~codes if is_fold_in else codes
        matrix = Sparse(indptr=build_indptr(lengths), indices=indices, values=similarities, column_count=code_count)
        return cls(similarities=matrix, differences=differences)

    def round_values(self) -> Self:
        """Return the index at half precision, which takes less space in a model file."""
        similarities = replace(self.similarities, values=round_mantissas(self.similarities.values))
        return replace(self, similarities=similarities, differences=round_mantissas(self.differences))

    def check(self) -> None:
        is_valid = self.differences.shape == self.similarities.values.shape
        require(is_valid, "SimilarityIndex must have a difference for each similarity")
