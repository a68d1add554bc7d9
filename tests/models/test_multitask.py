"""`fit_tasks` and its model, on planted tasks."""

import numpy as np
import polars as pl
import pytest
from conftest import compute_rmse

import cuvee

QUICK = {"effort": "quick", "quiet": True}


def build_tasks(row_count=900, seed=0):
    """Return tasks whose target rises with `a` if they are even and falls if they are odd. `b` is irrelevant."""
    random = np.random.default_rng(seed)
    task, (a, b, noise) = random.integers(20, size=row_count), random.normal(size=(3, row_count))
    return pl.DataFrame({"task": task, "a": a, "b": b, "target": (1 - 2 * (task % 2)) * a + 0.2 * noise})


@pytest.mark.parametrize("regularizer", ["wishart", "trace", "inverse", "convex"])
def test_kernel_shows_the_relevant_feature_and_the_related_tasks(regularizer):
    model = cuvee.fit_tasks(build_tasks(), regularizer=regularizer, **QUICK)
    assert model.evaluate(build_tasks(seed=1))["rmse"][-1] < 0.26
    features, tasks, weights = model.kernel()
    variances = {name: features[name][row] for row, name in enumerate(features["feature"])}
    assert variances["a"] > 2 * variances["b"] and weights["weight"][0] > 0.8
    assert tasks["0"][2] > 0.9 and tasks["0"][1] < -0.9


def test_cold_start_task_is_predicted_from_its_features():
    task_features = pl.DataFrame({"task": range(22), "slope": ["up", "down"] * 11})
    model = cuvee.fit_tasks(build_tasks(), tasks=task_features.head(21), **QUICK)
    result = model.predict({"task": [0, 20, 21, 99], "a": 1.0, "b": 0.0}, tasks=task_features)
    np.testing.assert_allclose(result["prediction"], [1, 1, -1, 0], atol=0.25)
    assert result["basis"].to_list() == ["task ID", "task features", "task features", "new task"]


def test_convex_combination_weights_the_relevant_kernel():
    table = build_tasks().with_columns(target=(2 * pl.col("a")).sin() + 0.05 * pl.col("target"))
    model = cuvee.fit_tasks(table, regularizer="convex", kernels=["linear:b", "rbf:a"], **QUICK)
    assert dict(model.kernel().weights.rows())["rbf:a"] > 0.9


def test_intervals_are_calibrated_and_results_do_not_depend_on_the_thread_count():
    serial, parallel = (cuvee.fit_tasks(build_tasks(), threads=threads, quiet=True) for threads in (1, 2))
    test = build_tasks(seed=1)
    assert serial.predict(test).equals(parallel.predict(test))
    assert 0.72 < serial.evaluate(test)["coverage"][-1] < 0.88


@pytest.mark.parametrize("seed", range(3))
def test_separable_classification_tasks_have_a_low_log_loss(seed):
    train, test = (
        build_tasks(seed=seed + offset).with_columns(target=(pl.col("a") > 0) ^ (pl.col("task") % 2 == 0))
        for offset in (0, 10)
    )
    assert cuvee.fit_tasks(train, **QUICK).evaluate(test)["log_loss"][-1] < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_log_normal_target_is_predicted_no_worse_than_by_the_task_mean(seed):
    def build_table(row_count, seed):
        noise = np.random.default_rng(seed + 100).normal(size=row_count)
        return build_tasks(row_count, seed).with_columns((pl.col("target") / 2 + 1.2 * noise).exp())

    metrics = cuvee.fit_tasks(build_table(1500, seed), **QUICK).evaluate(build_table(20_000, seed + 10))
    errors = dict(metrics.select("predictor", "rmse").rows())
    assert errors["blend"] < 1.02 * errors["task mean"]


def test_boosting_learns_an_interaction():
    table = build_tasks().with_columns(target=((pl.col("a") > 0.3) & (pl.col("b") > -0.2)).cast(float) * 2)
    model = cuvee.fit_tasks(table, predictors=[cuvee.Boosting()], quiet=True)
    assert compute_rmse(model.predict(table)["prediction"], table["target"]) < 0.2
    with pytest.raises(cuvee.CuveeError, match="learns a kernel"):
        model.kernel()


@pytest.mark.parametrize("row_count", [4, 12])
def test_tiny_table_gives_finite_predictions(row_count):
    table = build_tasks(row_count)
    assert cuvee.fit_tasks(table, quiet=True).predict(table)["prediction"].is_finite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "school"}, "No column 'school'"),
        ({"task": "target"}, "both the task and the target"),
        ({"types": {"a": "ignore", "b": "ignore"}}, "as a feature"),
        ({"regularizer": "lasso"}, "regularizer must be one of 'wishart'"),
        ({"kernels": "rbf:c"}, "'c'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.fit_tasks(build_tasks(), quiet=True, **options)
