"""What the field predictors share: the fields and their features, the target's scale, and the validation rows."""

from typing import TYPE_CHECKING, Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats, sigmoid
from cuvee.data.dataset import Dataset, Features, Mode, Queries
from cuvee.errors import DataError
from cuvee.stored import stored
from cuvee.trees.objectives import LogisticLoss, Objective, SquaredLoss

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS = 20, 50_000
_VALIDATION_FRACTION = 0.1
_MAX_GROWTH = 1.25


@stored("cuvee.target_scale")
class TargetScale:
    """The link between targets and scores, which are log odds for clicks and standardized for ratings."""

    is_binary: bool
    mean: float
    scale: float

    @classmethod
    def fit(cls, data: Dataset) -> Self:
        mean = float(np.average(data.target.astype(np.float64), weights=data.weight))
        scale = float(data.target.std(dtype=np.float64)) or 1.0
        return cls(is_binary=data.feedback_type.has_binary_target, mean=mean, scale=scale)

    def standardize(self, targets: Floats) -> Floats:
        return targets if self.is_binary else as_floats((targets - self.mean) / self.scale)

    def restore(self, scores: Floats) -> Floats:
        return sigmoid(scores) if self.is_binary else as_floats(self.mean + self.scale * scores)

    def create_objective(self, data: Dataset) -> Objective:
        """Return the loss of scores on the rows of `data`."""
        loss_type = LogisticLoss if self.is_binary else SquaredLoss
        return loss_type(self.standardize(data.target), data.relative_weight)


def has_codes(mode: Mode) -> bool:
    """Return whether queries identify the entities of `mode` by code, and not only by features."""
    return mode.has_ids or mode.is_binned


def find_fields(data: Dataset) -> tuple[int, ...]:
    """Return the indices of the modes that have codes or features. The others stand for an absent user or item."""
    if fields := tuple(index for index, mode in enumerate(data.modes) if has_codes(mode) or mode.features):
        return fields
    raise DataError("The table must have a user, an item or a context column with more than one value.")


def gather_features(features: Features, queries: Queries, mode: int) -> csr_array:
    """Return each query's features in `mode`: the stored ones of its code, or those that it brings."""
    rows = features.matrix.scipy[queries.codes[mode]]
    if (query_features := queries.query_features.get(mode)) is not None:
        return rows + query_features.features.matrix.scipy[query_features.rows]
    return rows


def has_times(data: Dataset) -> bool:
    """Return whether the rows have at least two different times."""
    return data.time is not None and bool(np.fmin.reduce(data.time) < np.fmax.reduce(data.time))


def order_rows(data: Dataset, rng: np.random.Generator, max_count: int) -> Codes:
    """Return the first `max_count` rows to hold out: latest first, and at random among equal times."""
    if data.time is None:
        return as_codes(rng.choice(len(data), min(len(data), max_count), replace=False))
    negated_times = np.where(np.isnan(data.time), np.inf, -data.time)
    last_index = min(len(data), max_count) - 1
    rows = rng.permutation(np.flatnonzero(negated_times <= np.partition(negated_times, last_index)[last_index]))
    return as_codes(rows[np.argsort(negated_times[rows], kind="stable")[:max_count]])


def count_validation_rows(row_count: int) -> int:
    """Return the number of rows to hold out for early stopping, which is 0 if there are too few."""
    count = min(int(_VALIDATION_FRACTION * row_count), _MAX_VALIDATION_ROWS)
    return count if count >= _MIN_VALIDATION_ROWS else 0


def needs_retuning(row_count: int, data: Dataset) -> bool:
    """Return whether the size of `data` differs too much from `row_count` to keep what was chosen for that size."""
    return not 1 / _MAX_GROWTH <= len(data) / row_count <= _MAX_GROWTH
