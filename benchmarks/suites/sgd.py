"""cuvee's SGD solver against LIBMF and LightFM: the time of an epoch, and the accuracy and time of a tuned fit."""

import shutil
from functools import partial
from typing import Any

from benchmarks.competitors import sgd
from benchmarks.competitors.ratings import select_ratings
from benchmarks.definitions import Benchmark, Competitor, Data, GeneratedData, Search
from benchmarks.metrics import compute_auc, compute_negative_rmse, omit_metrics
from benchmarks.splits import binarize_ratings, split_randomly

_LIBMF_PACKAGES = [("LIBMF", sgd.run_libmf, "libmf")]
if shutil.which("Rscript"):
    _LIBMF_PACKAGES.append(("LIBMF, recosystem", sgd.run_recosystem, "numpy"))
_LIBMF_GRIDS = {
    "regularization": (0.02, 0.03, 0.045, 0.06, 0.09, 0.13, 0.18, 0.25, 0.35),
    "epochs": (7, 10, 14, 20, 28),
    "rank": (32, 64, 128),
}
_LIGHTFM_GRIDS = {"epochs": (2, 4, 6, 10, 16, 24), "no_components": (16, 32, 64), "regularization": (0, 1e-6, 1e-5)}


def _prepare_likes(data: Data) -> Data:
    return binarize_ratings(data._replace(train=data.train.drop("time"), test=data.test.drop("time")))


def _score_likes(data: Data, scores: Any) -> dict[str, float]:
    return {"AUC": compute_auc(data, scores)}


_EPOCH = [
    Competitor("cuvee", partial(sgd.measure_epoch, run=sgd.run_cuvee, rank=64)),
    *(
        Competitor(name, partial(sgd.measure_epoch, run=run, rank=64, regularization=0.05), module)
        for name, run, module in _LIBMF_PACKAGES
    ),
]
_LIBMF_SEARCH = Search(_LIBMF_GRIDS, split_randomly, compute_negative_rmse)
_TUNED = [
    Competitor("cuvee", sgd.run_cuvee),
    *(Competitor(name, run, module, search=_LIBMF_SEARCH) for name, run, module in _LIBMF_PACKAGES),
]
_LIKES = [
    Competitor("cuvee", sgd.run_cuvee),
    Competitor("LightFM", sgd.run_lightfm, "lightfm", search=Search(_LIGHTFM_GRIDS, split_randomly, compute_auc)),
]
_EPOCH_DESCRIPTION = "Each fit has 12 epochs at rank 64, on IDs alone."
BENCHMARKS = [
    *(
        Benchmark(data, _EPOCH, omit_metrics, select_ratings, description=_EPOCH_DESCRIPTION)
        for data in (
            GeneratedData("ratings", 11_111_111, 70_000, 10_000),
            GeneratedData("giant-user", 10**6, 3571, 2500),
        )
    ),
    *(Benchmark(name, _TUNED, prepare=select_ratings, description="IDs alone.") for name in ("ml-1m", "jester")),
    Benchmark("ml-1m", _LIKES, _score_likes, _prepare_likes, "likes", "IDs and features. The target is rating >= 4."),
]
