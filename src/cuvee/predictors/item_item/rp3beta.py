"""A random walk from a user to an item, to another user, and on to an item."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import as_floats
from cuvee.data.dataset import Dataset
from cuvee.data.sparse import Sparse
from cuvee.predictors.item_item.base import ItemItemMethod, ItemItemModel
from cuvee.predictors.item_item.products import binarize_pairs, multiply_top_k, scale_entries, sum_over_partitions
from cuvee.protocols import Predictor
from cuvee.retrieval.tuning import ValidationSplit
from cuvee.stored import stored

_DISCOUNTS = (0.0, 0.2, 0.4, 0.6, 0.8)
_ROW_LENGTH = 100


@stored("cuvee.random_walk")
class RandomWalk(ItemItemMethod):
    """table[i, j] = P(item i → a user → item j) / count_j^discount (RP3β; Paudel et al. 2016).

    Parameters
    ----------
    discount
        The exponent by which popular items are discounted. Default: chosen on held-out events.
    """

    name = "random walk"
    has_second_hop = True
    discount: float | None = None

    def tune(self, split: ValidationSplit) -> Self:
        """One table serves every discount, with its columns rescaled."""
        if self.discount is not None:
            return self
        middle = _DISCOUNTS[len(_DISCOUNTS) // 2]
        table, counts = (
            RandomWalk(discount=middle).build_table(split.train),
            _count_users(split.train, split.train.pairs),
        )

        def fit(discount: float) -> ItemItemModel:
            return self.build_model(split.train, scale_entries(table, None, counts ** (middle - discount)))

        return replace(self, discount=split.search_settings(fit, (_DISCOUNTS, None))[0])

    def build_table(self, data: Dataset) -> Sparse:
        assert self.discount is not None
        pairs = binarize_pairs(data)
        counts = _count_users(data, pairs)
        scales = as_floats(counts**-self.discount)
        to_users = scale_entries(pairs.transposed, None, 1 / np.maximum(np.diff(pairs.indptr), 1))
        table = sum_over_partitions(
            multiply_top_k(to_users, pairs, _ROW_LENGTH, scales), data.communicator, _ROW_LENGTH, scales
        )
        return scale_entries(table, 1 / counts, scales)

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()


def _count_users(data: Dataset, pairs: Sparse) -> np.ndarray:
    counts = data.communicator.all_reduce_sum(
        "item user counts", np.bincount(pairs.indices, minlength=pairs.column_count)
    )
    return np.maximum(counts, 1).astype(np.float64)
