"""The state of the Markov chain, and one sweep over it."""

import math
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Codes, Floats, allocate_aligned, as_codes, as_floats, round_up_to_lanes
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.kernels.gibbs import INDEPENDENT_DRAW, RESIDUAL, WEIGHT, gather_words
from cuvee.kernels.indexing import add_pair_dots
from cuvee.predictors.factorization.factors import Structure
from cuvee.predictors.factorization.gibbs.distributed import DistributedFieldSampler
from cuvee.predictors.factorization.gibbs.field_sampler import EffectStatistics, FieldSampler, NoisePrior
from cuvee.predictors.factorization.gibbs.likelihood import Likelihood, OrdinalLikelihood, OrdinalSampler
from cuvee.predictors.factorization.gibbs.prior import Prior, PriorSampler, build_prior_features, draw_seed
from cuvee.predictors.factorization.gibbs.time_effects import TimeEffect, compute_buckets
from cuvee.stored import stored
from cuvee.utils.parallel import parallel_map

_RELAXATION = 1.8
"""The factor of Adler's over-relaxation, which makes the noise of consecutive sweeps negatively correlated."""
_OVER_RELAXED_DRAW = _RELAXATION, math.sqrt(1 - (1 - _RELAXATION) ** 2)
_INDEPENDENT_SWEEPS = 4
"""The first sweeps are not over-relaxed, because the error of the initial state would oscillate."""


@stored("cuvee.gibbs_mode_state")
class ModeState:
    """The state of the chain in one mode."""

    vectors: Floats
    """The bias in column 0, followed by the vector."""
    prior: Prior
    noise_prior: NoisePrior


class InitialState(NamedTuple):
    """The state from which a chain starts. Entities beyond the end of `ModeState.vectors` start at zero."""

    modes: tuple[ModeState, ...]
    likelihood: Likelihood
    noise_precisions: tuple[Floats, ...] = ()
    """By mode. If empty, all are 1."""
    effects: tuple[tuple[TimeEffect, ...], ...] = ()
    """By mode. If empty, all are 0."""


def draw_initial_states(data: Dataset, rank: int, rng: np.random.Generator) -> tuple[ModeState, ...]:
    """Return small random vectors and vague priors for each mode."""
    return tuple(
        ModeState(
            vectors=as_floats(rng.normal(0, 0.05, (size, rank + 1))),
            prior=Prior.create_uninformative(rank + 1),
            noise_prior=NoisePrior(mean=1.0, shape=5.0 if mode == USER else 30.0),
        )
        for mode, size in enumerate(data.sizes)
    )


