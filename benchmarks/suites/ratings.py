"""Rating prediction against cmfrec, LightGBM, CatBoost, Surprise and myFM. Queries have no times unless noted."""

from functools import partial
from typing import Any

from benchmarks.competitors import boosting, ratings
from benchmarks.competitors.myfm import run_myfm
from benchmarks.definitions import Benchmark, Competitor, Search
from benchmarks.metrics import compute_negative_rmse
from benchmarks.splits import split_randomly

_IDS_ONLY, _QUERY_TIMES = "no features or times", "the queries have their times"


def _build_factorization() -> Any:
    from cuvee import Factorization

    return Factorization()


def _build_item_neighbors() -> Any:
    from cuvee import Neighbours

    return Neighbours("item")


def _define_search(**grids: tuple[Any, ...]) -> Search:
    return Search(grids, split_randomly, compute_negative_rmse)


def _define_cuvee(name: str, note: str = "", **options: Any) -> Competitor:
    convert = ratings.select_ratings if note == _IDS_ONLY else None
    return Competitor(name, partial(ratings.run_cuvee, **options), convert=convert, note=note)


def _define_myfm(rank: int) -> list[Competitor]:
    variants = {
        "IDs": ({}, _IDS_ONLY),
        "features": ({"has_features": True}, "no times"),
        "query times": ({"has_features": True, "has_times": True}, "the queries have their days"),
        "ordered probit": (
            {"has_features": True, "has_times": True, "is_ordinal": True},
            "the queries have their days",
        ),
    }
    return [
        Competitor(f"myFM, {name}", partial(run_myfm, rank=rank, **options), "myfm", note=f"{note}; not tuned")
        for name, (options, note) in variants.items()
    ]


_CUVEE = [_define_cuvee("cuvee"), _define_cuvee("cuvee, quick", effort="quick")]
_CUVEE_VARIANTS = [
    _define_cuvee("cuvee, query times", _QUERY_TIMES, has_query_times=True),
    _define_cuvee("cuvee, best", effort="best"),
    _define_cuvee("cuvee, IDs", _IDS_ONLY),
    _define_cuvee("cuvee, factorization", build_predictor=_build_factorization),
    _define_cuvee("cuvee, item neighbors", _IDS_ONLY, build_predictor=_build_item_neighbors),
]
_LIBRARIES_WITH_FEATURES = [
    Competitor(
        "cmfrec",
        ratings.run_cmfrec,
        "cmfrec",
        convert=ratings.convert_for_cmfrec,
        search=_define_search(
            lambda_=(3.0, 6.0, 10.0, 15.0, 25.0, 40.0, 70.0),
            feature_weight=(0.1, 0.3, 1, 3, 10, 30),
            w_implicit=(0.1, 0.25, 0.5, 1.0, 2.0),
            k=(10, 20, 40, 80, 160),
        ),
        note="no times",
    ),
    Competitor(
        "LightGBM",
        boosting.run_lightgbm,
        "lightgbm",
        convert=boosting.convert_for_boosting,
        search=_define_search(
            has_categorical_ids=(False, True),
            tree_count=(50, 100, 200, 400, 800),
            num_leaves=(7, 15, 31, 63, 127, 255, 511),
            learning_rate=(0.025, 0.05, 0.1),
        ),
        note="no times",
    ),
    Competitor(
        "CatBoost",
        boosting.run_catboost,
        "catboost",
        convert=boosting.convert_for_boosting,
        search=_define_search(iterations=(125, 250, 500, 1000), depth=(4, 6, 8, 10), learning_rate=(0.05, 0.1, 0.2)),
        note="no times",
    ),
]
_SURPRISE = [
    Competitor(
        "Surprise SVD",
        partial(ratings.run_surprise, algorithm="SVD", random_state=0),
        "surprise",
        search=_define_search(
            reg_all=(0.01, 0.02, 0.05, 0.1, 0.2), n_epochs=(20, 40, 80), n_factors=(25, 50, 100, 200)
        ),
        note=_IDS_ONLY,
    ),
    Competitor(
        "Surprise KNNBaseline",
        partial(ratings.run_surprise, algorithm="KNNBaseline", **ratings.SURPRISE_KNN_SETTINGS),
        "surprise",
        search=_define_search(k=(10, 20, 40, 80, 160)),
        note=_IDS_ONLY,
    ),
]
_MOVIELENS = [*_CUVEE, *_CUVEE_VARIANTS, *_LIBRARIES_WITH_FEATURES, *_SURPRISE]
_DESCRIPTION = "Unless noted, a competitor is fitted on every column and feature table, and the queries have no times."
BENCHMARKS = [
    Benchmark("ml-100k", [*_MOVIELENS, *_define_myfm(rank=10)], description=_DESCRIPTION),
    Benchmark("ml-1m", [*_MOVIELENS, *_define_myfm(rank=32)], description=_DESCRIPTION),
    Benchmark("goodbooks-10k", [*_CUVEE, *_LIBRARIES_WITH_FEATURES], description="This data set has no times."),
]
