"""The confidence of repeated or weighted implicit events."""

from dataclasses import replace

import numpy as np

from cuvee.arrays import as_floats
from cuvee.data.dataset import Dataset
from cuvee.data.sparse import Sparse


def compute_median_weight(data: Dataset) -> float:
    """Return the median total weight of the pairs whose total is positive."""
    weights = data.communicator.all_sample("pair weights", data.pairs.values, 1_000_000)
    return float(np.median(weights)) if len(weights) else 1.0


def compute_confidences(data: Dataset, median_weight: float) -> Sparse:
    """Return the user × item matrix of √log₂(1 + weight / median_weight), which is independent of the unit."""
    pairs = data.pairs
    if median_weight == 1 and (pairs.values == 1).all():
        return pairs
    return replace(pairs, values=as_floats(np.sqrt(np.log2(1 + pairs.values / np.float64(median_weight)))))
