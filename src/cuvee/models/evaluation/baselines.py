"""The simple recommenders that a user would try first, against which lists are evaluated."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.sparse import Sparse
from cuvee.metrics.ranking import score_lists
from cuvee.models.evaluation.holdout import MAX_TIME_SAMPLE, find_latest_rows
from cuvee.protocols import Eligibility, Estimates
from cuvee.retrieval.filters import compact_lists
from cuvee.retrieval.top_k import build_user_queries, find_top_products, order_items, take_first_eligible
from cuvee.utils.collectives import Communicator

_WINDOW_FRACTIONS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5)
"""The candidate windows of recent popularity, as fractions of the rows."""
_VALIDATION_FRACTION = 0.05
_MAX_VALIDATION_USERS = 5000


@dataclass(frozen=True)
class ListBaseline:
    """Ranks a user's items by `user_scores`, ahead of all other items by `item_scores`."""

    name: str
    item_scores: Floats
    """From 0 to below 1."""
    user_scores: Sparse | None = None
    """Users by items, with values of at least 1."""

    def estimate(self, queries: Queries) -> Estimates:
        users, items = queries.codes[:2]
        personal = self.user_scores.scipy[users, items] if self.user_scores is not None and len(users) else 0
        return Estimates({self.name: as_floats(np.where(personal, personal, self.item_scores[items]))})

    def find_top_items(self, queries: Queries, count: int, eligible: Eligibility) -> Codes:
        users = queries.codes[USER]
        popular = take_first_eligible(self._order, users, count, eligible)
        if self.user_scores is None:
            return popular
        personal = find_top_products(
            Sparse.from_scipy(self.user_scores.scipy[users]),
            users,
            Sparse.identity(len(self.item_scores)),
            count,
            eligible,
        )
        is_personal = self.user_scores.contains(users.repeat(count), popular.ravel()).reshape(popular.shape)
        return compact_lists(np.hstack([personal.items * (personal.scores > 0), popular * ~is_personal]), count)

    @cached_property
    def _order(self) -> Codes:
        return order_items(self.item_scores)


def build_baselines(
    data: Dataset, histories: Dataset, is_relevant: np.ndarray, include_seen: bool
) -> list[ListBaseline]:
    """Return the baselines that apply to `data`, in which the rows `is_relevant` are those that lists predict.

    `histories` has the rows of the users who are served, which is `data` unless they are folded in. If `data` is
    a shard, popularity is counted over all partitions.
    """
    relevant, communicator = data.take(is_relevant), data.communicator
    popularity = _normalize(_count_items(relevant.pairs.indices, data.sizes[ITEM], communicator))
    baselines = [ListBaseline("popularity", popularity)]
    if data.time is not None and not communicator.broadcast("is time ordinal", data.is_time_ordinal):
        fraction = _choose_window(data, is_relevant, include_seen)
        popularity = _count_recent_rows(relevant, fraction, communicator)
        baselines.append(ListBaseline("recent popularity", popularity))
    if include_seen:
        purchases = histories.take(histories.is_target_row)
        counts = replace(purchases, weight=None).pairs
        scores = counts.values + _rank_by_recency(purchases).values / 2
        baselines.append(ListBaseline("buy again", popularity, replace(counts, values=as_floats(scores))))
    if histories.time is not None and (
        include_seen or (histories.event is not None and not histories.is_every_event_seen)
    ):
        recency = _rank_by_recency(histories)
        baselines.append(ListBaseline("last item viewed", popularity, replace(recency, values=1 + recency.values)))
    return baselines


def _normalize(counts: np.ndarray) -> Floats:
    return as_floats(counts / (counts.max() + 1))


def _count_items(items: Codes, item_count: int, communicator: Communicator) -> np.ndarray:
    return communicator.all_reduce_sum("item counts", np.bincount(items, minlength=item_count))


def _count_recent_rows(data: Dataset, fraction: float, communicator: Communicator) -> Floats:
    """Return each item's number of users in the latest `fraction` of the rows, with ties broken by all rows."""
    assert data.time is not None
    times = np.nan_to_num(data.time, nan=-np.inf)
    sample = communicator.all_sample("times", times, MAX_TIME_SAMPLE)
    recent = data.take(times >= np.quantile(sample, 1 - fraction, method="lower")) if len(sample) else data
    user_counts = _count_items(recent.pairs.indices, data.sizes[ITEM], communicator)
    return _normalize(user_counts + _normalize(_count_items(data.codes[ITEM], data.sizes[ITEM], communicator)))


def _choose_window(data: Dataset, is_relevant: np.ndarray, include_seen: bool) -> float:
    """Return the window that best predicts the latest training rows from those before them."""
    is_late, communicator = find_latest_rows(data, _VALIDATION_FRACTION), data.communicator
    eligible = Eligibility.from_dataset(data.take(~is_late), include_seen)
    relevant = data.take(is_late & is_relevant & ~eligible.seen.contains(*data.codes[:2])).pairs
    users = as_codes(np.flatnonzero(np.diff(relevant.indptr)))
    if not (user_count := communicator.all_reduce_sum("validation user count", len(users))):
        return _VALIDATION_FRACTION
    users = as_codes(users[:: user_count // _MAX_VALIDATION_USERS + 1])
    earlier, queries = data.take(~is_late & is_relevant), build_user_queries(users, len(data.modes))

    def sum_ndcg(fraction: float) -> float:
        baseline, total = ListBaseline("", _count_recent_rows(earlier, fraction, communicator)), 0.0
        if len(users):
            total = score_lists(baseline.find_top_items(queries, 10, eligible), users, relevant, 10)["ndcg"].sum()
        return float(communicator.all_reduce_sum("total NDCG", total))

    return max(_WINDOW_FRACTIONS, key=sum_ndcg)


def _rank_by_recency(data: Dataset) -> Sparse:
    """Return users by items: 1 / (1 + the number of the user's rows after the pair's last row)."""
    indptr, rows = data.group_by(USER)
    users, items = data.codes[USER][rows], data.codes[ITEM][rows]
    later_counts = indptr[users + 1] - np.arange(1, len(rows) + 1)
    keys = users.astype(np.int64) * data.sizes[ITEM] + items
    last_rows = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    pairs = Sparse.from_pairs(users[last_rows], items[last_rows], data.sizes[:2])
    return replace(pairs, values=as_floats(1 / (1 + later_counts[last_rows])))
