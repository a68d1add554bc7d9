"""How much more often an item is chosen in a context than in general."""

from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_floats
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK
from cuvee.data.sparse import Sparse
from cuvee.protocols import Eligibility, Estimates, Predictor, check_feedback
from cuvee.retrieval.top_k import find_top_products
from cuvee.stored import require, stored

_PRIOR_COUNT = 2.0


@stored("cuvee.context_popularity")
class ContextPopularity:
    """For each context column, log((count + 2) / (expected count + 2)) of the item under the query's value."""

    supported_feedback: ClassVar = IMPLICIT_FEEDBACK

    def fit(self, data: Dataset, seed: int) -> ContextCounts:
        from scipy.sparse import coo_array

        check_feedback(self, data)
        rows, tables = data.take(data.is_target_row), {}
        for mode in range(ITEM + 1, len(data.modes)):
            contexts = rows.codes[mode]
            entries = as_floats(contexts != UNKNOWN), (contexts, rows.codes[ITEM])
            local = coo_array(entries, shape=(data.sizes[mode], data.sizes[ITEM])).tocsr()
            counts = data.communicator.all_gather_sum("item counts by context", local)
            tables[data.modes[mode].name] = Sparse.from_scipy(counts)
        item_counts = data.communicator.all_reduce_sum(
            "item counts", np.bincount(rows.codes[ITEM], minlength=data.sizes[ITEM])
        )
        return ContextCounts(counts=tables, item_fractions=as_floats(item_counts / max(item_counts.sum(), 1)))

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()


@stored("cuvee.context_counts")
class ContextCounts:
    counts: dict[str, Sparse]
    """For each context mode in order: its values by items."""
    item_fractions: Floats
    candidate_fraction: ClassVar = 0.5

    def estimate(self, queries: Queries) -> Estimates:
        items, values = queries.codes[ITEM], {}
        for (name, table), contexts in zip(self.counts.items(), queries.codes[ITEM + 1 :], strict=True):
            observed = table.scipy[contexts, items] if len(items) else np.zeros(0)
            expected = table.scipy.sum(axis=1)[contexts] * self.item_fractions[items]
            values[f"popularity by {name}"] = np.log((observed + _PRIOR_COUNT) / (expected + _PRIOR_COUNT))
        return Estimates(values)

    def find_top_items(self, queries: Queries, count: int, eligible: Eligibility) -> Codes:
        from scipy.sparse import vstack

        tables = list(self.counts.values())
        offsets = np.cumsum([0, *map(len, tables)])
        contexts = np.column_stack(queries.codes[ITEM + 1 :]) + offsets[:-1]
        selection = Sparse.from_pairs(
            np.arange(len(queries)).repeat(len(tables)), contexts.ravel(), (len(queries), int(offsets[-1]))
        )
        stacked = tables[0] if len(tables) == 1 else Sparse.from_scipy(vstack([table.scipy for table in tables]))
        lists = find_top_products(selection, queries.codes[USER], stacked, count, eligible)
        return lists.items * (lists.scores > 0)

    def fold_in_users(self, history: Dataset) -> Self:
        return self

    def check(self) -> None:
        require(
            all(table.column_count == len(self.item_fractions) for table in self.counts.values()),
            "ContextCounts' arrays",
        )
