"""The AUC of list scores: how often a user's relevant item outscores another eligible item."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from cuvee.arrays import Codes, Doubles, Longs, Mask, as_codes, as_longs
from cuvee.blending.blend import Blend
from cuvee.data.dataset import USER
from cuvee.data.sparse import Sparse, expand_indptr
from cuvee.metrics.ranking import compute_auc_by_user
from cuvee.models.recommender.ranking import Ranker
from cuvee.protocols import FittedPredictor, stack_estimates
from cuvee.utils.collectives import Communicator
from cuvee.utils.parallel import QUERY_BATCH_SIZE, parallel_map, split_range

_MAX_PAIRS, _MIN_NEGATIVES = 100_000, 20
"""Where users × items exceeds this, the negatives are a uniform sample of the catalog for each user."""


def compute_list_aucs(
    ranker: Ranker,
    relevant: Sparse,
    predictors: Sequence[FittedPredictor],
    blends: Sequence[Blend],
    communicator: Communicator,
) -> list[float | None]:
    """Return the mean AUC over the users of all partitions for each of `predictors`, and then for each of `blends`."""
    members = ranker.scorer.ensemble.predictors
    user_count = int(communicator.all_reduce_sum("user count", len(ranker.queries)))
    negative_count = min(ranker.catalog.size - 1, max(_MAX_PAIRS // user_count, _MIN_NEGATIVES))

    def compute_batch(batch: slice) -> list[Doubles]:
        rows, items, is_positive = _sample_pairs(ranker, relevant, batch, negative_count)
        if not len(rows):
            return [np.zeros(0)] * (len(predictors) + len(blends))
        pairs = ranker.catalog.pair_queries(ranker.queries.take(batch), rows, items)
        outputs = [member.estimate(pairs) for member in members]
        known_outputs = dict(zip(map(id, members), outputs, strict=True))
        scores = [(known_outputs.get(id(other)) or other.estimate(pairs)).get_main()[1] for other in predictors]
        scores += ranker.scorer.compute_list_scores(pairs, stack_estimates(members, outputs, len(pairs)), blends)
        return [compute_auc_by_user(rows, column, is_positive) for column in scores]

    batches = parallel_map(compute_batch, split_range(len(ranker.queries), 1 + QUERY_BATCH_SIZE // negative_count))
    batches = list(chain.from_iterable(communicator.all_gather("AUC", batches)))
    by_method = map(np.concatenate, zip(*batches, strict=True))
    return [float(aucs.mean()) if len(aucs) else None for aucs in by_method]


def _sample_pairs(ranker: Ranker, relevant: Sparse, batch: slice, negative_count: int) -> tuple[Longs, Codes, Mask]:
    """Return the query within `batch`, the item and the relevance of each pair, in the order of the queries."""
    users, size = ranker.queries.codes[USER][batch], ranker.catalog.size
    if negative_count == size - 1:
        negatives = np.tile(np.arange(1, size), len(users))
    else:
        negatives = np.random.default_rng(batch.start).integers(1, size, len(users) * negative_count)
    positives = Sparse.from_scipy(relevant.scipy[users][:, :size])
    rows = as_longs(np.append(expand_indptr(positives.indptr), np.arange(len(users)).repeat(negative_count)))
    items = as_codes(np.append(positives.indices, negatives))
    is_positive = np.arange(len(rows)) < len(positives.indices)
    is_ineligible = relevant.contains(users[rows], items) | ranker.eligibility.seen.contains(users[rows], items)
    selected = np.flatnonzero(is_positive | ~is_ineligible)
    selected = selected[np.argsort(rows[selected], kind="stable")]
    return rows[selected], items[selected], is_positive[selected]
