"""Metrics of predictions for single rows. Each takes optional row weights."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cuvee.arrays import Doubles, Longs
from cuvee.errors import DataError
from cuvee.utils.validation import check_integer

MIN_PROBABILITY = 1e-7
"""Log loss clips probabilities this far from 0 and 1, so that one confident error does not make it infinite."""


def compute_rmse(target: ArrayLike, prediction: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the root mean squared error."""
    return float(np.sqrt(_average(compute_squared_errors(target, prediction), weight)))


def compute_mae(target: ArrayLike, prediction: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the mean absolute error."""
    return _average(np.sqrt(compute_squared_errors(target, prediction)), weight)


def compute_log_loss(target: ArrayLike, probability: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the mean of −ln p(outcome)."""
    return _average(compute_log_losses(target, probability), weight)


def compute_auc(target: ArrayLike, score: ArrayLike, weight: ArrayLike | None = None) -> float:
    """Return the probability that a positive outscores a negative, ties counting half. NaN unless both occur."""
    labels, scores = _validate_pair(target, score, is_binary=True)
    weights = np.ones_like(labels) if weight is None else np.asarray(weight, np.float64)
    score_ranks = np.unique_inverse(scores).inverse_indices
    positives, negatives = np.bincount(score_ranks, weights * labels), np.bincount(score_ranks, weights * (1 - labels))
    pair_weight = positives.sum() * negatives.sum()
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pair_weight) if pair_weight else np.nan


def compute_coverage(
    target: ArrayLike, lower: ArrayLike, upper: ArrayLike, weight: ArrayLike | None = None
) -> dict[str, float]:
    """Return the fraction of the targets that lie within their intervals, and the intervals' mean width."""
    is_covered = np.less_equal(lower, target) & np.less_equal(target, upper)
    return {"coverage": _average(is_covered, weight), "width": _average(np.subtract(upper, lower), weight)}


class Calibration(NamedTuple):
    """An entry for each bin, from the lowest predictions to the highest."""

    rows: Longs
    predicted: Doubles
    observed: Doubles


def compute_calibration(
    target: ArrayLike, prediction: ArrayLike, bin_count: int = 10, weight: ArrayLike | None = None
) -> Calibration:
    """Return the mean prediction and mean target in bins of about equal size. Equal predictions share a bin."""
    check_integer("bin_count", bin_count)
    targets, predictions = _validate_pair(target, prediction)
    weights = np.ones_like(targets) if weight is None else np.asarray(weight, np.float64)
    edges = np.quantile(predictions, np.arange(1, bin_count) / bin_count, method="inverted_cdf")
    bins = np.unique_inverse(np.searchsorted(edges, predictions)).inverse_indices
    predicted, observed = (
        np.bincount(bins, weights * values) / np.bincount(bins, weights) for values in (predictions, targets)
    )
    return Calibration(np.bincount(bins), predicted, observed)


def compute_squared_errors(target: ArrayLike, prediction: ArrayLike) -> Doubles:
    """Return each row's squared error."""
    targets, predictions = _validate_pair(target, prediction)
    return np.square(predictions - targets)


def compute_log_losses(target: ArrayLike, probability: ArrayLike) -> Doubles:
    """Return each row's −ln p(outcome)."""
    labels, probabilities = _validate_pair(target, probability, is_binary=True)
    return -np.log(np.where(labels == 1, probabilities, 1 - probabilities).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))


def _average(values: ArrayLike, weight: ArrayLike | None) -> float:
    return float(np.average(np.asarray(values, np.float64), weights=None if weight is None else np.asarray(weight)))


def _validate_pair(target: ArrayLike, prediction: ArrayLike, is_binary: bool = False) -> tuple[Doubles, Doubles]:
    targets, predictions = np.asarray(target, np.float64), np.asarray(prediction, np.float64)
    if targets.ndim != 1 or targets.shape != predictions.shape:
        raise DataError(f"prediction must have the shape of target, got {predictions.shape} and {targets.shape}.")
    if not len(targets):
        raise DataError("target must have at least one row, got none.")
    if not (np.isfinite(targets).all() and np.isfinite(predictions).all()):
        raise DataError("target and prediction must be finite, got a missing or infinite value.")
    if is_binary and len(invalid_targets := targets[(targets != 0) & (targets != 1)]):
        raise DataError(f"target must be 0 or 1 for log loss and AUC, got {invalid_targets[0]:g}.")
    return targets, predictions
