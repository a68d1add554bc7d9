"""Evaluation without test rows: the predictors are fitted again without some of the training rows."""

from dataclasses import replace

import numpy as np

from cuvee.arrays import Mask
from cuvee.data.dataset import USER, Dataset
from cuvee.errors import DataError
from cuvee.models.recommender.state import ModelState, build_choice_events
from cuvee.retrieval.tuning import hash_pairs
from cuvee.training.ensemble import Ensemble
from cuvee.training.out_of_fold import fit_predictors
from cuvee.utils.progress import log_info

_HELD_OUT_FRACTION = 0.1
MAX_TIME_SAMPLE = 1_000_000
"""The number of times that partitions exchange to estimate a quantile."""


def find_latest_rows(data: Dataset, fraction: float) -> Mask:
    """Return which rows are among the latest `fraction` of the rows of all partitions."""
    assert data.time is not None
    return data.time > np.nanquantile(data.communicator.all_sample("times", data.time, MAX_TIME_SAMPLE), 1 - fraction)


def refit_with_holdout(model: ModelState, is_next_event: bool = False) -> tuple[ModelState, Dataset]:
    """Return the model with its predictors fitted on most rows, and the other rows: the latest, if there are times."""
    is_held_out, description = _select_holdout(model.data, is_next_event, model.seed)
    all_any = model.data.communicator.all_any
    if all_any("has no training rows", is_held_out.all()) or not all_any("has held-out rows", is_held_out.any()):
        raise DataError(
            f"The {model.data.total_row_count:,} training rows are too few for a holdout. Pass a test table."
        )
    log_info(f"There are no test rows, so the predictors are fitted again without {description}.")
    train = model.data.select_training_rows(~is_held_out)

    def refit_ensemble(ensemble: Ensemble, data: Dataset) -> Ensemble:
        return replace(ensemble, predictors=fit_predictors(ensemble.settings, data, model.seed))

    choice_ensemble = model.choice_ensemble and refit_ensemble(
        model.choice_ensemble, build_choice_events(train, model.ensemble)
    )
    refitted = replace(
        model, data=train, ensemble=refit_ensemble(model.ensemble, train), choice_ensemble=choice_ensemble
    )
    return refitted, model.data.take(is_held_out)


def _select_holdout(data: Dataset, is_next_event: bool, seed: int) -> tuple[Mask, str]:
    communicator = data.communicator
    if data.time is not None and (is_next_event or communicator.broadcast("is time ordinal", data.is_time_ordinal)):
        return data.find_last_events(), "each user's last event"
    if data.time is not None:
        is_late = find_latest_rows(data, _HELD_OUT_FRACTION)
        is_returning = np.isin(data.codes[USER][is_late], data.codes[USER][~is_late])
        if communicator.all_any("has returning users", is_returning.any()):
            return is_late, "the latest tenth of the rows"
    return hash_pairs(data, seed + 2, round(1 / _HELD_OUT_FRACTION)) == 0, "a random tenth of the pairs"
