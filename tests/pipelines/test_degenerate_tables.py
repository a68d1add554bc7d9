"""Tables at the edge of what can be learned from still fit and give finite predictions, without a warning."""

import numpy as np
import polars as pl
import pytest
from conftest import create_fast_predictors

import cuvee
from cuvee.blending.combiners import list_combiner_names
from cuvee.training import model_selection

pytestmark = pytest.mark.filterwarnings("error")

INDEX = np.arange(240)
STARS = np.random.default_rng(0).integers(1, 6, len(INDEX))


def build_table(user, item, rating, **columns):
    return pl.DataFrame({"user": user, "item": item, "rating": rating, **columns})


TABLES = {
    "one row": build_table([1], [1], [4]),
    "one user": build_table(INDEX * 0, INDEX, STARS, time=1e9 + INDEX),
    "one item": build_table(INDEX, INDEX * 0, STARS),
    "all ratings equal": build_table(INDEX // 12, INDEX % 12, INDEX * 0 + 3, time=1e9 + 0 * INDEX),
    "a user whose only rating is 0": build_table([*INDEX // 12, 99], [*INDEX % 12, 0], [*STARS, 0]),
    "one rating each": build_table(INDEX, INDEX[::-1], STARS, time=1e9 + 1e5 * INDEX),
    "one user rated everything": build_table([*INDEX * 0, *INDEX + 1], [*INDEX, *INDEX % 7], [*STARS, *STARS[::-1]]),
    "one click": pl.DataFrame({"user": INDEX // 12, "item": INDEX % 12, "click": (INDEX == 5) * 1}),
}


def assert_valid_predictions(model, rows):
    unknown_rows = rows.head(3).with_columns(
        user=pl.Series([-1, -1, 1][: len(rows)]), item=pl.Series([-1, 1, -1][: len(rows)])
    )
    queries, target = pl.concat([rows, unknown_rows]), rows[:, 2]
    result = model.predict(queries, probabilities=target.name == "rating")
    assert np.isfinite(result.drop(*rows.columns, "basis").to_numpy()).all()
    assert result["prediction"].is_between(target.min(), target.max()).all()
    return result


@pytest.mark.parametrize("effort", ["quick", "best"])
@pytest.mark.parametrize("name", TABLES)
def test_each_effort_gives_finite_results(name, effort, tmp_path):
    rows = TABLES[name]
    model = cuvee.fit(rows, feedback="ratings" if "rating" in rows else None, effort=effort, chunks=1, quiet=True)
    model.save(tmp_path / "model")
    assert assert_valid_predictions(cuvee.load(tmp_path / "model"), rows).equals(assert_valid_predictions(model, rows))
    assert model.explain(rows.head(2))["contribution"].drop_nulls().is_finite().all()
    assert model.recommend([1, -1], quiet=True)["score"].is_finite().all()
    test = rows.head(20).with_columns(item=pl.col("item") + 1000)
    assert all(len(table) for table in model.evaluate_all(test, quiet=True).values())


@pytest.mark.parametrize("name", ["one item", "one rating each", "one click"])
def test_each_combiner_gives_finite_results(name, monkeypatch):
    monkeypatch.setattr(model_selection, "_MIN_SEGMENT_ROWS", 12)  # or tables so small would never reach the combiner
    rows = TABLES[name]
    model = cuvee.fit(rows, predictors=create_fast_predictors(2, ordinal=True), combiner="global", chunks=2, quiet=True)
    assert_valid_predictions(model, rows)
    for combiner in list_combiner_names():
        assert_valid_predictions(model.with_combiner(combiner, quiet=True), rows)


def test_a_feature_index_near_the_limit_needs_few_columns(tmp_path):
    rows = build_table(INDEX // 12, INDEX % 12, STARS)
    (tmp_path / "items.svm").write_text("".join(f"{item} {item % 3 + 1}:1 {2**31 - 2}:{item}\n" for item in range(12)))
    model = cuvee.fit(rows, items=tmp_path / "items.svm", effort="quick", quiet=True)
    assert model.data.modes[1].features.matrix.column_count < 10
    assert_valid_predictions(model, rows)


LOGS = {
    "one user": {"user": INDEX * 0, "item": INDEX % 50, "time": 1e9 + INDEX},
    "one item": {"user": INDEX % 60, "item": INDEX * 0, "time": 1e9 + INDEX},
    "one event each": {"user": INDEX, "item": INDEX % 9, "time": 1e9 + INDEX},
    "one time": {"user": INDEX // 4, "item": INDEX % 23, "time": 1e9 + 0 * INDEX},
    "missing times": {"user": INDEX // 4, "item": INDEX % 23, "time": np.where(INDEX % 3, np.nan, 1e9 + INDEX)},
    "no times": {"user": INDEX // 4, "item": INDEX % 23},
    "every pair": {"user": INDEX // 6, "item": INDEX % 6},
}


@pytest.mark.parametrize("effort", ["quick", "best"])
@pytest.mark.parametrize("name", LOGS)
def test_each_effort_gives_complete_lists_for_a_degenerate_log(name, effort):
    rows = pl.DataFrame(LOGS[name])
    model = cuvee.fit(rows, effort=effort, quiet=True)
    for current in (model, model.update(rows.tail(1).with_columns(user=999), quiet=True)):
        lists = current.recommend([0, -1], k=100, include_seen=True, quiet=True)
        assert len(lists) == 2 * rows["item"].n_unique() and lists["score"].is_finite().all()
        assert set(current.recommend(recent={"item": [0]}, k=100)["item"]) == set(rows["item"]) - {0}
