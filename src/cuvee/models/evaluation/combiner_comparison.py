"""A comparison of combiners on estimates that are already computed."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Floats
from cuvee.blending.combiners import list_combiner_names, resolve_combiner
from cuvee.blending.combiners.base import Combiner
from cuvee.data.io import Source
from cuvee.errors import SettingError
from cuvee.models.evaluation.holdout import refit_with_holdout
from cuvee.models.evaluation.pointwise import PointwiseEvaluation
from cuvee.models.evaluation.top_k import ListEvaluation
from cuvee.models.recommender.recommendation import ListOptions
from cuvee.models.recommender.state import ModelState
from cuvee.training.ensemble import apply_blend
from cuvee.training.model_selection import MIN_GROUP_COUNT
from cuvee.utils.progress import quietly

type CombinerChoices = Sequence[Combiner | str] | Mapping[str, Combiner | str] | None

_FOLD_COUNT = 4
_REFERENCE = "global"


def compare_combiners(model: ModelState, combiners: CombinerChoices, test: Source) -> pl.DataFrame:
    """Return a row of metrics for each of `combiners`, after one for the reference, `global`."""
    requested = list_combiner_names() if combiners is None else [combiners] if isinstance(combiners, str) else combiners
    if not isinstance(requested, Mapping):
        requested = {combiner if isinstance(combiner, str) else repr(combiner): combiner for combiner in requested}
    resolved = {name: resolve_combiner(combiner) for name, combiner in {_REFERENCE: _REFERENCE, **requested}.items()}
    compare = _compare_pointwise if model.data.feedback_type.has_target else _compare_lists
    return pl.DataFrame(compare(model, resolved, test))


def _compare_lists(model: ModelState, combiners: Mapping[str, Combiner], test: Source) -> list[dict[str, Any]]:
    if test is None:
        model, rows = refit_with_holdout(model)
        evaluation = ListEvaluation.from_rows(model, model, rows, ListOptions())
    else:
        evaluation = ListEvaluation.from_test(model, model, test, ListOptions())
    blends, seconds = {}, {}
    for name, combiner in combiners.items():
        start_time = perf_counter()
        with quietly():
            blends[name] = model.ensemble.with_combiner(combiner, model.seed).blend
        seconds[name] = perf_counter() - start_time
    results = evaluation.score_methods({}, blends)
    return [{"combiner": name, **metrics, "seconds": seconds[name]} for name, metrics in results.items()]


def _compare_pointwise(model: ModelState, combiners: Mapping[str, Combiner], test: Source) -> list[dict[str, Any]]:
    if test is None:
        evaluation = PointwiseEvaluation.from_out_of_fold(model)
        if len(evaluation.table) < 2 * MIN_GROUP_COUNT:
            raise SettingError(
                f"The {len(evaluation.table)} held-out rows are too few to cross-validate. Pass a test table."
            )
        folds = np.unique_inverse(evaluation.table.groups).inverse_indices % _FOLD_COUNT
        splits = [(evaluation.table.take(folds != fold), folds == fold) for fold in range(_FOLD_COUNT)]
    else:
        evaluation = PointwiseEvaluation.from_test(model, test)
        splits = [(model.ensemble.require_out_of_fold(), np.ones(len(evaluation.table), np.bool_))]

    results = []
    predictions: dict[str, Floats] = {}
    for name, combiner in combiners.items():
        predictions[name], start_time = np.empty(len(evaluation.table), np.float32), perf_counter()
        for train, is_validation in splits:
            with quietly():
                blend = model.ensemble.with_combiner(combiner, model.seed, train).blend
            predictions[name][is_validation] = apply_blend(blend, evaluation.table.take(is_validation)).prediction
        seconds = perf_counter() - start_time
        metrics = evaluation.compare_predictions(predictions[name], predictions[_REFERENCE])
        results.append({"combiner": name, **metrics, "seconds": seconds})
    return results
