"""The evaluation of predictions."""

import numpy as np
import polars as pl
import pytest
from conftest import compute_rmse

import cuvee


def test_evaluate_scores_each_predictor_and_the_blends(model, held_out_ratings):
    table, predicted = model.evaluate(held_out_ratings), model.predict(held_out_ratings)
    rows = table.rows_by_key("predictor", named=True, unique=True)
    assert list(rows) == [*model.blend.names, "global blend", "local blend"]
    blend, baseline = rows["local blend"], rows["user mean"]
    assert blend["rmse"] == pytest.approx(compute_rmse(predicted["prediction"], predicted["rating"]), abs=1e-5)
    is_covered = predicted["rating"].is_between(predicted["lower"], predicted["upper"])
    assert blend["coverage"] == pytest.approx(is_covered.mean())
    assert baseline["difference"] == pytest.approx(baseline["rmse"] - blend["rmse"], abs=1e-5)
    assert 0 < baseline["difference_lower"] < baseline["difference"] < baseline["difference_upper"]


@pytest.mark.parametrize("by", ["user", "item", "situation"])
def test_a_breakdown_partitions_the_rows_and_their_errors(model, held_out_ratings, by):
    table = model.evaluate(held_out_ratings, by=by)
    assert len(table) > 1 and table["rows"].sum() == len(held_out_ratings)
    overall = np.sqrt(np.average(table["rmse"] ** 2, weights=table["rows"]))
    assert overall == pytest.approx(
        compute_rmse(model.predict(held_out_ratings)["prediction"], held_out_ratings["rating"]), abs=1e-5
    )


def test_test_weights_count_like_repeated_rows():
    rows = cuvee.generate_clicks(3000, users=60, items=40).rows.with_columns(weight=4 - 3 * pl.col("click"))
    train, test = cuvee.split(rows, share=0.3)
    model = cuvee.fit(train, predictors=[cuvee.Baseline()], quiet=True)
    predicted = model.predict(test)
    losses = -np.log(np.where(predicted["click"], predicted["prediction"], 1 - predicted["prediction"]))
    expected = np.average(losses, weights=test["weight"])
    assert abs(expected - losses.mean()) > 0.1
    assert model.evaluate(test)["log_loss"][0] == pytest.approx(expected, abs=1e-5)


def test_training_rows_are_left_out_of_the_test_rows(model, generated_ratings, train, held_out_ratings):
    assert model.evaluate(generated_ratings.rows, quiet=True)["rmse"][-1] == pytest.approx(
        model.evaluate(held_out_ratings)["rmse"][-1]
    )
    with pytest.raises(cuvee.DataError, match="are training rows"):
        model.evaluate(train)


def test_the_first_row_is_the_model_without_a_blend(train, held_out_ratings):
    model = cuvee.fit(train, predictors=[cuvee.Baseline()], quiet=True)
    expected = compute_rmse(model.predict(held_out_ratings)["prediction"], held_out_ratings["rating"])
    assert model.evaluate(held_out_ratings)["rmse"][0] == pytest.approx(expected, abs=1e-5)


def test_a_history_is_evaluated_by_its_predictions(model, train, held_out_ratings):
    history, test = (rows.filter(pl.col("user") <= 40) for rows in (train, held_out_ratings))
    expected = compute_rmse(model.predict(test, history=history)["prediction"], test["rating"])
    assert model.evaluate(test, history=history)["rmse"][-1] == pytest.approx(expected)


def test_combiners_are_compared_and_changed_without_a_refit(model, held_out_ratings):
    table, changed = model.compare(["weighted"], held_out_ratings), model.with_combiner("weighted", quiet=True)
    assert table["combiner"].to_list() == ["global", "weighted"] and changed.predictors is model.predictors
    assert table["rmse"][1] == pytest.approx(
        compute_rmse(changed.predict(held_out_ratings)["prediction"], held_out_ratings["rating"]), abs=1e-5
    )
    assert model.compare(["global"])["rmse"][0] == pytest.approx(table["rmse"][0], abs=0.05)
