"""Predictions, intervals and explanations, through the public methods."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from conftest import compute_rmse, create_fast_predictors
from numpy.testing import assert_allclose

import cuvee

RESULT_COLUMNS = ["prediction", "std", "lower", "upper", "basis"]


def fit_model(rows, **options):
    return cuvee.fit(rows, **{"predictors": create_fast_predictors(), "chunks": 2, "quiet": True} | options)


@pytest.mark.parametrize("level", [0.5, 0.8, 0.95])
@pytest.mark.parametrize("dropped_columns", [[], ["time"]])
def test_intervals_have_the_requested_coverage(model, held_out_ratings, level, dropped_columns):
    result = model.predict(held_out_ratings.drop(dropped_columns), level=level)
    assert result["prediction"].is_between(result["lower"], result["upper"]).all()
    assert result["rating"].is_between(result["lower"], result["upper"]).mean() == pytest.approx(level, abs=0.035)
    assert compute_rmse((result["rating"] - result["prediction"]) / result["std"], 0) == pytest.approx(1, abs=0.07)


def test_probabilities_sum_to_one_and_have_the_predictions_mean(model, held_out_ratings):
    result = model.predict(held_out_ratings, probabilities=True)
    probabilities = result.select(f"p({stars})" for stars in range(1, 6)).to_numpy()
    assert probabilities.min() >= 0
    assert_allclose(probabilities.sum(axis=1), 1, atol=1e-9)
    assert_allclose(probabilities @ np.arange(1, 6), result["prediction"], atol=0.01)
    assert_allclose(
        probabilities.mean(axis=0), np.bincount(held_out_ratings["rating"])[1:] / len(held_out_ratings), atol=0.025
    )


def test_large_levels_each_have_their_own_column(train):
    rows = train.head(500).with_columns(rating=pl.col("rating").cast(int) + 1_000_000)
    result = fit_model(rows, predictors=[cuvee.Baseline()]).predict(rows.head(2), probabilities=True)
    assert result.columns[-5:] == [f"p({1_000_000 + stars})" for stars in range(1, 6)]


def test_a_prediction_does_not_depend_on_its_batch(model, held_out_ratings):
    batch_result = model.predict(held_out_ratings)
    for rows in ([3], [9, 2, 9], []):
        assert_allclose(
            model.predict(held_out_ratings[rows])[RESULT_COLUMNS[:4]], batch_result[rows][RESULT_COLUMNS[:4]], atol=1e-3
        )


def test_a_saved_model_gives_the_same_results(model, model_file, held_out_ratings):
    loaded = cuvee.load(model_file)
    assert loaded.predict(held_out_ratings, probabilities=True).equals(
        model.predict(held_out_ratings, probabilities=True)
    )
    assert loaded.explain(held_out_ratings.head()).equals(model.explain(held_out_ratings.head()))


def test_contributions_sum_to_the_prediction_and_show_only_the_users_own_ratings(model, train, held_out_ratings):
    queries = pl.concat([held_out_ratings.head(40), held_out_ratings.head(1).with_columns(user=pl.lit(-1, pl.Int32))])
    explanation = model.explain(queries, because=2)
    totals = explanation.group_by("row", maintain_order=True).agg(pl.col("contribution").sum())
    assert_allclose(totals["contribution"], model.predict(queries)["prediction"], atol=1e-6)
    assert_allclose(*explanation.drop_nulls("weight").select(pl.col("weight") * pl.col("estimate"), "contribution"))
    ratings = explanation.filter(part="own rating").select(
        "user", "row", item="rated_item", rating=pl.col("rating").cast(pl.Int8)
    )
    assert len(ratings) > 40 and ratings["row"].value_counts()["count"].max() == 2
    assert ratings.join(train, on=["user", "item", "rating"], how="anti").is_empty()
    assert model.explain(queries.clear()).columns == explanation.columns


def test_id_columns_may_be_named_like_an_explanations_own(train):
    rows = train.head(500).rename({"user": "row", "item": "part"})
    explanation = fit_model(rows, user="row", item="part", predictors=[cuvee.Neighbours()]).explain(rows.head(1))
    assert explanation.select("row", "row ID", "part ID").row(0) == (0, *rows.row(0)[:2])


def test_basis_reports_what_was_known(model, generated_ratings, train):
    user, item = train.row(0)[:2]
    queries = pl.DataFrame({"user": [user, user, -1, -1, user, -1], "item": [item, -1, item, -1, -2, -2]})
    result = model.predict(queries, items=generated_ratings.items.head(1).with_columns(item=-2))
    expected = ["both IDs", "user ID only", "item ID only", "nothing", "user ID and item features", "features only"]
    assert result["basis"].to_list() == expected
    assert result["prediction"][3] == pytest.approx(train["rating"].mean(), abs=0.4)
    assert result["prediction"][4] != result["prediction"][1]


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (20, -1e4)])
def test_a_change_of_unit_changes_nothing(train, held_out_ratings, unit, offset):
    def predict_in_unit(unit, offset):
        rows = train.head(3000).with_columns(rating=pl.col("rating").cast(float) * unit + offset)
        result = fit_model(rows, combiner="weighted", chunks=1).predict(held_out_ratings.head(700))
        return (result["prediction", "lower", "upper"].to_numpy() - offset) / unit

    assert compute_rmse(predict_in_unit(unit, offset), predict_in_unit(1, 0)) < 0.04


def test_continuous_ratings_are_predicted_without_level_probabilities(train, held_out_ratings):
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, len(train))
    model = fit_model(train.with_columns(rating=pl.col("rating") + jitter))
    assert (
        compute_rmse(model.predict(held_out_ratings)["prediction"], held_out_ratings["rating"])
        < 0.87 * held_out_ratings["rating"].std()
    )
    with pytest.raises(cuvee.SettingError, match="levels"):
        model.predict(held_out_ratings, probabilities=True)


def test_rows_with_low_weights_have_little_influence(train, held_out_ratings):
    is_noise = pl.int_range(pl.len()) % 3 == 0
    rows = train.with_columns(
        rating=pl.when(is_noise).then(1).otherwise("rating"), w=pl.when(is_noise).then(1e-3).otherwise(1)
    )
    result = fit_model(rows, weight="w").predict(held_out_ratings)
    assert result["prediction"].mean() == pytest.approx(
        held_out_ratings["rating"].mean(), abs=0.1
    )  # unweighted: 0.8 lower
    assert compute_rmse(result["prediction"], result["rating"]) < 0.87 * held_out_ratings["rating"].std()
    assert result["rating"].is_between(result["lower"], result["upper"]).mean() == pytest.approx(0.8, abs=0.05)


@pytest.fixture(scope="module")
def clicks():
    return cuvee.split(cuvee.generate_clicks(24_000, users=300, items=100).rows, share=0.3)


def test_clicks_give_calibrated_probabilities(clicks):
    model = fit_model(clicks[0], predictors=create_fast_predictors(24), chunks=3)
    result = model.predict(clicks[1]).sort("prediction")
    probabilities, clicked = (
        np.array([part.mean() for part in np.array_split(result[name].to_numpy(), 5)])
        for name in ("prediction", "click")
    )
    assert_allclose(probabilities, clicked, atol=0.05)
    assert probabilities[-1] > 3 * probabilities[0]
    assert model.evaluate(clicks[1], quiet=True)["auc"][-1] > 0.68
    log_odds = model.explain(result.head(1))["contribution"].sum()
    assert 1 / (1 + np.exp(-log_odds)) == pytest.approx(result["prediction"][0], abs=1e-5)


@pytest.mark.parametrize("is_single_predictor", [False, True])
def test_weights_undo_the_sampling_of_non_clicks(clicks, is_single_predictor):
    sampled = clicks[0].filter((pl.col("click") == 1) | (pl.int_range(pl.len()).shuffle(0) % 4 == 0))
    model = fit_model(
        sampled.with_columns(w=4 - 3 * pl.col("click")),
        weight="w",
        predictors=create_fast_predictors(24)[: 1 if is_single_predictor else 4],
    )
    assert model.predict(clicks[1])["prediction"].mean() == pytest.approx(clicks[1]["click"].mean(), abs=0.07)


class ItemMeans:
    def fit(self, data, seed):
        means = (np.bincount(data.codes[1], data.target, data.sizes[1]) + 3) / (data.counts[1] + 1)
        return self.Fitted(means=means)

    class Fitted:
        def __init__(self, means):
            self.means = means

        def estimate(self, queries):
            return cuvee.Estimates({"custom": self.means[queries.codes[1]]})


@cuvee.storable("test item means")
class StorableItemMeans(ItemMeans):
    @cuvee.storable("test fitted item means")
    class Fitted:
        means: np.ndarray
        estimate = ItemMeans.Fitted.estimate


def test_a_custom_predictor_is_blended_and_saved_only_if_storable(train, held_out_ratings, tmp_path):
    plain, storable = (fit_model(train, predictors=[cuvee.Sittings(), cls()]) for cls in (ItemMeans, StorableItemMeans))
    assert "custom" in plain.evaluate(held_out_ratings)["predictor"]
    with pytest.raises(cuvee.ModelFileError, match=r"ItemMeans.*cuvee\.storable"):
        plain.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    storable.save(tmp_path / "model")
    assert cuvee.load(tmp_path / "model").predict(held_out_ratings).equals(plain.predict(held_out_ratings))


def test_one_model_serves_many_threads(model, model_file, held_out_ratings):
    loaded, batches = cuvee.load(model_file), [held_out_ratings[start::16] for start in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert all(
            map(pl.DataFrame.equals, pool.map(loaded.predict, batches), map(model.predict, batches), strict=True)
        )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
def test_a_model_works_after_a_fork(model, train):
    queries = pl.concat([train, train])  # several batches, so that the parent has started its threads
    expected = model.predict(queries)["prediction"].to_numpy()

    def assert_same_predictions():
        assert np.array_equal(model.predict(queries)["prediction"].to_numpy(), expected)

    child = multiprocessing.get_context("fork").Process(target=assert_same_predictions)
    child.start()
    child.join(15)
    child.kill()
    assert child.exitcode == 0


def test_an_outlier_among_stars_raises_but_a_long_tail_does_not():
    rows = {"user": np.arange(400) // 20, "item": np.arange(400) % 20}
    stars = np.arange(400) % 5 + 1.0
    stars[7] = 99
    with pytest.raises(cuvee.DataError, match="99"):
        cuvee.fit(rows | {"rating": stars}, predictors=[cuvee.Baseline()])
    prices = np.exp(np.random.default_rng(0).normal(0, 3, 400))
    assert len(cuvee.fit(rows | {"rating": prices}, predictors=[cuvee.Baseline()]).data) == 400


def test_a_fit_raises_if_memory_is_insufficient(generated_ratings, monkeypatch):
    monkeypatch.setattr("cuvee.utils.memory.get_available_memory", lambda: 2**24)
    with pytest.raises(cuvee.CuveeError, match=r"512 needs about .* of memory"):
        cuvee.fit(generated_ratings.rows, predictors=[cuvee.Factorization(rank=512)])


@pytest.mark.parametrize("name", ["model", "shop_model"])
def test_a_short_explanation_has_a_row_for_each_predictor(request, name):
    model = request.getfixturevalue(name)
    queries = model.recommend(k=1).head(3).select("user", "item")
    short, full = model.explain(queries, short=True), model.explain(queries)
    assert short.filter(row=0)["part"].to_list() == [
        *(type(one).__name__ for one in model.ensemble.settings),
        "constant",
    ]
    totals = [table.group_by("row", maintain_order=True).agg(pl.sum("contribution")) for table in (short, full)]
    assert_allclose(*totals, atol=1e-6)


def test_the_weights_of_one_history_do_not_affect_another_user(train):
    rows = train.head(3000).with_columns(weight=2.0)
    model = fit_model(rows, predictors=create_fast_predictors(4), chunks=1)
    history = rows.filter(pl.col("user").is_in(rows["user"][:20].implode()))
    queries = history.head(1).select("user").join(pl.DataFrame({"item": range(1, 30)}), how="cross")
    scaled = history.with_columns(weight=pl.when(pl.col("user") == history["user"][0]).then(2.0).otherwise(500.0))
    assert_allclose(*(model.predict(queries, history=rows)["prediction"] for rows in (history, scaled)), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, rows: model.predict(rows, level=80), "level must"),
        (lambda model, rows: model.predict(rows.with_columns(std=1)), "column 'std'"),
        (lambda model, rows: model.predict(rows.drop("item")), "item"),
        (lambda model, rows: model.predict(rows, history=rows.head(2).drop("user")), "has several users"),
        (lambda model, rows: model.evaluate(rows, by="day"), "by must"),
        (lambda model, rows: model.evaluate(rows.drop("rating")), "rating"),
        (lambda model, rows: model.explain(rows, because=-1), "because must"),
        (lambda model, rows: model.explain(rows, because=1.5), "because must"),
        (lambda model, rows: model.vectors("day"), "mode must"),
        (lambda model, rows: fit_model(rows, effort="hard"), "effort must"),
        (lambda model, rows: fit_model(rows, chunks=1.5), "chunks must"),
        (lambda model, rows: fit_model(rows, predictors=[cuvee.Baseline]), "predictors must"),
        (lambda model, rows: fit_model(rows, partitions=2), "needs a cluster"),
    ],
)
def test_invalid_arguments_raise(model, held_out_ratings, call, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        call(model, held_out_ratings)
