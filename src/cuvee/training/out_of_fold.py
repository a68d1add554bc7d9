"""Fitting predictors without a fold, and recording their estimates for it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cuvee.arrays import as_codes
from cuvee.blending.out_of_fold import HeldOut
from cuvee.data.dataset import Dataset, Queries, QueryFeatures
from cuvee.data.feedback import FeedbackName
from cuvee.data.schema.feature_tables import take_feature_rows
from cuvee.protocols import FittedPredictor, Predictor, SupportsCompaction, estimate_all
from cuvee.training.executors import map_fits
from cuvee.training.folds.base import Fold, ValidationRows
from cuvee.utils.parallel import QUERY_BATCH_SIZE, parallel_map, split_range


def fit_predictor(predictor: Predictor, seed: int, compact: bool, data: Dataset) -> FittedPredictor:
    """Return `predictor` fitted on `data`; with `compact`, without the parameters of entities that have no ID."""
    fitted = predictor.fit(data, seed)
    return fitted.compact(data.modes) if compact and isinstance(fitted, SupportsCompaction) else fitted


def fit_predictors(
    predictors: Sequence[Predictor], data: Dataset, seed: int, compact: bool = False
) -> tuple[FittedPredictor, ...]:
    """Return each of `predictors` fitted on `data`, with consecutive seeds."""

    def fit(index: int) -> FittedPredictor:
        return fit_predictor(predictors[index], seed + index, compact, data)

    return tuple(map_fits(fit, range(len(predictors)), data, "Predictors"))


def validate_fold(predictors: Sequence[Predictor], fold: Fold, seed: int, compact: bool, data: Dataset) -> HeldOut:
    """Return the out-of-fold estimates of `predictors` for `fold`."""
    train = fold.select_training_rows(data)
    fitted = fit_predictors(predictors, train, seed, compact)
    batches = fold.build_validation_rows(data, train, fitted)
    return HeldOut.concatenate([estimate_rows(fitted, rows, data.feedback) for rows in batches])


def estimate_rows(predictors: Sequence[FittedPredictor], rows: ValidationRows, feedback: FeedbackName) -> HeldOut:
    """Return every estimate and signal of `predictors` for `rows`, computed in parallel batches."""

    def estimate_batch(batch: slice) -> HeldOut:
        queries = _drop_unused_features(rows.queries.take(batch))
        estimates = estimate_all(predictors, queries)
        return HeldOut(
            feedback=feedback,
            names=estimates.names,
            signal_names=estimates.signal_names,
            values=estimates.values,
            signals=estimates.signals,
            target=rows.target[batch],
            segments=rows.segments[batch],
            rows=rows.rows[batch],
            groups=rows.groups[batch],
        )

    batches = split_range(len(rows.queries), QUERY_BATCH_SIZE) or [slice(0, 0)]
    return HeldOut.concatenate(parallel_map(estimate_batch, batches))


def _drop_unused_features(queries: Queries) -> Queries:
    """Predictors map every row of the query features, so a batch keeps only those that it refers to."""
    query_features = {}
    for mode, (features, rows) in queries.query_features.items():
        used_rows, renumbered = np.unique(np.append(0, rows), return_inverse=True)
        query_features[mode] = QueryFeatures(take_feature_rows(features, as_codes(used_rows)), as_codes(renumbered[1:]))
    return replace(queries, query_features=query_features)
