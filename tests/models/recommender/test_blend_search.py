"""Retrieval by the linear part of a blend, against scoring every item."""

from types import SimpleNamespace

import numpy as np
import pytest
from shop_log import format_user

import cuvee
from cuvee.arrays import as_codes, as_floats
from cuvee.data.dataset import ITEM, Queries
from cuvee.models.recommender.blend_search import BlendSearch
from cuvee.protocols import Eligibility, estimate_all

USERS = as_codes(range(40))  # the unknown user first


def pair_with_all_items(queries, item_count):
    rows = np.arange(len(queries)).repeat(item_count)
    return queries.take(rows, np.tile(np.arange(item_count, dtype=np.int32), len(queries)))


@pytest.mark.parametrize(
    "predictor",
    [cuvee.Factorization(rank=8, solver=cuvee.ALS(confidence=5, penalty=5)), cuvee.SequenceFactorization(rank=8)],
)
def test_query_vectors_give_the_weighted_sum_of_the_estimates(shop_model, predictor):
    fitted, queries = predictor.fit(shop_model.data, 0), Queries(codes=(USERS, 0 * USERS))
    values = estimate_all([fitted], pair_with_all_items(queries, shop_model.data.sizes[ITEM])).values
    weights = as_floats([0.5, -2, 1])[: values.shape[1]]
    products = fitted.compute_query_vectors(queries, weights) @ fitted.item_vectors.T
    np.testing.assert_allclose(products.ravel(), values @ weights, atol=1e-4)


def test_the_search_finds_the_best_items_of_a_blend_of_vectors_and_trends(shop_split):
    predictors = [
        cuvee.Factorization(rank=8, solver=cuvee.ALS(confidence=5, penalty=5)),
        cuvee.Trending(),
        cuvee.Popularity(),
    ]
    model = cuvee.fit(shop_split[0], predictors=predictors, combiner="global", effort="quick", quiet=True)
    queries, item_count = Queries(codes=(USERS, 0 * USERS)), model.data.sizes[ITEM]
    search = BlendSearch(model.scorer)
    assert search.list_retrievers(queries) == [search]

    pairs = pair_with_all_items(queries, item_count)
    is_excluded = model.data.seen_pairs.contains(*pairs.codes) | (pairs.codes[ITEM] == 0)
    scores = np.where(is_excluded, -np.inf, model.scorer.estimate(pairs).blended.scores).reshape(-1, item_count)
    items = search.find_top_items(queries, 15, Eligibility.from_dataset(model.data))
    expected = np.argsort(-scores, kind="stable")[:, :10]
    assert (expected[:, :, None] == items[:, None]).any(axis=2).mean() > 0.98


class PairScores:
    """A predictor that cannot search."""

    def fit(self, data, seed):
        fitted = cuvee.UpNext().fit(data, seed)
        return SimpleNamespace(estimate=fitted.estimate)


def test_predictors_that_cannot_search_still_personalize_the_candidates(shop_split):
    model = cuvee.fit(
        shop_split[0], predictors=[PairScores(), PairScores()], combiner="global", effort="quick", quiet=True
    )
    retrievers = BlendSearch(model.scorer).list_retrievers(Queries(codes=(USERS, 0 * USERS)))
    assert retrievers[1:] == [model.predictors[0]]


def test_a_list_does_not_depend_on_the_other_users_of_the_call(shop_model):
    users = [format_user(3), "nobody", format_user(7)]
    together = shop_model.recommend(users, quiet=True)["item"].to_list()
    assert together == [item for user in users for item in shop_model.recommend(user, quiet=True)["item"]]
