"""Metrics of ranked lists."""

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, Mask, sort_unique
from cuvee.data.dataset import UNKNOWN
from cuvee.data.sparse import Sparse


def find_hits(items: Codes, users: Codes, relevant: Sparse) -> Mask:
    """Return whether each position of each user's list holds an item in the user's row of `relevant`."""
    return relevant.contains(np.repeat(users, items.shape[1]), items.ravel()).reshape(items.shape)


def compute_ranking_metrics(hits: Mask, relevant_counts: Longs, k: int) -> dict[str, Doubles]:
    """Return each user's metrics at the cutoff `k`, from the hits in the list and the number R of relevant items.

    precision = hits / k;  recall = hits / R;  map = Σ precision at each hit / min(R, k);
    ndcg = Σ 1 / log₂(1 + rank) over the hits, divided by that sum over the first min(R, k) ranks.
    """
    hits, max_hit_counts = hits[:, :k], np.minimum(relevant_counts, k)
    list_length = hits.shape[1]
    ranks = np.arange(1, max(list_length, max_hit_counts.max(initial=0)) + 1)
    discounts = 1 / np.log2(1 + ranks)
    return {
        "precision": hits.sum(axis=1) / k,
        "recall": hits.sum(axis=1) / relevant_counts,
        "ndcg": hits @ discounts[:list_length] / np.cumsum(discounts)[max_hit_counts - 1],
        "map": (hits * hits.cumsum(axis=1) / ranks[:list_length]).sum(axis=1) / max_hit_counts,
    }


def score_lists(items: Codes, users: Codes, relevant: Sparse, k: int) -> dict[str, Doubles]:
    """Return `compute_ranking_metrics` for the lists `items` of `users`, each of whom has a relevant item."""
    return compute_ranking_metrics(find_hits(items, users, relevant), np.diff(relevant.indptr)[users], k)


def compute_catalog_metrics(items: Codes, user_counts: Longs, user_count: int | np.integer) -> dict[str, float]:
    """Return the fraction of the catalog that is in some list, and the mean of −log₂(fraction of users with the item).

    `user_counts` has the number of users of each item code, out of `user_count`.
    """
    listed = items[items != UNKNOWN]
    novelties = -np.log2((user_counts[listed] + 1) / (user_count + 1))
    coverage = len(sort_unique(listed)) / (len(user_counts) - 1)
    return {"coverage": coverage, "novelty": float(novelties.mean()) if len(listed) else np.nan}


def _number_ties(lists: Codes | Longs, scores: Floats | Doubles) -> Longs:
    """Return the index of each sorted row's run of equal list and score."""
    return np.cumsum(np.r_[False, (lists[1:] != lists[:-1]) | (scores[1:] != scores[:-1])])


def compute_auc_by_user(users: Longs, scores: Floats, is_relevant: Mask) -> Doubles:
    """Return the probability that a relevant item outscores another, ties counting half, for each user with both."""
    order = np.lexsort((scores, users))
    users, is_relevant = users[order], is_relevant[order]
    ties = _number_ties(users, scores[order])
    negatives_by_tie, negatives_by_user = np.bincount(ties, ~is_relevant), np.bincount(users, ~is_relevant)
    negatives_of_earlier_users = np.cumsum(negatives_by_user) - negatives_by_user
    negatives_below = (np.cumsum(negatives_by_tie) - negatives_by_tie / 2)[ties] - negatives_of_earlier_users[users]
    pair_counts = np.bincount(users, is_relevant) * negatives_by_user
    return np.bincount(users, negatives_below * is_relevant)[pair_counts > 0] / pair_counts[pair_counts > 0]


def compute_graded_ndcg(lists: Codes, scores: Floats | Doubles, relevance: Doubles, k: int) -> Doubles:
    """Return each list's Σ relevance / log₂(1 + rank) over its first `k` ranks, divided by the largest possible.

    Items with equal scores share their ranks' discounts. A list without relevance gets NaN.
    """

    def compute_dcg(lists: Codes, scores: Floats | Doubles, gains: Doubles, list_count: int) -> Doubles:
        order = np.lexsort((-scores, lists))
        lists = lists[order]
        ranks = np.arange(len(lists)) - np.searchsorted(lists, np.arange(list_count))[lists]
        ties = _number_ties(lists, scores[order])[: len(lists)]
        discounts = np.bincount(ties, (ranks < k) / np.log2(2 + ranks)) / np.bincount(ties)
        return np.bincount(lists, gains[order] * discounts[ties], list_count).astype(np.float64)

    list_count, is_relevant = int(lists.max(initial=-1)) + 1, relevance > 0
    ideal = compute_dcg(lists[is_relevant], relevance[is_relevant], relevance[is_relevant], list_count)
    actual = compute_dcg(lists, scores, relevance, list_count)
    return np.divide(actual, ideal, out=np.full_like(ideal, np.nan), where=ideal > 0)
