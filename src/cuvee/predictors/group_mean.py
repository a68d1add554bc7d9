"""The baseline that predicts each entity's mean target and ignores all features."""

from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from cuvee.arrays import Floats, Longs, as_floats
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.protocols import Estimates, check_feedback
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored

_PRIOR_COUNT = 3.0


def shrink_means(target_sums: ArrayLike, counts: Longs) -> Floats:
    """Return each group's mean, as if it had `_PRIOR_COUNT` more rows at the global mean."""
    global_mean = np.sum(target_sums) / max(counts.sum(), 1)
    return as_floats(np.add(target_sums, _PRIOR_COUNT * global_mean) / (counts + _PRIOR_COUNT))


@stored("cuvee.group_mean")
class GroupMean:
    """The mean target of each entity of one mode, shrunk toward the global mean.

    Parameters
    ----------
    name
        The name of the estimate.
    mode
        The index of the mode whose entities are the groups.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    name: str
    mode: int

    def fit(self, data: Dataset, seed: int) -> FittedGroupMean:
        """Return the shrunk mean of each entity. An entity without rows gets the global mean."""
        check_feedback(self, data)
        counts = data.counts[self.mode]
        target_sums = np.bincount(data.codes[self.mode], data.target, len(counts))
        return FittedGroupMean(settings=self, means=shrink_means(target_sums, counts), counts=as_floats(counts))


@stored("cuvee.fitted_group_mean")
class FittedGroupMean:
    """The mean target and the row count of each entity."""

    settings: GroupMean
    means: Floats
    counts: Floats

    @property
    def baseline_names(self) -> tuple[str, ...]:
        return (self.settings.name,)

    def estimate(self, queries: Queries) -> Estimates:
        """Return each query's group mean, with the logarithm of the group's row count as a meta-feature."""
        codes = queries.codes[self.settings.mode]
        return Estimates({self.settings.name: self.means[codes]}, {"log count": np.log1p(self.counts[codes])})

    def check(self) -> None:
        require(are_parallel_vectors(self.means, self.counts), "FittedGroupMean must have a count for each mean")