class Chain:
    """A Gibbs sampler. The parameters of all modes are rows of one table, with the bias in column 0."""

    def __init__(
        self, data: Dataset, structure: Structure, initial: InitialState, uses_history: bool, rng: np.random.Generator
    ) -> None:
        self.data, self.structure, self.likelihood = data, structure, initial.likelihood
        self.shared_rng, self.local_rng = data.communicator.create_generators(rng)
        self.sweep_count, self.step_parameters = 0, INDEPENDENT_DRAW
        self.active_dim = initial.modes[USER].vectors.shape[1]
        self.noise_priors = [state.noise_prior for state in initial.modes]
        offsets = np.cumsum([0, *data.sizes]).tolist()
        # The last row stays zero. It is the partner of a mode that is in no pair.
        self.table = allocate_aligned(offsets[-1] + 1, round_up_to_lanes(self.active_dim))
        table_rows = [as_codes(codes + offset) for codes, offset in zip(data.codes, offsets, strict=False)]

        def create_samplers(mode: int) -> tuple[FieldSampler, PriorSampler]:
            partner_rows = [table_rows[other] for other in structure.get_paired_modes(mode)]
            partner_rows = partner_rows or [np.full_like(table_rows[0], offsets[-1])]
            communicator, state = data.get_row_communicator(mode), initial.modes[mode]
            sampler_type = FieldSampler if communicator.partition_count == 1 else DistributedFieldSampler
            field = sampler_type(data, mode, partner_rows, self.table, self.table[offsets[mode] : offsets[mode + 1]])
            codes = field.active_codes[field.active_codes < len(state.vectors)]
            field.vectors[codes, : self.active_dim] = communicator.broadcast("initial vectors", state.vectors[codes])
            features = build_prior_features(data, mode, uses_history)
            return field, PriorSampler(features, field.active_codes, state.prior, data.get_entity_communicator(mode))

        modes = range(len(data.modes))
        self.fields, self.priors = zip(*data.communicator.map_in_order(create_samplers, modes), strict=True)
        self.ordinal = None
        if isinstance(self.likelihood, OrdinalLikelihood):
            self.ordinal = OrdinalSampler(self.likelihood, self.fields[USER], data)
        self._initialize_observations(table_rows, initial)
        self.source_indices = parallel_map(self._compute_source_indices, modes)

    def sweep(self) -> None:
        """Draw every variable once."""
        self.sweep_count += 1
        self.step_parameters = _OVER_RELAXED_DRAW if self.sweep_count > _INDEPENDENT_SWEEPS else INDEPENDENT_DRAW
        for mode in range(len(self.fields)):
            self._draw_field(mode)
        tasks = enumerate(self.shared_rng.spawn(len(self.fields)))
        self.data.communicator.map_in_order(lambda task: self._draw_hyperparameters(*task), tasks)

    def compute_second_moments(self, mode: int) -> Floats:
        """Return the mean square, over the rows, of the multiplier of each dimension of `mode`."""
        second_moments = np.zeros(self.active_dim, np.float32)
        for other in self.structure.get_paired_modes(mode):
            field, communicator = self.fields[other], self.data.get_entity_communicator(other)
            local_moments = field.row_fractions @ np.square(field.vectors)
            second_moments += communicator.all_reduce_sum("second moments", local_moments)[: self.active_dim]
        second_moments[0] = 1
        return second_moments

    def _initialize_observations(self, table_rows: list[Codes], initial: InitialState) -> None:
        """Write the residuals and weights of the initial state to the last field, from which the first one reads."""
        data = self.data
        scores = as_floats(sum(self.table[:, 0][rows] for rows in table_rows))
        vectors = self.table.copy()
        vectors[:, 0] = 0
        for left, right in self.structure.pairs:
            add_pair_dots(vectors, table_rows[left], vectors, table_rows[right], scores)
        for field, codes, effects in zip(self.fields, data.codes, initial.effects, strict=False):
            for sampler, effect in zip(field.effects, effects, strict=False):
                assert data.time is not None
                sampler.precision = effect.precision
                sampler.values[:] = np.nan_to_num(effect.find_values_like(sampler.layout))
                scores += np.nan_to_num(effect.find_values(codes, compute_buckets(data.time, effect.period)))

        weights = np.ones(len(data), np.float32) if data.relative_weight is None else data.relative_weight
        for field, codes, precisions in zip(self.fields, data.codes, initial.noise_precisions, strict=False):
            field.noise_precisions = precisions
            weights = weights * precisions[codes]
        last_field = self.fields[-1]
        last_field.observations[:, RESIDUAL] = (self.likelihood.compute_latent(data.target) - scores)[last_field.rows]
        last_field.observations[:, WEIGHT] = weights[last_field.rows]

    def _compute_source_indices(self, mode: int) -> Codes:
        """Return the index of each observation of the field of `mode` in the preceding field."""
        preceding_rows = self.fields[mode - 1].rows
        indices = np.empty_like(preceding_rows)
        indices[preceding_rows] = np.arange(len(preceding_rows), dtype=np.int32)
        return indices[self.fields[mode].rows]

    def _draw_field(self, mode: int) -> None:
        field, prior = self.fields[mode], self.priors[mode]
        field.set_prior(prior.means, prior.covariance, self.compute_second_moments(mode))
        ordinal = self.ordinal if mode == USER else None
        # A residual and its weight are copied as one 64-bit word.
        source, destination = (owner.observations.view(np.int64).ravel() for owner in (self.fields[mode - 1], field))

        def draw_chunk(task: tuple[slice, int]) -> EffectStatistics:
            chunk, seed = task
            rows = slice(field.indptr[chunk.start], field.indptr[chunk.stop])
            gather_words(source, self.source_indices[mode][rows], destination[rows])
            if ordinal:
                ordinal.draw_chunk(chunk, seed - 1, 1.0)
            return field.draw_chunk(chunk, seed, self.step_parameters)

        statistics = parallel_map(draw_chunk, [(chunk, draw_seed(self.local_rng)) for chunk in field.chunks])
        totals = field.finish_draw(statistics, self.step_parameters, self.shared_rng)
        for effect, effect_totals in zip(field.effects, totals, strict=True):
            effect.update_precision(*effect_totals)
        if ordinal:
            ordinal.update_thresholds(includes_common=True)
        if mode <= ITEM:
            field.draw_noise_precisions(self.noise_priors[mode], self.local_rng if mode == USER else self.shared_rng)

    def _draw_hyperparameters(self, mode: int, rng: np.random.Generator) -> None:
        field = self.fields[mode]
        self.priors[mode].draw(field.vectors[field.active_codes, : self.active_dim], self.step_parameters, rng)
        # The mean precision is identifiable in one mode only, and under a probit in none.
        learns_mean = mode == USER and not self.ordinal
        precisions, communicator = field.noise_precisions[field.active_codes], self.data.get_entity_communicator(mode)
        self.noise_priors[mode] = self.noise_priors[mode].refit(precisions, learns_mean, communicator)
