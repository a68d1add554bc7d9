"""Default penalties, which follow from the shape of the data, in units of the gradient scale."""

import math

import numpy as np

from cuvee.arrays import Doubles, Longs
from cuvee.data.dataset import Dataset
from cuvee.predictors.factorization.sgd.design_matrix import DesignMatrix
from cuvee.stored import stored

_NOISE_FRACTION = 0.5
_BIAS_STRENGTH = 5


@stored("cuvee.sgd_penalty")
class Penalty:
    """The L2 strengths of one mode, each as a pair for vectors and for biases.

    An entity or feature with n rows adds gradient_scale · (strength[0] · √n · |vector|² + strength[1] · bias²) / 2.
    """

    ids: Doubles
    groups: Doubles
    """One row for each group of the mode's `DesignMatrix`."""

    def scale_for_core(self) -> Penalty:
        """Return a lighter penalty for a Tucker model, since zero is a local minimum of a penalized triple product."""
        return Penalty(ids=self.ids * [0.1, 1], groups=self.groups * [0.1, 1])


def count_free_vectors(data: Dataset) -> list[int]:
    """Return the number of independent vectors of each mode."""
    active_counts = [int(np.count_nonzero(counts)) for counts in data.counts]
    column_counts = [mode.features.matrix.column_count + 1 if mode.features else 1 for mode in data.modes]
    return [
        n if mode.has_ids else min(n, column_count)
        for mode, n, column_count in zip(data.modes, active_counts, column_counts, strict=True)
    ]


def compute_default_penalty(
    data: Dataset, mode: int, design: DesignMatrix | None, id_multiplier: float, feature_multiplier: float
) -> Penalty:
    """Return the initial penalty of `mode`.

    Noise alone gives a d₁ × d₂ matrix with n entries the singular value (√d₁ + √d₂) / √n. The trace norm removes every
    component below its strength, which is therefore set to a fraction of that value.
    """
    sizes = count_free_vectors(data)
    size, partner_size = sizes[mode], max(sizes[:mode] + sizes[mode + 1 :])
    strength_per_row = _NOISE_FRACTION * (math.sqrt(size) + math.sqrt(partner_size)) / math.sqrt(len(data))
    id_strengths = id_multiplier * np.array([strength_per_row * _compute_mean_root(data.counts[mode]), _BIAS_STRENGTH])
    if design is None:
        return Penalty(ids=id_strengths, groups=np.zeros((0, 2)))
    # Few features are better determined than many IDs.
    strength_per_row *= min(1, np.count_nonzero(design.nonzero_counts) / size) ** 0.25
    feature_strengths = feature_multiplier * np.array(
        [strength_per_row * _compute_mean_root(design.nonzero_counts), _BIAS_STRENGTH * design.mean_nonzeros]
    )
    groups = np.tile(feature_strengths, (design.group_count, 1))
    groups[-2], groups[-1, 1] = id_strengths, 0
    return Penalty(ids=id_strengths, groups=groups)


def _compute_mean_root(counts: Longs | Doubles) -> float:
    """Return the factor that converts a strength per row into one per √count with the same total."""
    return float(counts.sum() / np.sqrt(counts).sum())
