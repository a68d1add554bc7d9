"""A matrix of related series, and statistics that skip its missing values."""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Doubles

MAX_STANDARDIZED_VALUE = 12.0
"""Standardized features and targets are clipped to this magnitude, so that one outlier cannot dominate a fit."""
_PRIOR_COUNT = 3


class Panel(NamedTuple):
    """Series that share their time steps."""

    times: Doubles
    """The time of each step in seconds, ascending."""
    values: Doubles
    """A row for each step and a column for each series, with NaN for missing values."""


def compute_moving_average(values: Doubles, half_life: float, prior: Doubles | None = None) -> Doubles:
    """Return each column's exponentially weighted mean up to each step, shrunk toward `prior` if it is given."""
    from scipy.signal import lfilter

    is_observed, denominator = ~np.isnan(values), [1, -(0.5 ** (1 / half_life))]
    sums = lfilter([1.0], denominator, np.where(is_observed, values, 0), axis=0)
    counts = lfilter([1.0], denominator, is_observed * 1.0, axis=0)
    if prior is not None:
        return (sums + _PRIOR_COUNT * prior) / (counts + _PRIOR_COUNT)
    # Both sums underflow in a long gap, so the mean is forward filled instead.
    return fill_forward(np.where(is_observed, sums / np.maximum(counts, 1), np.nan))[0]


def fill_forward(values: Doubles) -> tuple[Doubles, Doubles]:
    """Return each column's latest value at each step and its age in steps. Both are NaN before the first value."""
    steps = np.arange(len(values))[:, None]
    latest_steps = np.maximum.accumulate(np.where(np.isnan(values), 0, steps), axis=0)
    filled = np.take_along_axis(values, latest_steps, axis=0)
    return filled, np.where(np.isnan(filled), np.nan, steps - latest_steps)


def shift_rows(values: Doubles) -> Doubles:
    """Return, at each step, the values of the previous step. The first row is NaN."""
    return np.vstack([np.full((1, values.shape[1]), np.nan), values[:-1]])


def compute_nan_mean(values: Doubles, axis: int, default: Doubles | float = 0.0) -> Doubles:
    """Return the mean along `axis` of the values that are not NaN, or `default` where there are none."""
    is_observed = ~np.isnan(values)
    counts = is_observed.sum(axis=axis)
    return np.where(counts > 0, values.sum(axis=axis, where=is_observed) / np.maximum(counts, 1), default)


def replace_zero_scales(scales: Doubles) -> Doubles:
    """Return `scales` with the median of the positive ones, or else 1, in place of each zero."""
    return np.where(scales > 0, scales, np.median(scales[scales > 0]) if scales.any() else 1)
