"""The transformation between the target's scale and the standardized scale on which estimates are blended."""

from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cuvee.arrays import Floats, as_floats, sigmoid
from cuvee.data.dataset import MAX_LEVELS, Dataset
from cuvee.data.feedback import FEEDBACK_TYPES, FeedbackName, FeedbackType
from cuvee.kernels.blending import compress_scores
from cuvee.stored import require, stored

_MIN_PROBABILITY = 1e-4
_MAX_LOG_ODDS = 80
_MAX_SAMPLE_SIZE = 100_000
_LINEAR_RANGE = 4.0
"""The standard deviations within which list scores are hardly compressed."""


@stored("cuvee.target_transform")
class TargetTransform:
    """Ratings are standardized, click probabilities become log odds, and list scores are compressed by asinh."""

    feedback: FeedbackName
    levels: Floats
    """Every value of a discrete scale, or else an even grid over the target's range."""
    is_discrete: bool
    mean: Floats
    """One number, or for list scores one for each estimate."""
    scale: Floats
    offset: Floats | None = None
    """For list scores: the center of the compression, which then keeps the unit variance of moderate scores."""

    @classmethod
    def from_targets(cls, data: Dataset) -> Self:
        """Return the transform for estimates of the target of `data`."""
        targets = data.target_sample
        if data.feedback_type.has_logistic_link:
            return cls._build(data.feedback, np.unique(targets), [0], [1])
        mean, std = targets.mean(dtype=np.float64), targets.std(dtype=np.float64)
        return cls._build(data.feedback, np.unique(targets), [mean], [std or 1])

    @classmethod
    def from_scores(cls, scores: Floats) -> Self:
        """Return the transform for list scores like `scores`, which has a column for each estimate."""
        sample = scores[:: len(scores) // _MAX_SAMPLE_SIZE + 1].astype(np.float64)
        mean, std = sample.mean(axis=0), sample.std(axis=0)
        scale = _LINEAR_RANGE * np.where(std > 1e-6 * np.abs(mean) + 1e-12, std, 1)
        return replace(cls._build("implicit", as_floats([1]), np.zeros_like(mean), scale), offset=as_floats(mean))

    @classmethod
    def _build(cls, feedback: FeedbackName, levels: Floats, mean: ArrayLike, scale: ArrayLike) -> Self:
        is_discrete = len(levels) <= MAX_LEVELS
        levels = levels if is_discrete else as_floats(np.linspace(levels[0], levels[-1], MAX_LEVELS))
        return cls(
            feedback=feedback, levels=levels, is_discrete=is_discrete, mean=as_floats(mean), scale=as_floats(scale)
        )

    @property
    def feedback_type(self) -> FeedbackType:
        return FEEDBACK_TYPES[self.feedback]

    @property
    def is_logistic(self) -> bool:
        return self.feedback_type.has_logistic_link

    @property
    def standardized_levels(self) -> Floats:
        return as_floats(np.linspace(-6, 6, MAX_LEVELS)) if self.is_logistic else self.standardize_target(self.levels)

    @property
    def slopes(self) -> Floats:
        """For list scores: the derivative of each standardized estimate at its mean."""
        return np.float32(_LINEAR_RANGE) / self.scale

    def standardize_target(self, target: Floats) -> Floats:
        """Return `target` on the scale of the blend's scores. A binary target is unchanged."""
        return target if self.is_logistic else (target - self.mean) / self.scale

    def restore_target(self, scores: Floats) -> Floats:
        """Return the blend's `scores` as predictions of the target."""
        if self.is_logistic:
            return sigmoid(scores, _MAX_LOG_ODDS)
        return np.clip(self.mean + self.scale * scores, self.levels[0], self.levels[-1])

    def standardize_estimates(self, values: Floats) -> Floats:
        """Return the estimates `values` on the scale of the blend's scores, with a last column of ones."""
        if self.offset is not None:  # scores may be heavy-tailed, and log odds are not
            require(self.offset.shape == self.scale.shape == values.shape[1:], "a blend must scale each estimate")
            result = np.empty((len(values), values.shape[1] + 1), np.float32)
            compress_scores(as_floats(values.T), self.offset, self.scale, _LINEAR_RANGE, result.ravel())
            return result
        if self.feedback_type.has_binary_target:
            probabilities = np.clip(values, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
            values = np.log(probabilities / (1 - probabilities))
        result = np.ones((len(values), values.shape[1] + 1), np.float32)
        if self.feedback_type.has_target:
            result[:, :-1] = (values - self.mean) / self.scale
        else:
            result[:, :-1] = np.arcsinh(values / self.scale) - self.mean
        return result
