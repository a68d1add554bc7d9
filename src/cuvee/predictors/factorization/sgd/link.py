"""The mapping between the target's scale and the standardized scale on which the solver works."""

import math
from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.data.dataset import Dataset
from cuvee.errors import SettingError
from cuvee.kernels.losses import Task
from cuvee.stored import stored

_SAMPLE_SIZE = 50_000
_HEAVY_TAIL_RATIO = 1.25
"""A target is heavy-tailed if clipping its outliers divides its standard deviation by more than this."""
_MAX_LOG_ODDS = 15.0
"""Up to this value a probability rounds to less than 1 in single precision."""


@stored("cuvee.sgd_link")
class Link:
    """The solver fits (target − center) / scale. An estimate is intercept + slope · score, as log odds if `binary`."""

    task: Task
    center: float
    scale: float
    intercept: float
    slope: float
    binary: bool

    @classmethod
    def from_dataset(cls, data: Dataset, task: Task, is_squared_loss: bool) -> Self:
        if task in ("probability", "margin"):
            return cls(task=task, center=0.0, scale=1.0, intercept=0.0, slope=1.0, binary=True)
        sample = np.random.default_rng(0).choice(data.target, _SAMPLE_SIZE) if len(data) > _SAMPLE_SIZE else data.target
        # Outliers must not dominate the scale.
        clipped = np.clip(sample.astype(np.float64), *np.quantile(sample, [0.02, 0.98]))
        center, scale = float(clipped.mean()), float(clipped.std() or data.target.std(dtype=np.float64) or 1)
        std = float(data.target.std(dtype=np.float64))
        if is_squared_loss and std > _HEAVY_TAIL_RATIO * scale:
            # This loss must fit the outliers, and their gradients would otherwise reduce the AdaGrad steps to zero.
            scale = std * min(std / scale, 2)
        binary = data.feedback_type.has_binary_target
        intercept, slope = (_compute_log_odds(data), 1.0) if binary else (center, scale)
        return cls(task=task, center=center, scale=scale, intercept=intercept, slope=slope, binary=binary)

    def standardize(self, data: Dataset) -> Dataset:
        if self.task not in ("probability", "margin"):
            return replace(data, target=(data.target - np.float32(self.center)) / np.float32(self.scale))
        if np.any((data.target != 0) & (data.target != 1)):
            raise SettingError("The target must be 0 or 1 for the logistic and hinge losses. Use loss='squared'.")
        return data

    def compute_base_score(self, data: Dataset) -> float:
        """Return the constant term of the score for standardized rows."""
        return _compute_log_odds(data) if self.task == "probability" else 0.0

    def calibrate(self, scores: Floats, target: Floats, weight: Floats) -> Self:
        """Return the link fitted to validation `scores` and standardized targets, unless the loss determines it."""
        if self.task == ("probability" if self.binary else "regression"):
            return self
        inputs = np.column_stack([np.ones(len(scores)), scores])
        original_target = self.center + self.scale * target.astype(np.float64)
        coefficients = prior = np.array([self.intercept, self.slope])
        for _ in range(50 if self.binary else 1):  # Newton's method, with a weak prior for separable rows
            fitted = _compute_probability(inputs @ coefficients) if self.binary else inputs @ coefficients
            curvature = weight * (fitted * (1 - fitted) if self.binary else 1)
            gradient = inputs.T @ (weight * (fitted - original_target)) + coefficients - prior
            step = np.linalg.solve((inputs.T * curvature) @ inputs + np.eye(2), gradient)
            coefficients = coefficients - (step / max(1, 2 * np.abs(step).max()) if self.binary else step)
        # A negative slope would reverse the learned order.
        return replace(self, intercept=float(coefficients[0]), slope=float(max(coefficients[1], 1e-3 * self.slope)))

    def __call__(self, score: Floats) -> Floats:
        linear = self.intercept + self.slope * score.astype(np.float64)
        return as_floats(_compute_probability(linear) if self.binary else linear)


def _compute_probability(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)))


def _compute_log_odds(data: Dataset) -> float:
    rate = float(np.average(data.target, weights=data.weight))
    return math.log((rate * len(data) + 0.5) / ((1 - rate) * len(data) + 0.5))
