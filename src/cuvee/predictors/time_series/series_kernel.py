"""A Gaussian model of the series' values at one step, which estimates each series from the others."""

import math
from functools import partial
from typing import Self

import numpy as np

from cuvee.arrays import Doubles, Floats, as_floats
from cuvee.predictors.multitask.regularizers import apply_to_eigenvalues
from cuvee.predictors.time_series.panel import compute_nan_mean, replace_zero_scales
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map, split_range

_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 200, 1000
"""Series are correlated only within groups, which bounds time and memory."""
_SERIES_PER_STEP = 20
"""Few steps cannot determine the correlations of many series, so they get smaller groups."""
_MAX_Z_SCORE = 3.0
"""A larger deviation is taken to be specific to its series, and is clipped."""
_PRIOR_STEP_COUNT = 5
_MIN_REGULARIZATION, _NOISE_REGULARIZATION = 1e-3, 0.1


@stored("cuvee.series_kernel")
class SeriesKernel:
    """A Gaussian model of the series, in which the standardized values at each step are distributed as N(0, K)."""

    mean: Doubles
    std: Doubles
    precisions: tuple[Floats, ...]
    """K⁻¹ for each group of consecutive series."""

    @classmethod
    def fit(cls, values: Doubles) -> Self:
        """Return the kernel of the columns of `values`."""
        mean = compute_nan_mean(values, 0, float(compute_nan_mean(values.ravel(), 0)))
        std = replace_zero_scales(np.sqrt(compute_nan_mean(np.square(values - mean), 0)))
        scores = np.clip((values - mean) / std, -_MAX_Z_SCORE, _MAX_Z_SCORE)
        precisions = parallel_map(lambda group: _estimate_precision(scores[:, group]), _split_series(*values.shape))
        return cls(mean=mean, std=std, precisions=tuple(precisions))

    def predict(self, values: Doubles) -> tuple[Doubles, Doubles]:
        """Return each entry's mean and standardized variance, given the other series at its step."""
        scores = (values - self.mean) / self.std
        shared = compute_nan_mean(scores, 1)[:, None]  # a deviation that all series share is not clipped
        scores = np.clip(scores, np.minimum(shared, 0) - _MAX_Z_SCORE, np.maximum(shared, 0) + _MAX_Z_SCORE)
        means, variances = np.empty((2, *values.shape))
        for group, precision in zip(self._groups, self.precisions, strict=True):
            _, patterns = np.unique(np.packbits(np.isnan(scores[:, group]), axis=1), axis=0, return_inverse=True)
            steps_by_pattern = np.split(np.argsort(patterns, kind="stable"), np.cumsum(np.bincount(patterns))[:-1])
            condition = partial(compute_conditional_moments, precision.astype(np.float64))
            moments = parallel_map(condition, [scores[steps, group] for steps in steps_by_pattern])
            for steps, (mean, variance) in zip(steps_by_pattern, moments, strict=True):
                means[steps, group], variances[steps, group] = mean, variance
        return self.mean + self.std * means, variances

    @property
    def _groups(self) -> list[slice]:
        return split_range(len(self.mean), len(self.precisions[0]))

    def check(self) -> None:
        expected_shapes = [(group.stop - group.start,) * 2 for group in self._groups]
        require(
            are_parallel_vectors(self.mean, self.std)
            and [matrix.shape for matrix in self.precisions] == expected_shapes,
            "SeriesKernel must have a mean, a std and a row of a precision matrix for each series",
        )


def compute_conditional_moments(precision: Doubles, scores: Doubles) -> tuple[Doubles, Doubles]:
    """Return each entry's mean and variance given the rest of its row. All rows must have NaN in the same columns."""
    is_missing, completed = np.isnan(scores[0]), np.nan_to_num(scores)
    missing_rows = precision[is_missing]
    covariance = np.linalg.inv(missing_rows[:, is_missing])
    completed[:, is_missing] = -(completed @ missing_rows.T) @ covariance
    marginal_precisions = np.diag(precision) - np.einsum("ij,ij->j", missing_rows, covariance @ missing_rows)
    variances = 1 / np.where(is_missing, 1, marginal_precisions)
    variances[is_missing] = np.diag(covariance)
    return completed - completed @ precision * variances * ~is_missing, variances


def _split_series(step_count: int, series_count: int) -> list[slice]:
    group_count = math.ceil(series_count / np.clip(_SERIES_PER_STEP * step_count, _MIN_GROUP_SIZE, _MAX_GROUP_SIZE))
    return split_range(series_count, math.ceil(series_count / group_count))


def _estimate_precision(scores: Doubles) -> Floats:
    """Return K⁻¹, where K is the leading factor of the correlation matrix plus its tapered remainder.

    The taper keeps the entries of series that correlate with the same others, which is a less noisy similarity than
    their own correlation.
    """
    is_observed, completed = 1.0 * ~np.isnan(scores), np.nan_to_num(scores)
    correlation = _normalize_diagonal(completed.T @ completed / (is_observed.T @ is_observed + _PRIOR_STEP_COUNT))
    np.fill_diagonal(correlation, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    factor = eigenvalues[-1] * np.outer(eigenvectors[:, -1], eigenvectors[:, -1])
    remainder = apply_to_eigenvalues(correlation - factor, np.positive)
    similarity = _normalize_diagonal(_normalize_diagonal(remainder) @ _normalize_diagonal(remainder))
    # With many more steps than series, the sample correlations need no taper.
    noise = min(1, 3 * len(remainder) / is_observed.sum(axis=0).mean()) if is_observed.any() else 1
    taper = 1 - noise + noise * np.square((1 + similarity) / 2)
    regularization = (_MIN_REGULARIZATION + _NOISE_REGULARIZATION * noise) * np.eye(len(remainder))
    return as_floats(np.linalg.inv(factor + remainder * taper + regularization))


def _normalize_diagonal(matrix: Doubles) -> Doubles:
    scale = np.sqrt(np.diag(matrix)) + 1e-9
    return matrix / np.outer(scale, scale)
