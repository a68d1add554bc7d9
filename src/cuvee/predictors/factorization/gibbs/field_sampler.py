"""The observations grouped by one mode, and the draws of that mode's vectors, time effects and noise precisions."""

import numpy as np

from cuvee.arrays import LANES, Codes, Doubles, Floats, Longs, allocate_aligned, as_floats
from cuvee.data.dataset import Dataset
from cuvee.kernels.gibbs import StepParameters, draw_vectors, scale_weights, sum_squares
from cuvee.kernels.normal_equations import BATCH
from cuvee.predictors.factorization.gibbs.time_effects import PERIODS, EffectSampler, TimeEffect
from cuvee.stored import stored
from cuvee.utils.collectives import Communicator
from cuvee.utils.parallel import split_by_work

type EffectStatistics = list[tuple[float, float]]
"""For each time effect, its effective degrees of freedom and its sum of squares."""

_ROWS_PER_CHUNK = 40_000
_ROWS_PER_SOLVE = 50
"""The number of rows that cost about as much as one Cholesky solve."""
_MAX_RELATIVE_PRECISION = 10
"""Without this bound, a user whose ratings are all equal would get an unbounded weight."""


@stored("cuvee.noise_prior")
class NoisePrior:
    """The Gamma prior of the entities' noise precisions."""

    mean: float
    shape: float

    def refit(self, precisions: Floats, learns_mean: bool, communicator: Communicator) -> NoisePrior:
        """Return the maximum-likelihood prior of `precisions`, in Thom's approximation."""
        count = len(precisions)
        mean = communicator.all_reduce_mean("mean noise precision", precisions.mean(), count)
        mean_log = communicator.all_reduce_mean("mean log noise precision", np.log(precisions).mean(), count)
        log_ratio = max(np.log(mean) - mean_log, 1e-3)
        shape = max((1 + np.sqrt(1 + 4 * log_ratio / 3)) / (4 * log_ratio), 2.0)
        return NoisePrior(mean=min(mean, 1e3) if learns_mean else self.mean, shape=float(shape))


class FieldSampler:
    """Draws the parameters of one mode, given all others.

    `partner_rows` holds, for each paired mode, the row of `table` that multiplies this mode's `vectors` in each
    observation.
    """

    def __init__(self, data: Dataset, mode: int, partner_rows: list[Codes], table: Floats, vectors: Floats) -> None:
        self.indptr, self.rows = data.group_by(mode)
        self.communicator = data.communicator
        self.counts = data.counts[mode]
        self.active_codes = np.flatnonzero(self.counts)
        self.row_fractions = as_floats(self.counts / max(data.total_row_count, 1))
        self.partner_rows = tuple(table_rows[self.rows] for table_rows in partner_rows)
        self.table, self.vectors = table, vectors
        self.chunks = split_by_work(self.indptr, _ROWS_PER_CHUNK * max(1, len(data) // 2_000_000), _ROWS_PER_SOLVE)
        self.observations = np.empty((len(data), 2), np.float32)
        self.prior_means = allocate_aligned(*vectors.shape)
        self.prior_precision = as_floats(np.eye(vectors.shape[1]))
        self.second_moments = np.zeros(vectors.shape[1], np.float32)
        self.active_dim = 0
        self.score_variances = np.zeros(len(vectors), np.float32)
        self.squared_residuals = np.zeros(len(vectors))
        self.noise_precisions = np.ones(len(vectors), np.float32)
        """Each entity's factor in the noise precision of its rows."""
        self.effects: list[EffectSampler] = []
        if data.time is not None:
            time = data.time[self.rows]
            self.effects = [EffectSampler(self.indptr, time, period) for period in PERIODS.get(mode, ())]

    def set_prior(self, means: Floats, covariance: Doubles, second_moments: Floats) -> None:
        """Set the prior of the entities with rows, and the mean square of the multiplier of each dimension."""
        self.active_dim = dim = len(covariance)
        self.prior_means[self.active_codes, :dim] = means
        self.prior_precision[:dim, :dim] = np.linalg.inv(covariance)
        self.second_moments[:dim] = second_moments

    def draw_chunk(self, chunk: slice, seed: int, step_parameters: StepParameters) -> EffectStatistics:
        """Draw the vectors and the time effects of the entities in `chunk`."""
        inputs = self._get_inputs(chunk)
        prior = self.prior_means[chunk], self.prior_precision, self.second_moments, self.active_dim
        variances = self.score_variances[chunk]
        draw_vectors(*inputs, self.vectors[chunk], *prior, seed, step_parameters, variances, *self._allocate_scratch())
        statistics = [
            effect.draw(chunk, self.observations, seed + index, step_parameters)
            for index, effect in enumerate(self.effects, 1)
        ]
        sum_squares(inputs[0], self.observations, self.squared_residuals[chunk])
        return statistics

    def finish_draw(
        self, statistics: list[EffectStatistics], step_parameters: StepParameters, rng: np.random.Generator
    ) -> Doubles:
        """Return the statistics of each time effect over all entities, given those of every chunk."""
        return self.communicator.all_reduce_sum("time effect statistics", np.sum(statistics, axis=0))

    def draw_noise_precisions(self, prior: NoisePrior, rng: np.random.Generator | None = None) -> None:
        """Draw each noise precision from its Gamma conditional, or take the conditional mean if `rng` is None."""
        shape = prior.shape + self.counts / 2
        rate = prior.shape / prior.mean + self.squared_residuals / self.noise_precisions / 2
        precisions = (rng.standard_gamma(shape) if rng else shape) / rate
        self.set_noise_precisions(as_floats(np.minimum(precisions, _MAX_RELATIVE_PRECISION * prior.mean)))

    def set_noise_precisions(self, precisions: Floats) -> None:
        scale_weights(self.indptr, self.observations, precisions / self.noise_precisions)
        self.noise_precisions = precisions

    def build_signals(
        self, score_variances: Doubles | Floats, noise_precisions: Doubles | Floats, effects: list[TimeEffect]
    ) -> dict[str, Floats]:
        """Return `Embedding.signals`. An entity's mean time effect over its rows stands for a missing time."""
        mean_effects = np.zeros(len(score_variances))
        for sampler, effect in zip(self.effects, effects, strict=True):
            cumulative = np.concatenate([[0], np.cumsum(effect.values * np.diff(sampler.run_indptr))])
            mean_effects += np.diff(cumulative[effect.indptr]) / np.maximum(self.counts, 1)
        return {
            "posterior_variance": as_floats(score_variances),
            "noise": as_floats(1 / noise_precisions),
            "mean_time_effect": as_floats(mean_effects),
        }

    def _get_inputs(self, chunk: slice) -> tuple[Longs, tuple[Codes, ...], Floats, Floats]:
        return self.indptr[chunk.start : chunk.stop + 1], self.partner_rows, self.observations, self.table

    def _allocate_scratch(self) -> tuple[Floats, tuple[int, ...]]:
        padded_dim = self.table.shape[1]
        return allocate_aligned(BATCH + padded_dim + 4, padded_dim), (0,) * (padded_dim // LANES)
