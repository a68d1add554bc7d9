"""ALS against its normal equations and planted clusters."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array

from cuvee.arrays import as_codes, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Features, Mode, Queries
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError
from cuvee.predictors.factorization.als import ALS
from cuvee.predictors.factorization.factors import Structure
from cuvee.protocols import Eligibility
from cuvee.utils.parallel import limit_threads

USER_COUNT, ITEM_COUNT, CLUSTER_COUNT = 301, 91, 6
IS_SAME_CLUSTER = np.arange(USER_COUNT)[:, None] % CLUSTER_COUNT == np.arange(ITEM_COUNT) % CLUSTER_COUNT


def build_events(users, items, user_count=USER_COUNT, weight=None):
    modes = Mode(name="user", size=user_count), Mode(name="item", size=ITEM_COUNT)
    codes, target = (as_codes(users), as_codes(items)), np.ones(len(users), np.float32)
    return Dataset(modes=modes, codes=codes, target=target, weight=weight, feedback="implicit")


@pytest.fixture(scope="module")
def data():
    """Users mostly choose items of their own cluster. The last item has no events."""
    rng = np.random.default_rng(0)
    users, items = np.nonzero(rng.random(IS_SAME_CLUSTER.shape) < np.where(IS_SAME_CLUSTER, 0.6, 0.02))
    keep_mask = (users > 0) & (items > 0) & (items < ITEM_COUNT - 1)
    return build_events(users[keep_mask], items[keep_mask])


def fit_als(data):
    return ALS(confidence=1.5, penalty=4, feature_penalty=0.5, iterations=25).solve(
        data, Structure(rank=CLUSTER_COUNT), 0
    )


def score_all_pairs(factors):
    users, items = np.indices(factors.sizes).reshape(2, -1).astype(np.int32)
    return factors.compute_scores(Queries(codes=(users, items))).reshape(factors.sizes)


def test_tuned_settings_recover_the_clusters(data):
    scores = score_all_pairs(ALS().solve(data, Structure(rank=CLUSTER_COUNT), 0))[1:, 1:-1]
    assert IS_SAME_CLUSTER[1:, 1:-1][np.arange(USER_COUNT - 1), scores.argmax(axis=1)].mean() > 0.99


def test_top_items_fold_in_and_thread_count_agree_with_the_scores(data):
    with limit_threads(1):
        factors = fit_als(data)
    scores = score_all_pairs(factors)
    with limit_threads(3):
        assert np.array_equal(score_all_pairs(fit_als(data)), scores)

    queries = Queries(codes=(as_codes(range(USER_COUNT)), np.zeros(USER_COUNT, np.int32)))
    top_items = factors.find_top_items(queries, 5, Eligibility.from_dataset(data))
    unseen_scores = np.where(data.pairs.scipy.toarray() > 0, -np.inf, scores)[:, 1:]
    assert np.take_along_axis(scores, top_items, 1) == pytest.approx(-np.sort(-unseen_scores)[:, :5], abs=1e-5)

    items = data.codes[ITEM][data.codes[USER] == 7]
    history = build_events(np.ones(len(items)), items, user_count=2)
    assert score_all_pairs(factors.fold_in_users(history))[1] == pytest.approx(scores[7], abs=2e-3)


def test_both_modes_solve_their_normal_equations_on_a_log_with_repeats_and_returns(data):
    rng = np.random.default_rng(0)
    rows = rng.integers(len(data), size=3 * len(data))
    users, items, weight = data.codes[USER][rows], data.codes[ITEM][rows], rng.integers(-3, 9, len(rows))
    log = build_events(users, items, weight=as_floats(weight))
    factors = ALS(confidence=3, penalty=5, iterations=150).solve(log, Structure(rank=11), 0)

    totals = np.zeros((USER_COUNT, ITEM_COUNT))
    np.add.at(totals, (users, items), weight)
    assert (totals < 0).any()
    totals = np.maximum(totals, 0)[1:, 1:]
    confidence = 1 + 3 * np.sqrt(np.log2(1 + totals / np.median(totals[totals > 0])))
    user_vectors, item_vectors = (embedding.vectors[1:] for embedding in factors.embeddings)
    errors = confidence * ((totals > 0) - user_vectors @ item_vectors.T)
    assert errors @ item_vectors == pytest.approx(5 * user_vectors, abs=0.02)
    assert errors.T @ user_vectors == pytest.approx(5 * item_vectors, abs=0.02)


def test_item_without_events_is_scored_by_its_features(data):
    matrix = Sparse.from_scipy(csr_array(np.eye(CLUSTER_COUNT)[np.arange(ITEM_COUNT) % CLUSTER_COUNT]))
    features = Features(matrix=matrix, groups=np.zeros(CLUSTER_COUNT, np.int32), names=("cluster",))
    data = replace(data, modes=(data.modes[USER], replace(data.modes[ITEM], features=features)))
    scores, is_same_cluster = score_all_pairs(fit_als(data))[1:, -1], IS_SAME_CLUSTER[1:, -1]
    assert scores[is_same_cluster].mean() > scores[~is_same_cluster].mean() + 0.2


def test_log_of_only_returns_gives_zero_scores(data):
    factors = fit_als(replace(data, weight=-np.ones(len(data), np.float32)))
    assert not score_all_pairs(factors).any()


def test_penalty_of_zero_is_rejected():
    with pytest.raises(SettingError, match="penalty"):
        ALS(penalty=0)
