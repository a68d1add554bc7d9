"""Clicks and ratings with many fields: three public sets, and generated impressions."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData
from benchmarks.metrics import omit_metrics

_ALL_FIELDS = {"user": False, "item": False, "context": True}
_VALIDATION_FRACTION = 0.05


def _run_cuvee(data: Data, clock: Clock, **options: Any) -> Any:
    from cuvee import fit

    with clock("fit"):
        model = fit(data.train, quiet=True, **options)
    with clock("predict"):
        return model.predict(data.test)["prediction"].to_numpy()


def _run_catboost(data: Data, clock: Clock) -> Any:
    """Run CatBoost with its default settings, on fields that are all categorical."""
    from catboost import CatBoostClassifier

    train, test = (table.drop("label").to_numpy() for table in (data.train, data.test))
    model = CatBoostClassifier(verbose=0, allow_writing_files=False)
    with clock("fit"):
        model.fit(train, data.train["label"].to_numpy(), cat_features=list(range(train.shape[1])))
    with clock("predict"):
        return model.predict_proba(test)[:, 1]


def _run_lightgbm(data: Data, clock: Clock) -> Any:
    """Run LightGBM with native categorical splits and early stopping."""
    import lightgbm

    table = pl.concat([data.train, data.test]).drop("label")
    categorical = [index for index, dtype in enumerate(table.dtypes) if not dtype.is_numeric()]
    features = table.with_columns(pl.nth(categorical).cast(pl.String).rank("dense")).cast(pl.Float32).to_numpy()
    labels, split = data.train["label"].to_numpy(), int((1 - _VALIDATION_FRACTION) * len(data.train))
    settings = {"objective": "binary", "num_leaves": 63, "early_stopping_rounds": 20, "verbose": -1}
    with clock("fit"):
        train = lightgbm.Dataset(features[:split], labels[:split], categorical_feature=categorical)
        validation = train.create_valid(features[split : len(labels)], labels[split:])
        model = lightgbm.train(settings, train, 1000, [validation])
    with clock("predict"):
        return model.predict(features[len(labels) :])


def _score_clicks(data: Data, predictions: Any) -> dict[str, float]:
    from sklearn.metrics import log_loss, roc_auc_score

    labels, probabilities = data.test["label"].to_numpy(), np.asarray(predictions, float)
    return {"AUC": float(roc_auc_score(labels, probabilities)), "log loss": float(log_loss(labels, probabilities))}


_CUVEE = Competitor("cuvee", partial(_run_cuvee, **_ALL_FIELDS))
_LIGHTGBM = Competitor("LightGBM", _run_lightgbm, "lightgbm")
BENCHMARKS = [
    Benchmark("employee-access", [_CUVEE, Competitor("CatBoost", _run_catboost, "catboost"), _LIGHTGBM], _score_clicks),
    Benchmark(
        "movielens-tag-x1", [Competitor("cuvee", partial(_run_cuvee, context=["tag"])), _LIGHTGBM], _score_clicks
    ),
    Benchmark("depaulmovie", [Competitor("cuvee", partial(_run_cuvee, context=["when", "where", "companion"]))]),
    *(
        Benchmark(GeneratedData("impressions", row_count, 200_000, 1_000_000), [_CUVEE, _LIGHTGBM], omit_metrics)
        for row_count in (1_000_000, 20_000_000)
    ),
]
