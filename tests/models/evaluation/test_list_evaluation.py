"""The evaluation of lists: the model's, the baselines', anyone's, and over rolling windows."""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from shop_log import TRENDING_ITEMS

import cuvee

METRICS = ["precision", "recall", "ndcg", "map", "coverage", "novelty", "users", "unscored"]


def index_rows(table, key="predictor"):
    return table.rows_by_key(key, named=True, unique=True)


def test_external_lists_have_the_hand_computed_metrics():
    lists = {"user": ["a", "a", "a", "b", "b", "b"], "item": ["z", "x", "y", "x", "x", "w"], "rank": [3, 1, 2, 1, 2, 3]}
    test = {"user": ["a", "a", "b", "c"], "item": ["x", "z", "w", "x"]}
    # a has hits at ranks 1 and 3, b at rank 2 once its duplicate is dropped, and c has no list.
    discount = 1 / np.log2(3)
    expected = {
        "precision": (2 / 3 + 1 / 3) / 3,
        "recall": 2 / 3,
        "ndcg": (1.5 / (1 + discount) + discount) / 3,
        "map": ((1 + 2 / 3) / 2 + 1 / 2) / 3,
        "coverage": 1,
        "novelty": -np.mean(np.log2(np.array([3, 1, 2, 3, 2]) / 4)),
        "users": 3,
        "unscored": 0,
    }
    assert cuvee.evaluate_recommendations(lists, test, k=3).row(0, named=True) == pytest.approx(expected)
    by_score = pd.DataFrame(lists).assign(score=lambda frame: -frame["rank"]).drop(columns="rank")
    assert cuvee.evaluate_recommendations(by_score, test, k=3).iloc[0].to_dict() == pytest.approx(expected)
    assert cuvee.evaluate_recommendations(lists, test, k=1)["precision"][0] == pytest.approx(1 / 3)


@pytest.mark.parametrize("options", [{}, {"include_seen": True}, {"query_time": "last_event"}], ids=str)
def test_evaluate_scores_the_lists_that_recommend_gives(shop_model, shop_split, options):
    train, test = shop_split
    test = pl.concat([test, test.head(1).with_columns(user=pl.lit("unknown user"))])
    table = shop_model.evaluate(test, k=5, quiet=True, **options)
    lists = shop_model.recommend(k=5, **options)
    expected = cuvee.evaluate_recommendations(lists, test, k=5, train=train, include_seen="include_seen" in options)
    names = [name for name in METRICS if name != "coverage"]  # the model's catalog also has items without rows
    assert table.select(names).row(-1) == pytest.approx(expected.select(names).row(0), abs=1e-4)
    rows = index_rows(table)
    assert table["ndcg"][-1] > rows["recent popularity"]["ndcg"] > 1.5 * rows["popularity"]["ndcg"]
    assert rows["popularity"]["difference"] == pytest.approx(table["ndcg"][-1] - rows["popularity"]["ndcg"])


def test_baselines_equal_lists_built_with_polars(shop_model, shop_split):
    train, test = shop_split
    rows = index_rows(shop_model.evaluate(test, k=3, include_seen=True, quiet=True))
    pairs = train.with_row_index().group_by("user", "item").agg(pl.len(), pl.col("index").max())
    users = train.select("user").unique()
    expected_lists = {
        "buy again": pairs.sort("len", "index", descending=True),
        "last item viewed": pairs.sort("index", descending=True),
        "recent popularity": users.join(pl.DataFrame({"item": TRENDING_ITEMS}), how="cross"),
    }
    for name, lists in expected_lists.items():
        expected = cuvee.evaluate_recommendations(lists.select("user", "item"), test, 3, train=train, include_seen=True)
        assert rows[name]["recall"] == pytest.approx(expected["recall"][0]), name


def test_training_rows_are_left_out_of_the_test_rows(shop_model, shop_log, shop_split):
    options = {"by": "user", "include_seen": True, "quiet": True}
    assert shop_model.evaluate(shop_log, **options).equals(shop_model.evaluate(shop_split[1], **options))
    with pytest.raises(cuvee.DataError, match="are training rows"):
        shop_model.evaluate(shop_split[0])


def test_an_unknown_test_item_counts_as_a_miss(shop_model, shop_split):
    best = shop_model.recommend("customer-001", k=1)["item"][0]
    test = {"user": ["customer-001"] * 2, "item": [best, "unknown item"]}
    assert shop_model.evaluate(test, k=2, quiet=True)["recall"][-1] == 0.5
    assert shop_model.evaluate(test, k=10**9, quiet=True).select("precision", "recall").row(-1) == (1e-9, 0.5)


def test_without_test_rows_the_latest_rows_are_held_out(shop_model, shop_split):
    train, cutoff = shop_split[0], shop_split[0]["time"].quantile(0.9, "linear")
    late = train.filter(pl.col("time") > cutoff).join(train.filter(pl.col("time") <= cutoff), ["user", "item"], "anti")
    assert shop_model.evaluate(by="user", quiet=True)["lists"].sum() == late["user"].n_unique()


def test_histories_are_evaluated_like_stored_users(shop_model, shop_split):
    train, test = shop_split
    folded = shop_model.evaluate(test, history=train, quiet=True)
    stored = shop_model.evaluate(test, query_time="last_event", quiet=True)
    assert folded["predictor"].equals(stored["predictor"])
    np.testing.assert_allclose(folded["ndcg"], stored["ndcg"], atol=0.02)


def test_lists_of_a_ratings_model_are_scored_on_liked_items(ratings_list_model, train, held_out_ratings):
    table = ratings_list_model.evaluate(held_out_ratings, k=10, quiet=True)
    liked = held_out_ratings.filter(pl.col("rating") > train["rating"].mean())
    expected = cuvee.evaluate_recommendations(ratings_list_model.recommend(), liked, train=train)
    assert table["ndcg"][-1] == pytest.approx(expected["ndcg"][0])
    assert {"popularity", "recent popularity"} <= set(table["predictor"])


def test_backtest_equals_fitting_before_each_window(shop_log):
    options = {"predictors": [cuvee.UpNext()], "quiet": True}
    table = cuvee.backtest(shop_log, window="3d", window_count=2, k=5, **options)
    assert table["method"].to_list() == ["popularity", "recent popularity", "model"] * 2
    end = shop_log["time"].max()
    assert table["end"].unique().sort().to_list() == [end - timedelta(days=3), end]
    for row in table.filter(method="model").iter_rows(named=True):
        assert row["end"] - row["start"] == timedelta(days=3)
        model = cuvee.fit(shop_log.filter(pl.col("time") <= row["start"]), **options)
        test = shop_log.filter(pl.col("time").is_between(row["start"], row["end"], "right"))
        expected = model.evaluate(test, k=5, quiet=True).row(-1, named=True)
        assert (row["users"], row["ndcg"]) == (expected["users"], pytest.approx(expected["ndcg"], abs=2e-3))


def test_backtest_needs_times_that_precede_the_first_window(shop_log):
    with pytest.raises(cuvee.DataError, match="column of timestamps"):
        cuvee.backtest(shop_log.drop("time"), quiet=True)
    with pytest.raises(cuvee.DataError, match="before the first row"):
        cuvee.backtest(shop_log, window="30d", quiet=True)
