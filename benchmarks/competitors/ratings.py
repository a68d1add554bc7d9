"""Rating predictions from cuvee, Surprise and cmfrec."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.competitors.features import encode_feature_blocks
from benchmarks.definitions import Clock, Data

SURPRISE_KNN_SETTINGS = {"sim_options": {"name": "pearson_baseline", "user_based": False}, "verbose": False}


def select_ratings(data: Data) -> Data:
    """Return only the IDs and the ratings."""
    return data.select_columns("user", "item", "rating")


def run_cuvee(
    data: Data,
    clock: Clock,
    has_query_times: bool = False,
    build_predictor: Callable[[], Any] | None = None,
    **options: Any,
) -> np.ndarray:
    """Fit on every column, with the single predictor of `build_predictor` if it is given, and predict the test rows."""
    from cuvee import fit

    queries = data.test.drop("rating") if has_query_times else data.test.drop("rating", "time", strict=False)
    if build_predictor:
        options["predictors"] = [build_predictor()]
    with clock("fit"):
        model = fit(data.train, users=data.users, items=data.items, quiet=True, **options)
    with clock("predict"):
        return model.predict(queries, quiet=True)["prediction"].to_numpy()


def run_surprise(data: Data, clock: Clock, algorithm: str, **settings: Any) -> list[float]:
    import surprise

    data = select_ratings(data)
    reader = surprise.Reader(rating_scale=(data.train["rating"].min(), data.train["rating"].max()))
    training_set = surprise.Dataset(reader).construct_trainset([(*row, None) for row in data.train.rows()])
    test_rows = data.test.rows()
    with clock("fit"):
        model = getattr(surprise, algorithm)(**settings).fit(training_set)
    with clock("predict"):
        return [prediction.est for prediction in model.test(test_rows)]


class CmfrecInput(NamedTuple):
    ratings: sparse.coo_matrix
    user_features: np.ndarray | None
    item_features: np.ndarray | None
    test_users: np.ndarray
    test_items: np.ndarray


def convert_for_cmfrec(data: Data) -> CmfrecInput:
    users, items = data.encode_ids("user"), data.encode_ids("item")
    values = data.train["rating"].to_numpy().astype(np.float32)
    ratings = sparse.coo_matrix((values, (users.train, items.train)), (len(users.ids), len(items.ids)))
    feature_blocks = encode_feature_blocks(data.users, users.ids), encode_feature_blocks(data.items, items.ids)
    features = (sparse.hstack(blocks, dtype=np.float32).toarray() if blocks else None for blocks in feature_blocks)
    return CmfrecInput(ratings, *features, users.test, items.test)


def run_cmfrec(inputs: CmfrecInput, clock: Clock, feature_weight: float = 1, **settings: Any) -> np.ndarray:
    """Run cmfrec with the feature tables and with its implicit-feedback features."""
    from cmfrec import CMF

    weights = {"w_user": float(feature_weight), "w_item": float(feature_weight)}
    model = CMF(add_implicit_features=True, precompute_for_predictions=False, verbose=False, **weights, **settings)
    with clock("fit"):
        model.fit(inputs.ratings, U=inputs.user_features, I=inputs.item_features)
    with clock("predict"):
        return np.nan_to_num(model.predict(inputs.test_users, inputs.test_items), nan=model.glob_mean_)
