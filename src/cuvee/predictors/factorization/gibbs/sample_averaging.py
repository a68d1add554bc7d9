"""The posterior mean of a chain's samples."""

from dataclasses import dataclass, replace

import numpy as np

from cuvee.arrays import Doubles, Floats, Longs, as_floats, pad_columns
from cuvee.predictors.factorization.gibbs.chain import Chain, ModeState
from cuvee.predictors.factorization.gibbs.likelihood import Likelihood
from cuvee.predictors.factorization.gibbs.time_effects import TimeEffect
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.progress import track_progress

_ENTITIES_PER_CHUNK = 4096
_WINDOW_SIZE = 10
"""The number of sweeps whose vectors are averaged directly, which is too few for their basis to rotate."""


@dataclass(frozen=True, kw_only=True)
class ModeMean:
    """The posterior mean of the parameters of one mode. Those of an entity without rows are not meaningful."""

    vectors: Floats
    bias: Floats
    score_variances: Doubles | Floats
    noise_precisions: Doubles | Floats
    effects: list[TimeEffect]


@dataclass(frozen=True)
class PosteriorMean:
    modes: tuple[ModeMean, ...]
    likelihood: Likelihood


class LowRankAverage:
    """The mean of the inner products of many samples, at a bounded rank.

    The samples' concatenated columns factorize the sum of their products, and are projected onto their principal
    directions. A sample has a row for each entity of every mode, so one projection serves every pair of modes.
    """

    def __init__(self, counts: tuple[Longs, ...], rank: int, communicator: Communicator = LOCAL_COMMUNICATOR) -> None:
        self.counts, self.rank, self.communicator = counts, rank, communicator
        self.blocks: list[Floats] = []
        self.total_weight = 0.0

    def add(self, sample: Floats, weight: float = 1.0) -> None:
        self.blocks.append(sample * np.float32(np.sqrt(weight)))
        self.total_weight += weight
        if sum(block.shape[1] for block in self.blocks) >= 3 * self.rank:
            self.blocks = [self._compress()]

    def compute_mean(self) -> Floats:
        """Return vectors of at most `rank` columns, in decreasing order of importance."""
        return self._compress() / np.float32(np.sqrt(self.total_weight))

    def _compress(self) -> Floats:
        def concatenate_blocks(rows: slice) -> Floats:
            return np.hstack([block[rows] for block in self.blocks])

        def compute_gram(rows: slice) -> Floats:
            weighted = concatenate_blocks(rows) * row_scales[rows, None]
            return weighted.T @ weighted

        # Entities are weighted by √count, and normalized so that every mode has the same total whatever its scale.
        weights = [np.sqrt(counts) for counts in self.counts]
        norms = np.split(np.square(self.blocks[-1]).sum(axis=1), np.cumsum(list(map(len, weights)))[:-1])
        normalized = [weight / (weight @ norm + 1e-12) for weight, norm in zip(weights, norms, strict=True)]
        row_scales = as_floats(np.sqrt(np.concatenate(normalized)))
        row_count = len(row_scales)
        chunks = split_range(row_count, _ENTITIES_PER_CHUNK * max(1, row_count // (32 * _ENTITIES_PER_CHUNK)))
        gram = self.communicator.all_reduce_sum(
            "sample Gram matrix", np.sum(parallel_map(compute_gram, chunks), axis=0)
        )
        directions = as_floats(np.linalg.eigh(gram)[1][:, ::-1][:, : self.rank])
        # The signs of eigenvectors can differ between processors.
        projection = self.communicator.broadcast("principal directions", directions)
        return np.concatenate(parallel_map(lambda rows: concatenate_blocks(rows) @ projection, chunks))


def run_chain(
    chain: Chain, sweep_count: int, burn_in: int, max_dim: int
) -> tuple[PosteriorMean, tuple[ModeState, ...]]:
    """Return the mean after `burn_in` sweeps, with at most `max_dim` columns, and the last window's mean state."""
    sweeps = iter(track_progress(range(sweep_count), "Sampling"))
    for _ in zip(range(burn_in), sweeps, strict=False):
        chain.sweep()
    averager = _SampleAverager(chain, max_dim)
    for sweep in sweeps:
        chain.sweep()
        # Windows are counted from the end, and a short first window is merged into the second.
        remaining = sweep_count - 1 - sweep
        is_window_end = remaining % _WINDOW_SIZE == 0 and sweep - burn_in >= _WINDOW_SIZE // 2
        averager.add_sweep(ends_window=remaining == 0 or is_window_end)
    return averager.compute_mean(), averager.build_mode_states()


class _SampleAverager:
    def __init__(self, chain: Chain, max_dim: int) -> None:
        self.chain, data = chain, chain.data
        self.mode_offsets = np.cumsum(data.sizes)[:-1]
        self.average = LowRankAverage(data.counts, max_dim, data.communicator)
        self.sweep_count = self.window_sweep_count = 0
        self.bias_sums = np.zeros(len(chain.table) - 1)
        self.variance_sums = [np.zeros(size) for size in data.sizes]
        self.precision_sums = [np.zeros(size) for size in data.sizes]
        self.window_table = np.zeros_like(chain.table)
        self.window_matrices = [np.zeros_like(prior.matrix) for prior in chain.priors]
        self.window_offsets = [np.zeros_like(prior.offset) for prior in chain.priors]
        for field in chain.fields:
            for effect in field.effects:
                effect.mean_sums[:] = 0
        if chain.ordinal:
            chain.ordinal.shift_sums[:] = 0

    def add_sweep(self, ends_window: bool) -> None:
        """Add the chain's current state. The means of a finished window remain until the next call."""
        chain = self.chain
        self.sweep_count += 1
        self.window_sweep_count += 1
        self.bias_sums += chain.table[:-1, 0]
        for mode, field in enumerate(chain.fields):
            self.variance_sums[mode] += field.score_variances
            self.precision_sums[mode] += field.noise_precisions
        means = [self.window_table, *self.window_matrices, *self.window_offsets]
        samples = [chain.table, *(prior.matrix for prior in chain.priors), *(prior.offset for prior in chain.priors)]
        for mean, sample in zip(means, samples, strict=True):
            mean += (sample - mean) / np.float32(self.window_sweep_count)
        if ends_window:
            self.average.add(self.window_table[:-1, 1 : chain.active_dim])
            self.window_sweep_count = 0

    def compute_mean(self) -> PosteriorMean:
        chain, count = self.chain, self.sweep_count
        vectors = np.split(pad_columns(self.average.compute_mean()), self.mode_offsets)
        biases = np.split(as_floats(self.bias_sums / count), self.mode_offsets)
        modes = tuple(
            ModeMean(
                vectors=vectors[mode],
                bias=biases[mode],
                score_variances=self.variance_sums[mode] / count,
                noise_precisions=self.precision_sums[mode] / count,
                effects=[effect.build_effect(effect.mean_sums / count) for effect in field.effects],
            )
            for mode, field in enumerate(chain.fields)
        )
        if ordinal := chain.ordinal:
            return PosteriorMean(modes, replace(ordinal.likelihood, shifts=as_floats(ordinal.shift_sums / count)))
        return PosteriorMean(modes, chain.likelihood)

    def build_mode_states(self) -> tuple[ModeState, ...]:
        chain = self.chain
        vectors = np.split(self.window_table[:-1, : chain.active_dim], self.mode_offsets)
        return tuple(
            ModeState(
                vectors=vectors[mode].copy(),
                prior=replace(prior.build_prior(), matrix=self.window_matrices[mode], offset=self.window_offsets[mode]),
                noise_prior=chain.noise_priors[mode],
            )
            for mode, prior in enumerate(chain.priors)
        )
