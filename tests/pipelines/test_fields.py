"""`fit` on tables with context fields: the choice of predictors, and the model's methods on top of them."""

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.data.dataset import Dataset, Mode
from cuvee.pipelines.defaults.fields import adapt_plan_to_fields
from cuvee.training.plan import Plan

FIELD_PREDICTORS = "FieldFactorization", "FieldBoosting"


def generate_log(row_count, seed):
    """Return impressions with categorical, numeric and list fields, and their true click probabilities."""
    rng = np.random.default_rng(seed)
    site, device, user, item = rng.integers(6, size=(4, row_count))
    price, tags = rng.normal(size=row_count), rng.integers(40, size=(row_count, 3))
    log_odds = 2.0 * (site % 2 == device % 2) - 1 + price + 1.5 * (tags == 0).any(axis=1)
    probabilities = 1 / (1 + np.exp(-log_odds))
    columns = {"site": [f"site {code}" for code in site], "device": [f"device {code}" for code in device]}
    columns |= {"price": price, "tags": [[f"tag {code}" for code in row] for row in tags]}
    return pl.DataFrame(
        columns | {"user": user, "item": item, "label": 1 * (rng.random(row_count) < probabilities)}
    ), probabilities


@pytest.mark.parametrize(
    ("context_sizes", "has_ids", "feedback", "row_count", "effort", "expected"),
    [
        ([], True, "clicks", 400_000, "standard", ["Neighbours"]),
        ([9, 9], True, "ratings", 100, "quick", ["Neighbours"]),
        ([9, 9], True, "clicks", 400_000, "standard", ["Neighbours", "FieldBoosting"]),
        ([5000], True, "clicks", 400_000, "standard", [*FIELD_PREDICTORS, "Baseline", "Factorization"]),
        ([9] * 6, True, "ratings", 100, "best", ["Neighbours", *FIELD_PREDICTORS]),
        ([9] * 6, True, "ratings", 400_000, "best", [*FIELD_PREDICTORS, "Baseline"]),
        ([9], False, "clicks", 100, "quick", [*FIELD_PREDICTORS, "GroupMean"]),
    ],
)
def test_plan_follows_the_shape_of_the_table(context_sizes, has_ids, feedback, row_count, effort, expected):
    contexts = (Mode(name="context", size=size) for size in context_sizes)
    modes = *[Mode(name="entity", size=2, has_ids=has_ids)] * 2, *contexts
    codes = (np.ones(row_count, np.int32),) * len(modes)
    data = Dataset(modes=modes, codes=codes, target=np.ones(row_count, np.float32), feedback=feedback)
    plan = adapt_plan_to_fields(data, effort, Plan(predictors=(cuvee.Neighbours(),), combiner=None, fold_count=1))
    assert [type(predictor).__name__ for predictor in plan.predictors] == expected


def test_log_without_ids_is_predicted_explained_saved_and_updated(tmp_path):
    (train, _), (test, probabilities) = generate_log(5000, 0), generate_log(500, 1)
    model = cuvee.fit(train.drop("user", "item"), user=False, item=False, context=True, effort="quick", quiet=True)
    model.save(tmp_path / "fields.cuvee")
    updated = cuvee.load(tmp_path / "fields.cuvee").update(generate_log(300, 2)[0].drop("user", "item"), quiet=True)
    for fitted in (model, updated):
        assert np.abs(fitted.predict(test)["prediction"].to_numpy() - probabilities).mean() < 0.06
    assert model.importance().filter(of="pair")["feature"][0] == "site × device"
    assert not any("activity" in title for title in model.evaluate_all(test))


def test_field_predictors_serve_histories_lists_and_similar_items():
    train, _ = generate_log(2000, 0)
    predictors = [cuvee.FieldFactorization(), cuvee.FieldBoosting()]
    ratings = train.select("user", "item", "site", rating=1.0 * pl.col("user") + pl.col("item") + pl.col("price") / 10)
    model = cuvee.fit(ratings, context=["site"], predictors=predictors, quiet=True)
    history = ratings.filter(user=5).with_columns(user=99)
    predictions = model.predict({"user": [99, 99], "item": [0, 4], "site": ["site 1"] * 2}, history=history)
    np.testing.assert_allclose(predictions["prediction"], [5, 9], atol=0.5)
    assert model.recommend([0], k=2, include_seen=True, rank_by="rating")["item"].to_list() == [5, 4]
    assert len(model.similar([0], k=3)) == 3
