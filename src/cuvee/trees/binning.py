"""Quantile bins of feature columns."""

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.kernels.boosting import BIN_COUNT, Bins, assign_bins
from cuvee.utils.parallel import parallel_map, split_range

_SAMPLE_SIZE = 100_000
_BATCH_SIZE = 65_536


def compute_thresholds(features: Floats, rng: np.random.Generator) -> Floats:
    """Return a row of sorted thresholds for each column, padded with infinity. NaN counts as the lowest value."""
    if len(features) > _SAMPLE_SIZE:
        features = features[np.sort(rng.choice(len(features), _SAMPLE_SIZE, replace=False))]
    thresholds = np.full((features.shape[1], BIN_COUNT), np.inf, np.float32)
    for column, values in enumerate(features.T):
        distinct, counts = np.unique(np.fmax(values, -np.inf), return_counts=True)
        lower_indices = np.arange(len(distinct) - 1)
        if len(distinct) > BIN_COUNT:
            # Capping the counts keeps a frequent value from using up the quantiles.
            cumulative = np.minimum(counts, len(values) // BIN_COUNT).cumsum()
            quantiles = np.searchsorted(cumulative, np.arange(1, BIN_COUNT) * (cumulative[-1] / BIN_COUNT))
            lower_indices = np.unique(np.minimum(quantiles, len(distinct) - 2))
        lower, upper = distinct[lower_indices], distinct[lower_indices + 1]
        with np.errstate(invalid="ignore"):  # The neighbors may be −∞ and +∞.
            midpoints = lower / 2 + upper / 2
        thresholds[column, : len(lower)] = np.where(midpoints < upper, midpoints, lower)
    return thresholds


def bin_features(features: Floats, thresholds: Floats) -> Bins:
    """Return the number of its column's `thresholds` that each feature exceeds."""
    bins = np.empty(features.shape, np.uint8)
    parallel_map(
        lambda rows: assign_bins(as_floats(features[rows]), thresholds, bins[rows]),
        split_range(len(features), _BATCH_SIZE),
    )
    return bins
