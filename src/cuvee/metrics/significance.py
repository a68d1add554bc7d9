"""Confidence intervals for the difference between two predictors."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cuvee.arrays import Doubles
from cuvee.errors import DataError
from cuvee.metrics.pointwise import compute_log_losses, compute_squared_errors
from cuvee.utils.validation import check_choice

_ROW_LOSSES = {"rmse": compute_squared_errors, "log_loss": compute_log_losses}


class Difference(NamedTuple):
    """A difference with its 95% confidence interval, which is infinite for a single cluster."""

    difference: float
    difference_lower: float
    difference_upper: float


def compute_paired_difference(
    target: ArrayLike,
    first: ArrayLike,
    second: ArrayLike,
    clusters: ArrayLike,
    metric: Literal["rmse", "log_loss", "ndcg"] = "rmse",
    weight: ArrayLike | None = None,
) -> Difference:
    """Return metric(first) − metric(second), with an interval that lets the errors within a cluster be correlated.

    With z a row's influence on the difference (by the delta method for RMSE), n rows and G clusters, the variance is
    G/(G − 1) · Σ_clusters (Σ z)² / n², and the quantile is Student's with G − 1 degrees of freedom.
    """
    check_choice("metric", metric, tuple(_ROW_LOSSES))
    first_value, first_influences = _compute_influences(target, first, metric, weight)
    second_value, second_influences = _compute_influences(target, second, metric, weight)
    if np.shape(clusters) != first_influences.shape:
        raise DataError(f"clusters must have the shape {first_influences.shape}, got {np.shape(clusters)}.")
    cluster_indices = np.unique_inverse(np.asarray(clusters)).inverse_indices
    totals = np.bincount(cluster_indices, first_influences - second_influences).astype(np.float64)
    return _build_interval(first_value - second_value, totals, len(cluster_indices))


def compute_mean_difference(differences: Doubles) -> Difference:
    """Return the mean of independent `differences`, with its interval."""
    mean = float(differences.mean())
    return _build_interval(mean, differences - mean, len(differences))


def _build_interval(value: float, cluster_totals: Doubles, row_count: int) -> Difference:
    from scipy.special import stdtrit

    margin, count = np.inf, len(cluster_totals)
    if count > 1:
        standard_error = np.sqrt(count / (count - 1) * np.square(cluster_totals).sum()) / row_count
        margin = float(stdtrit(count - 1, 0.975) * standard_error)
    return Difference(value, value - margin, value + margin)


def _compute_influences(
    target: ArrayLike, prediction: ArrayLike, metric: str, weight: ArrayLike | None
) -> tuple[float, Doubles]:
    """Return the metric, and each row's influence on it."""
    losses = _ROW_LOSSES[metric](target, prediction)
    weights = np.ones_like(losses) if weight is None else np.asarray(weight, np.float64)
    mean = float(np.average(losses, weights=weights))
    influences = (losses - mean) * weights / weights.mean()
    return (mean**0.5, influences / (2 * mean**0.5)) if metric == "rmse" and mean > 0 else (mean, influences)
