"""EASE on windows of consecutive events."""

import numpy as np

from cuvee.arrays import as_codes
from cuvee.data.dataset import Dataset
from cuvee.data.sparse import Sparse
from cuvee.predictors.item_item.base import ItemItemMethod
from cuvee.predictors.item_item.ease import fit_item_regressions
from cuvee.predictors.item_item.transitions import require_sequences
from cuvee.stored import stored

_WINDOW_SIZE = 12


@stored("cuvee.close_together")
class CloseTogether(ItemItemMethod):
    """`EASE` with windows of 12 consecutive events in place of users. Each event lies in two overlapping windows."""

    name = "close together"

    def build_table(self, data: Dataset) -> Sparse:
        sequences = require_sequences(self, data)
        positions = np.arange(len(sequences.items)) - sequences.indptr[sequences.list_users()]
        first_windows = np.cumsum(positions % _WINDOW_SIZE == 0)
        second_windows = (
            np.cumsum((positions == 0) | (positions % _WINDOW_SIZE == _WINDOW_SIZE // 2)) + first_windows[-1]
        )
        is_counted = np.tile(sequences.weights > 0, 2)
        windows, items = np.append(first_windows, second_windows)[is_counted], np.tile(sequences.items, 2)[is_counted]
        pairs = Sparse.from_pairs(windows, as_codes(items), (int(second_windows[-1]) + 1, sequences.item_count))
        return fit_item_regressions(pairs, len(positions) ** 0.5 / 5)
