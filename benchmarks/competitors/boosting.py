"""Rating predictions from LightGBM and CatBoost, on IDs, feature tables and out-of-fold mean ratings."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks.competitors.features import align_features, encode_indicators
from benchmarks.definitions import Clock, Data, EncodedIds

_ID_COLUMNS = ["user", "item"]
_FOLD_COUNT, _PRIOR_COUNT = 5, 5
_MAX_INDICATORS_PER_COLUMN = 25


class BoostingInput(NamedTuple):
    """Tables of features as pandas data frames, and the training ratings."""

    train: Any
    test: Any
    ratings: np.ndarray


def compute_mean_ratings(codes: EncodedIds, ratings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each training and test row's shrunk mean rating of its entity. A training row's excludes its own fold."""

    def compute_means(row_mask: np.ndarray | slice) -> np.ndarray:
        sums = np.bincount(codes.train[row_mask], ratings[row_mask], len(codes.ids))
        counts = np.bincount(codes.train[row_mask], minlength=len(codes.ids))
        return (sums + _PRIOR_COUNT * ratings[row_mask].mean()) / (counts + _PRIOR_COUNT)

    folds = np.random.default_rng(1).integers(_FOLD_COUNT, size=len(ratings))
    fold_means = np.stack([compute_means(folds != fold) for fold in range(_FOLD_COUNT)])
    return fold_means[folds, codes.train], compute_means(slice(None))[codes.test]


def _build_entity_table(codes: EncodedIds, feature_table: pl.DataFrame | None) -> pl.DataFrame:
    """Return each entity's code, row count, numeric features, and indicators of its most frequent feature values."""
    mode, entity_count = codes.ids.name, len(codes.ids)
    columns = {mode: np.arange(entity_count), f"{mode}_count": np.bincount(codes.train, minlength=entity_count)}
    for column in align_features(feature_table, codes.ids):
        if column.dtype.is_numeric():
            columns[f"{mode}_{column.name}"] = column.cast(pl.Float32)
            continue
        indicators = encode_indicators(column)
        for index in np.argsort(-indicators.getnnz(axis=0), kind="stable")[:_MAX_INDICATORS_PER_COLUMN]:
            columns[f"{mode}_{column.name}_{index}"] = (indicators[:, index].toarray().ravel() > 0).astype(np.int8)
    return pl.DataFrame(columns)


def convert_for_boosting(data: Data) -> BoostingInput:
    ratings, training_columns, test_columns = data.train["rating"].to_numpy().astype(np.float64), [], []
    for mode, feature_table in (("user", data.users), ("item", data.items)):
        codes = data.encode_ids(mode)
        entities = _build_entity_table(codes, feature_table)
        training_means, test_means = compute_mean_ratings(codes, ratings)
        training_columns += [*entities[codes.train], pl.Series(f"{mode}_mean", training_means)]
        test_columns += [*entities[codes.test], pl.Series(f"{mode}_mean", test_means)]
    return BoostingInput(pl.DataFrame(training_columns).to_pandas(), pl.DataFrame(test_columns).to_pandas(), ratings)


def run_lightgbm(
    inputs: BoostingInput, clock: Clock, tree_count: int, has_categorical_ids: bool, **settings: Any
) -> np.ndarray:
    import lightgbm

    with clock("fit"):
        categorical = _ID_COLUMNS if has_categorical_ids else []
        training_set = lightgbm.Dataset(inputs.train, inputs.ratings, categorical_feature=categorical)
        model = lightgbm.train({"objective": "regression", "verbose": -1, **settings}, training_set, tree_count)
    with clock("predict"):
        return model.predict(inputs.test)


def run_catboost(inputs: BoostingInput, clock: Clock, **settings: Any) -> np.ndarray:
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(verbose=0, allow_writing_files=False, **settings)
    with clock("fit"):
        model.fit(inputs.train, inputs.ratings, cat_features=_ID_COLUMNS)
    with clock("predict"):
        return model.predict(inputs.test)
