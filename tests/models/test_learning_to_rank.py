"""`fit_ranking` on planted relevance."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import ndcg_score

import cuvee
from cuvee.data.dataset import Dataset, Mode
from cuvee.training.folds.queries import QueryFolds


def generate_judgments(row_count, seed, has_item_ids=False):
    """Return ten items for each query. Relevance has a product term, and a step that a factorization cannot fit."""
    rng = np.random.default_rng(seed)
    query, (depth, length) = np.arange(row_count) // 10, rng.normal(size=(2, row_count)).round(1)
    expertise = rng.normal(size=row_count)[query]
    relevance = np.rint(1 + expertise * depth + 2 * ((depth > 0) ^ (length > 0))).clip(0, 5)
    table = pl.DataFrame({"query": query + seed * row_count, "expertise": expertise, "depth": depth, "length": length})
    if has_item_ids:
        table = table.with_columns(page=pl.format("{} {}", seed, "depth"))
    return table.with_columns(relevance=relevance)


def get_mean_ndcg(model, test):
    return dict(model.evaluate(test, k=3).select("predictor", "ndcg@3").iter_rows())


@pytest.fixture(scope="module")
def model():
    return cuvee.fit_ranking(generate_judgments(4000, 0), quiet=True)


def test_default_blend_beats_the_factorization_alone(model):
    ndcg = get_mean_ndcg(model, generate_judgments(1000, 1))
    assert list(ndcg) == ["blend", "factorization", "boosted trees", "random order"]
    assert ndcg["blend"] > max(0.93, ndcg["factorization"] + 0.03)


def test_unseen_items_are_ranked_by_their_features():
    model = cuvee.fit_ranking(generate_judgments(4000, 0, has_item_ids=True), item="page", quiet=True)
    ndcg = get_mean_ndcg(model, generate_judgments(1000, 1, has_item_ids=True))
    assert ndcg["blend"] > 0.88
    assert ndcg["item mean"] == pytest.approx(ndcg["random order"])


def test_ndcg_and_ranks_follow_the_predictions(model):
    test = generate_judgments(100, 1)
    result = model.predict(test)
    predictions, ranks, relevance = (
        result[name].to_numpy().reshape(-1, 10) for name in ("prediction", "rank", "relevance")
    )
    np.testing.assert_array_equal(ranks.argsort(axis=1), (-predictions).argsort(axis=1, kind="stable"))
    assert model.ndcg(test, k=3)["blend"].mean() == pytest.approx(ndcg_score(relevance, predictions, k=3))


def test_saved_model_and_other_thread_count_predict_the_same(model, tmp_path):
    test = generate_judgments(100, 1)
    cuvee.fit_ranking(generate_judgments(4000, 0), threads=3, quiet=True).save(tmp_path / "ranking.cuvee")
    assert cuvee.load(tmp_path / "ranking.cuvee").predict(test).equals(model.predict(test))


def test_squared_loss_estimates_the_relevance():
    model = cuvee.fit_ranking(generate_judgments(3000, 0), loss="squared", quiet=True)
    result = model.predict(generate_judgments(500, 1))
    assert ((result["prediction"] - result["relevance"]) ** 2).mean() < 0.2 * result["relevance"].var()


@pytest.mark.parametrize(("effort", "row_count"), [("quick", 500), ("standard", 4), ("best", 25)])
def test_factorization_predicts_alone_without_a_blend(effort, row_count):
    model = cuvee.fit_ranking(generate_judgments(row_count, 0), effort=effort, quiet=True)
    test = generate_judgments(50, 1)
    assert model.evaluate(test)["predictor"][0] == "factorization"
    assert model.predict(test)["prediction"].is_finite().all()


def test_folds_hold_out_whole_and_partial_queries_as_consecutive_lists():
    queries = np.random.default_rng(0).permutation(np.arange(1, 201, dtype=np.int32).repeat(10))
    modes = Mode(name="query", size=201), Mode(name="item", size=2)
    data = Dataset(modes=modes, codes=(queries, np.ones_like(queries)), target=np.full(2000, -1, np.float32))
    first, second = QueryFolds(is_listwise=True).split(data, 2, 0)
    train = first.select_training_rows(data)
    (rows,) = first.build_validation_rows(data, train, ())
    assert not set(queries[first.is_held_out]) & set(queries[second.is_held_out])
    assert len(train) + len(rows.rows) == len(data)
    assert (np.diff(rows.groups) >= 0).all()
    assert len(set(rows.segments)) == 2
    assert rows.target.min() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"items": {"page": [1]}}, "items requires item"),
        ({"item": "query"}, "must be different columns"),
        ({"types": {"depth": "ignore", "length": "ignore"}}, "have no features"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.fit_ranking(generate_judgments(100, 0), quiet=True, **options)


def test_negative_test_relevance_is_rejected(model):
    with pytest.raises(cuvee.DataError, match="must be at least 0"):
        model.evaluate(generate_judgments(20, 1).with_columns(relevance=-1))
