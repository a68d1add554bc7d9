"""The inputs of one mode's feature map, and the statistics that determine step sizes and penalties."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_floats
from cuvee.data.dataset import Mode
from cuvee.data.sparse import Sparse
from cuvee.kernels.feature_maps import add_column_moments


@dataclass(frozen=True)
class DesignMatrix:
    """The columns are the mode's features, then its IDs if blocks share them, then an implicit constant.

    The IDs and the constant each form a group, so there are two more groups than in the features.
    """

    matrix: Sparse
    groups: Codes
    group_count: int
    nonzero_counts: Doubles
    """For each column, the number of observations in which it is not zero."""
    input_scales: Floats
    """For each column, the root mean square of its group's nonzero values."""

    @classmethod
    def from_mode(cls, mode: Mode, counts: Longs, with_ids: bool) -> Self:
        empty = Sparse.empty(mode.size, 0), np.zeros(0, np.int32)
        matrix, groups = (mode.features.matrix, mode.features.groups) if mode.features else empty
        id_group = len(mode.features.names) if mode.features else 0
        if with_ids:
            from scipy.sparse import eye_array, hstack

            matrix = Sparse.from_scipy(hstack([matrix.scipy, eye_array(mode.size)]))
        groups = np.concatenate([groups, np.full(mode.size * with_ids, id_group), [id_group + 1]]).astype(np.int32)
        moments = np.zeros((2, len(groups)))
        add_column_moments(*matrix.arrays, counts, moments)
        moments[:, -1] = counts.sum()
        nonzero_counts, squares = (np.bincount(groups, moment) for moment in moments)
        input_scales = np.sqrt(np.divide(squares, nonzero_counts, out=np.ones(len(nonzero_counts)), where=squares > 0))
        return cls(matrix, groups, id_group + 2, moments[0], as_floats(input_scales[groups]))

    @property
    def mean_nonzeros(self) -> float:
        """The mean number of nonzero values in an observation."""
        return float(self.nonzero_counts.sum() / self.nonzero_counts[-1]) if self.nonzero_counts[-1] else 1.0
