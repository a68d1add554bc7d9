"""The likelihood of a target given a score of unit scale: Gaussian, or an ordered probit."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, as_codes, as_floats
from cuvee.data.dataset import MAX_LEVELS, USER, Dataset
from cuvee.kernels.probit import draw_latent
from cuvee.predictors.factorization.gibbs.field_sampler import FieldSampler
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored

type Likelihood = LinearLikelihood | OrdinalLikelihood

_MIN_THRESHOLD_GAP = 0.05
_SHIFT_PRECISION = 30.0
_NEWTON_STEP_SIZE = 0.4
"""It is below 1 because adjacent thresholds are updated simultaneously, from the previous sweep's derivatives."""


@stored("cuvee.linear_likelihood")
class LinearLikelihood:
    """target ~ N(mean + scale · score, σ²). Estimates are clipped to the range from `low` to `high`."""

    mean: float
    scale: float
    low: float
    high: float

    @classmethod
    def from_target(cls, target: Floats) -> Self:
        mean, scale = target.mean(dtype=np.float64), target.std(dtype=np.float64)
        return cls(mean=float(mean), scale=float(scale) or 1.0, low=float(target.min()), high=float(target.max()))

    def compute_latent(self, target: Floats) -> Floats:
        return as_floats((target - self.mean) / self.scale)

    def compute_expectation(self, scores: Floats, variances: Floats, user_codes: Codes) -> Floats:
        return as_floats(np.clip(self.mean + self.scale * scores, self.low, self.high))


@stored("cuvee.ordinal_likelihood")
class OrdinalLikelihood:
    """P(target > levels[k]) = Φ((score − thresholds[k] − shifts[user, k]) / σ)."""

    levels: Floats
    thresholds: Doubles
    shifts: Floats

    @classmethod
    def from_target(cls, target: Floats, user_count: int) -> Self:
        from scipy.special import ndtri

        levels, counts = np.unique(target, return_counts=True)
        thresholds = ndtri(np.cumsum(counts)[:-1] / len(target)) * np.sqrt(1.5)
        return cls(levels=levels, thresholds=thresholds, shifts=np.zeros((user_count, len(thresholds)), np.float32))

    def find_classes(self, target: Floats) -> Codes:
        """Return the index of the nearest level to each target."""
        return as_codes(np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, target))

    def compute_latent(self, target: Floats) -> Floats:
        """Return an initial latent variable for each target: the midpoint of its class's thresholds."""
        edges = np.concatenate([self.thresholds[:1] - 1, self.thresholds, self.thresholds[-1:] + 1])
        return as_floats((edges[1:] + edges[:-1]) / 2)[self.find_classes(target)]

    def compute_expectation(self, scores: Floats, variances: Floats, user_codes: Codes) -> Floats:
        from scipy.special import ndtr

        margins = scores[:, None] - as_floats(self.thresholds) - self.shifts[user_codes]
        exceedance_probabilities = ndtr(margins / np.sqrt(variances)[:, None])
        return as_floats(self.levels[0] + (exceedance_probabilities * np.diff(self.levels)).sum(axis=1))

    def check(self) -> None:
        shape = self.thresholds.shape
        is_valid = are_parallel_vectors(self.levels[1:], self.thresholds) and self.shifts.shape[1:] == shape
        require(is_valid and len(self.thresholds) > 0, "the arrays of OrdinalLikelihood")


def create_likelihood(data: Dataset, prefers_ordinal: bool) -> Likelihood:
    """Return the initial likelihood, which is ordinal for few levels if the target is binary or `prefers_ordinal`."""
    target = data.target_sample
    if (prefers_ordinal or data.feedback_type.has_binary_target) and 1 < len(np.unique(target)) <= MAX_LEVELS:
        return OrdinalLikelihood.from_target(target, data.sizes[USER])
    return LinearLikelihood.from_target(target)


class OrdinalSampler:
    """Draws the latent variables of the rows of `users`, and updates the thresholds."""

    def __init__(self, likelihood: OrdinalLikelihood, users: FieldSampler, data: Dataset) -> None:
        self.likelihood, self.users = likelihood, users
        weight = data.relative_weight
        self.row_weights = data.target[:0] if weight is None else weight[users.rows]
        self.classes = likelihood.find_classes(data.target)[users.rows]
        self.latent = likelihood.compute_latent(data.target)[users.rows]
        self.derivatives = np.zeros((len(users.counts), len(likelihood.levels) + 1, 2))
        self.shift_sums = np.zeros_like(likelihood.shifts)

    def draw_chunk(self, chunk: slice, seed: int, noise_scale: float) -> None:
        """Draw the latent variables of the users in `chunk`, or take their means if `noise_scale` is 0."""
        thresholds = self.likelihood.thresholds + self.likelihood.shifts[chunk]
        edges = as_floats(np.pad(thresholds, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf)))
        self.derivatives[chunk] = 0
        rows = self.users.indptr[chunk.start : chunk.stop + 1], self.classes, self.row_weights
        draw_latent(*rows, edges, self.users.observations, self.latent, seed, noise_scale, self.derivatives[chunk])

    def update_thresholds(self, includes_common: bool) -> None:
        """Take a Newton step on each user's shifts and, if `includes_common`, on the common thresholds."""
        thresholds, shifts = self.likelihood.thresholds, self.likelihood.shifts
        gradients, curvatures = self.derivatives[:, 1:-1, 0], np.maximum(self.derivatives[:, 1:-1, 1], 0)
        if includes_common:
            local_sums = np.array([gradients.sum(axis=0), curvatures.sum(axis=0)])
            gradient, curvature = self.users.communicator.all_reduce_sum("threshold derivatives", local_sums)
            thresholds = _enforce_order(thresholds + _compute_step(gradient, curvature + 1) / 2)
        if len(thresholds) > 1:  # With one threshold, a shift would duplicate the user's bias.
            steps = _compute_step(gradients - _SHIFT_PRECISION * shifts, curvatures + _SHIFT_PRECISION)
            shifts = as_floats(_enforce_order(thresholds + (shifts + steps)) - thresholds)
        self.shift_sums += shifts
        self.likelihood = replace(self.likelihood, thresholds=thresholds, shifts=shifts)


def _compute_step(gradient: Doubles, curvature: Doubles) -> Doubles:
    return _NEWTON_STEP_SIZE * np.clip(gradient / curvature, -0.5, 0.5)


def _enforce_order(thresholds: Doubles) -> Doubles:
    """Return increasing thresholds, in which those that are out of order are moved to their midpoint."""
    spacing = _MIN_THRESHOLD_GAP * np.arange(thresholds.shape[-1])
    upper = np.maximum.accumulate(thresholds - spacing, axis=-1)
    lower = np.minimum.accumulate((thresholds - spacing)[..., ::-1], axis=-1)[..., ::-1]
    return (upper + lower) / 2 + spacing
