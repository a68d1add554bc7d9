"""A ridge regression of each item on the others."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats
from cuvee.data.dataset import Dataset
from cuvee.data.sparse import Sparse, expand_indptr
from cuvee.kernels.sparse_matmul import add_pair_counts
from cuvee.predictors.item_item.base import ItemItemMethod, ItemItemModel
from cuvee.predictors.item_item.products import binarize_pairs, multiply_top_k, scale_entries, solve_neighborhood_ridges
from cuvee.retrieval.tuning import ValidationSplit
from cuvee.stored import stored
from cuvee.utils.linalg import invert_positive_definite
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.validation import check_integer

MIN_HEAD_SIZE, MAX_HEAD_SIZE = 1024, 4096
_MIN_HEAD_USERS = 30
_MIN_HEAD_COVERAGE = 0.6
"""The popular items are solved together only if they have this fraction of the pairs."""
_HEAD_ROW_LENGTH = 400
_GRAM_ENTRIES_PER_NEIGHBOR = 4
_HEAD_DROPOUT, _LOCAL_DROPOUT = 0.5, 1.0
_MAX_LOCAL_PENALTY = 30.0
_PENALTY_FACTORS = (0.1, 0.3, 1.0, 3.0, 9.0)
_USER_POWER = 0.25
_ITEM_POWERS = (0.0, 0.1, 0.2)


@stored("cuvee.ease")
class EASE(ItemItemMethod):
    """Each item's ridge regression on the other items (Steck 2019), with the penalty that dropout implies (Steck 2020).

    table[i, j] = −P_ij / P_jj × (count_i / count_j)^item_power, where P = (XᵀWX + penalty + diag(XᵀWX) / 2)⁻¹ and W
    discounts active users. Popular items are solved together. Each other item is regressed on its nearest
    neighbors, so time and memory are linear in the catalog.

    Parameters
    ----------
    penalty
        The L2 regularization. Default: chosen on held-out events.
    item_power
        The exponent of the degree normalization of items. Default: chosen on held-out events.
    neighbor_count
        The number of items on which an item is regressed if it is not among the popular ones.
    """

    name = "ease"
    candidate_fraction = 0.8
    penalty: float | None = None
    item_power: float | None = None
    neighbor_count: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("neighbor_count", self.neighbor_count, 1, 1024)

    def tune(self, split: ValidationSplit) -> Self:
        if self.penalty is not None and self.item_power is not None:
            return self
        pairs = binarize_pairs(split.train)
        # A local regression depends little on its penalty, and the trials would cost more than the rest of the fit.
        factors = _PENALTY_FACTORS if len(_select_head(pairs)) else (1.0,)
        penalties = [choose_penalty(split.train) * factor for factor in factors]
        tables: dict[float, Sparse] = {}

        def fit(penalty: float, item_power: float) -> ItemItemModel:
            if penalty not in tables:
                tables[penalty] = fit_item_regressions(pairs, penalty, self.neighbor_count)
            return self.build_model(split.train, _normalize_degrees(tables[penalty], pairs, item_power))

        penalty, item_power = split.search_settings(fit, (penalties, self.penalty), (_ITEM_POWERS, self.item_power))
        return replace(self, penalty=penalty, item_power=item_power)

    def build_table(self, data: Dataset) -> Sparse:
        assert self.penalty is not None and self.item_power is not None
        pairs = binarize_pairs(data)
        return _normalize_degrees(
            fit_item_regressions(pairs, self.penalty, self.neighbor_count), pairs, self.item_power
        )


def choose_penalty(data: Dataset) -> float:
    """Return a penalty that grows with the number of users of the mean item."""
    indices = data.pairs.indices
    return float(round(20 + len(indices) / max(int(np.count_nonzero(np.bincount(indices))), 1) / 2))


def _normalize_degrees(table: Sparse, pairs: Sparse, item_power: float) -> Sparse:
    factors = np.maximum(np.bincount(pairs.indices, minlength=pairs.column_count), 1) ** item_power
    return scale_entries(table, factors, 1 / factors) if item_power else table


def _select_head(pairs: Sparse) -> Codes:
    counts = np.bincount(pairs.indices, minlength=pairs.column_count)
    size = min(
        np.clip(np.count_nonzero(counts >= _MIN_HEAD_USERS), MIN_HEAD_SIZE, MAX_HEAD_SIZE), np.count_nonzero(counts)
    )
    head = np.sort(np.argsort(-counts, kind="stable")[:size])
    return as_codes(head if counts[head].sum() >= _MIN_HEAD_COVERAGE * len(pairs.indices) else head[:0])


def fit_item_regressions(pairs: Sparse, penalty: float, neighbor_count: int = EASE.neighbor_count) -> Sparse:
    """Return the table of `EASE` for the binary matrix `pairs`, before the normalization of items."""
    lengths = np.diff(pairs.indptr)
    discounts = np.maximum(lengths, 1) ** -_USER_POWER
    user_weights = as_floats(discounts * lengths.sum() / max(discounts @ lengths, 1e-9))
    weighted = scale_entries(pairs, user_weights)
    head = _select_head(pairs)
    is_in_head = np.zeros(pairs.column_count, np.bool_)
    is_in_head[head] = True
    table = _solve_head(weighted, head, penalty)
    if is_in_head[pairs.indices].all():
        return table

    degrees = np.bincount(weighted.indices, weighted.values, pairs.column_count)
    scales = as_floats(np.maximum(degrees, 1) ** -0.5)
    gram = multiply_top_k(weighted.transposed, pairs, _GRAM_ENTRIES_PER_NEIGHBOR * neighbor_count, scales)
    neighbors = multiply_top_k(Sparse.identity(len(gram)), gram, neighbor_count, scales)
    diagonal = (1 + _LOCAL_DROPOUT) * degrees + min(max(penalty, 1e-3), _MAX_LOCAL_PENALTY)
    local = solve_neighborhood_ridges(neighbors, gram, diagonal)
    local = local.filter_entries(~(is_in_head[expand_indptr(local.indptr)] & is_in_head[local.indices]))
    return Sparse.from_scipy(table.scipy + local.scipy) if len(head) else local


def _solve_head(weighted: Sparse, head: Codes, penalty: float) -> Sparse:
    size, item_count = len(head), weighted.column_count
    if not size:
        return Sparse.empty(item_count, item_count)
    columns = Sparse.from_scipy(weighted.scipy[:, head].sorted_indices())
    inverse = np.zeros((size, size), np.float32)
    add_pair_counts(*columns.arrays, inverse)
    np.fill_diagonal(inverse, inverse.diagonal() * (1 + _HEAD_DROPOUT) + max(penalty, 1e-3))
    invert_positive_definite(inverse)
    column_factors = -1 / inverse.diagonal()
    np.fill_diagonal(inverse, 0)
    row_length = min(size, _HEAD_ROW_LENGTH)

    def truncate_rows(rows: slice) -> tuple[Codes, Floats]:
        coefficients = inverse[rows] * column_factors
        largest = np.sort(np.argpartition(-np.abs(coefficients), row_length - 1)[:, :row_length])
        return head[largest].ravel(), as_floats(np.take_along_axis(coefficients, largest, 1).ravel())

    indices, values = map(np.concatenate, zip(*parallel_map(truncate_rows, split_range(size, 256)), strict=True))
    indptr = np.searchsorted(head, np.arange(item_count + 1)) * row_length
    return Sparse(indptr=indptr, indices=indices, values=values, column_count=item_count).filter_entries(values != 0)
