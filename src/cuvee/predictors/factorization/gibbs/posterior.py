"""The state of a fitted Gibbs solver, with which it predicts, folds in users and continues its chain."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Queries
from cuvee.predictors.factorization.factors import Embedding, Factors
from cuvee.predictors.factorization.gibbs.chain import Chain, InitialState, ModeState, draw_initial_states
from cuvee.predictors.factorization.gibbs.embeddings import build_embeddings
from cuvee.predictors.factorization.gibbs.fold_in import UserProblem, iterate_conditional_means
from cuvee.predictors.factorization.gibbs.likelihood import (
    Likelihood,
    LinearLikelihood,
    OrdinalLikelihood,
    OrdinalSampler,
    create_likelihood,
)
from cuvee.predictors.factorization.gibbs.moving_average import average_posterior_means, compute_average_weights
from cuvee.predictors.factorization.gibbs.prior import build_prior_features
from cuvee.predictors.factorization.gibbs.sample_averaging import ModeMean, PosteriorMean, run_chain
from cuvee.predictors.factorization.gibbs.time_effects import TimeEffect
from cuvee.predictors.factorization.warm_start import (
    Sketches,
    check_sketches,
    compute_rotation,
    compute_sketches,
    compute_total_fraction,
    estimate_changed_fractions,
    pad_rows,
    rotate_embedding,
    select_sketches,
)
from cuvee.protocols import Estimates
from cuvee.stored import require, stored
from cuvee.utils.collectives import Communicator

BURN_IN_DIVISOR = 6
"""The first 1 / BURN_IN_DIVISOR of the sweeps is not averaged."""
_MAX_INCREMENTAL_UPDATES = 14
"""The errors of short chains accumulate, so after this many the next update starts a new chain."""
_MIN_UPDATE_FRACTION = 0.25
"""An update runs this fraction of a fit's sweeps, plus the fraction of the rows that changed."""
_MIN_UPDATE_SWEEPS = 4
_MAX_SCALE_RATIO = 1.5
"""If the standard deviation of the target changes by more than this factor, an update standardizes it again."""
_SIGNAL_SOURCES = {
    "user doubt": ("posterior_variance", USER),
    "item doubt": ("posterior_variance", ITEM),
    "user noise": ("noise", USER),
    "item noise": ("noise", ITEM),
}
"""For the name under which blends store each meta-feature, its key in `Embedding.signals` and its mode."""


@stored("cuvee.gibbs_posterior")
class Posterior:
    sweep_count: int
    uses_history: bool
    prefers_ordinal: bool
    likelihood: Likelihood
    mode_states: tuple[ModeState, ...]
    effects: tuple[tuple[TimeEffect, ...], ...]
    """By mode."""
    user_basis: Floats
    """The linear map from a user's vector in the chain's coordinates to those of the averaged vectors."""
    user_second_moments: Floats
    signal_moments: Floats
    """The mean and the standard deviation of the logarithm of each meta-feature."""
    sketches: tuple[Sketches, ...] | None
    """By mode, of the training rows. If None, an update treats all rows as changed."""
    update_count: int = 0
    """The number of updates since the last chain of full length."""

    def compute_estimates(self, factors: Factors, queries: Queries, scores: Floats) -> Estimates:
        def get_signal(name: str, mode: int) -> Floats:
            return factors.embeddings[mode].signals[name][queries.codes[mode]]

        modes = range(len(factors.embeddings))
        known_effects, effect_variances = self._sum_time_effects(queries, modes)
        noise_variances = get_signal("noise", USER) * get_signal("noise", ITEM)
        score_variances = sum(get_signal("posterior_variance", mode) for mode in modes)
        variances, user_codes = as_floats(noise_variances + score_variances + effect_variances), queries.codes[USER]
        is_time_missing = np.isnan(queries.time) if queries.time is not None else True
        effects = np.where(is_time_missing, sum(get_signal("mean_time_effect", mode) for mode in modes), known_effects)

        name = "probit factorization" if self.prefers_ordinal else "factorization"
        values = {name: self.likelihood.compute_expectation(scores + effects, variances, user_codes)}
        signals = {
            label: (np.log(get_signal(*source) + 1e-6) - mean) / std
            for (label, source), (mean, std) in zip(_SIGNAL_SOURCES.items(), self.signal_moments, strict=True)
        }
        if any(self.effects):
            values[f"{name}, timeless"] = self.likelihood.compute_expectation(scores, variances, user_codes)
            prior_variance = sum(1 / effect.precision for mode_effects in self.effects for effect in mode_effects)
            signals["time doubt"] = effect_variances / prior_variance
        return Estimates(values, signals)

    def fold_in_users(self, factors: Factors, history: Dataset) -> Factors:
        """Return the factors with the conditional means of the users of `history`, given all other parameters."""
        if not any(self.effects):
            history = replace(history, time=None)
        state, user_count, likelihood = self.mode_states[USER], history.sizes[USER], self.likelihood
        problem = UserProblem(factors, history, self.user_basis)
        other_effects, _ = self._sum_time_effects(history.queries, range(ITEM, len(history.modes)))
        field = problem.create_sampler(likelihood.compute_latent(history.target), other_effects)
        prior_means = state.prior.compute_means(build_prior_features(history, USER, self.uses_history), user_count)
        field.set_prior(prior_means[field.active_codes], state.prior.covariance, self.user_second_moments)
        for sampler, effect in zip(field.effects, self.effects[USER], strict=False):
            sampler.precision = effect.precision
        ordinal = None
        if isinstance(likelihood, OrdinalLikelihood):
            shifts = np.zeros((user_count, len(likelihood.thresholds)), np.float32)
            ordinal = OrdinalSampler(replace(likelihood, shifts=shifts), field, history)
        iterate_conditional_means(field, state.noise_prior, ordinal)

        effects = [sampler.build_effect(sampler.values) for sampler in field.effects]
        users = problem.build_embedding(field, effects)
        effects = effects or [effect.take(as_codes([UNKNOWN])).extend(user_count) for effect in self.effects[USER]]
        posterior = replace(
            self,
            effects=(tuple(effects), *self.effects[USER + 1 :]),
            likelihood=ordinal.likelihood if ordinal else likelihood,
        )
        return replace(factors.replace_embedding(USER, users), state=posterior)

    def refit(self, factors: Factors, data: Dataset, seed: int) -> Factors:
        """Continue the chain on `data`, average its samples with `factors`, and keep the basis of the vectors."""
        likelihood = self._continue_likelihood(data)
        has_same_features = all(
            _count_features(embedding) == (mode.features.matrix.column_count if mode.features else 0)
            for embedding, mode in zip(factors.embeddings, data.modes, strict=True)
        )
        restarts = self.update_count >= _MAX_INCREMENTAL_UPDATES
        likelihood = None if restarts else likelihood
        is_incremental = likelihood is not None and has_same_features
        previous_sketches = self.sketches if is_incremental else None
        changed_fractions = estimate_changed_fractions(previous_sketches, compute_sketches(data), data)
        total_fraction = compute_total_fraction(changed_fractions, data)
        sweep_fraction = _MIN_UPDATE_FRACTION + total_fraction
        sweep_count = min(max(round(sweep_fraction * self.sweep_count), _MIN_UPDATE_SWEEPS), self.sweep_count)
        burn_in = min(max(sweep_count // BURN_IN_DIVISOR, 1), sweep_count - 1)

        previous = self._extend_mean(factors, data, likelihood or create_likelihood(data, self.prefers_ordinal))
        rng, rank = np.random.default_rng(seed), len(self.user_basis)
        states = draw_initial_states(data, rank, rng) if restarts else self._adapt_mode_states(factors, data)
        initial = InitialState(states, previous.likelihood)
        if likelihood:
            noise_precisions = tuple(as_floats(mean.noise_precisions) for mean in previous.modes[: ITEM + 1])
            effects = tuple(tuple(mean.effects) for mean in previous.modes)
            initial = initial._replace(noise_precisions=noise_precisions, effects=effects)
        chain = Chain(data, factors.structure, initial, self.uses_history, rng)
        active_dim = max(factors.active_dim, chain.active_dim - 1)
        current, mode_states = run_chain(chain, sweep_count, burn_in, active_dim)

        decay, validities = compute_average_weights(changed_fractions, total_fraction, sweep_count, self.sweep_count)
        mean = average_posterior_means(previous, current, decay, validities, data, active_dim)
        embeddings = build_embeddings(chain, mean)
        rotation = compute_rotation(embeddings[ITEM].vectors, factors.embeddings[ITEM].vectors, active_dim)
        rotation = data.communicator.broadcast("Gibbs basis", rotation)
        embeddings = tuple(rotate_embedding(embedding, rotation) for embedding in embeddings)
        settings = self.sweep_count, self.uses_history, self.prefers_ordinal
        update_count = self.update_count + 1 if is_incremental else 0
        return build_factors(chain, embeddings, mean, mode_states, *settings, update_count)

    def select_entities(self, factors: Factors, mode: int, codes: Codes) -> Self:
        states, effects, likelihood = list(self.mode_states), list(self.effects), self.likelihood
        states[mode] = replace(states[mode], vectors=states[mode].vectors[codes])
        effects[mode] = tuple(effect.take(codes) for effect in effects[mode])
        if mode == USER and isinstance(likelihood, OrdinalLikelihood):
            likelihood = replace(likelihood, shifts=likelihood.shifts[codes])
        if self.uses_history and mode <= ITEM:
            # The last rows of the other mode's feature map belong to the entities of this one.
            other_mode, size = USER + ITEM - mode, factors.sizes[mode]
            prior = states[other_mode].prior
            matrix = np.vstack([prior.matrix[:-size], prior.matrix[-size:][codes]])
            states[other_mode] = replace(states[other_mode], prior=replace(prior, matrix=matrix))
        sketches = select_sketches(self.sketches, mode, codes)
        return replace(
            self, mode_states=tuple(states), effects=tuple(effects), likelihood=likelihood, sketches=sketches
        )

    def check_factors(self, factors: Factors) -> None:
        sizes, active_dim = factors.sizes, len(self.user_basis) + 1
        require(len(self.effects) == len(self.mode_states) == len(sizes), "Posterior.mode_states and the modes")
        has_valid_basis = self.user_basis.shape[1:] == factors.embeddings[USER].vectors.shape[1:]
        require(has_valid_basis and self.user_second_moments.shape == (active_dim,), "the user arrays of Posterior")
        for size, effects, state in zip(sizes, self.effects, self.mode_states, strict=True):
            require(all(len(effect.indptr) == size + 1 for effect in effects), "Posterior.effects and the mode sizes")
            is_valid = state.vectors.shape == (size, active_dim) and len(state.prior.offset) == active_dim
            require(is_valid, "Posterior.mode_states and the mode sizes")
        check_sketches(self.sketches, sizes)

    def _sum_time_effects(self, queries: Queries, modes: Iterable[int]) -> tuple[Floats, Floats]:
        """Return each query's sum of the effects that have training rows, and the prior variance of the others."""
        sums, variances = np.zeros((2, len(queries)), np.float32)
        for mode in modes:
            for effect in self.effects[mode]:
                if queries.time is None:
                    variances += 1 / effect.precision
                    continue
                values = effect.find_values_at(queries.codes[mode], queries.time)
                is_missing = np.isnan(values)
                sums += np.where(is_missing, 0, values)
                variances += is_missing / np.float32(effect.precision)
        return sums, variances

    def _continue_likelihood(self, data: Dataset) -> Likelihood | None:
        """Return a likelihood for `data` under which the scores keep their scale, or None if there is none."""
        old, new = self.likelihood, create_likelihood(data, self.prefers_ordinal)
        if isinstance(old, OrdinalLikelihood) and isinstance(new, OrdinalLikelihood):
            has_same_levels = np.array_equal(old.levels, new.levels)
            return replace(old, shifts=pad_rows(old.shifts, data.sizes[USER])) if has_same_levels else None
        if isinstance(old, LinearLikelihood) and isinstance(new, LinearLikelihood):
            has_similar_scale = 1 / _MAX_SCALE_RATIO < new.scale / old.scale < _MAX_SCALE_RATIO
            return replace(new, mean=old.mean, scale=old.scale) if has_similar_scale else None
        return None

    def _extend_mean(self, factors: Factors, data: Dataset, likelihood: Likelihood) -> PosteriorMean:
        """Return the posterior mean in `factors`, with default parameters for the new entities of `data`."""
        modes = tuple(
            ModeMean(
                vectors=pad_rows(embedding.vectors, size),
                bias=pad_rows(embedding.bias, size),
                score_variances=pad_rows(embedding.signals["posterior_variance"], size),
                noise_precisions=pad_rows(1 / embedding.signals["noise"], size, state.noise_prior.mean),
                effects=[effect.extend(size) for effect in effects],
            )
            for embedding, size, state, effects in zip(
                factors.embeddings, data.sizes, self.mode_states, self.effects, strict=True
            )
        )
        return PosteriorMean(modes, likelihood)

    def _adapt_mode_states(self, factors: Factors, data: Dataset) -> tuple[ModeState, ...]:
        """Return `mode_states` for the feature tables of `data`."""
        states = []
        for state, embedding, mode in zip(self.mode_states, factors.embeddings, data.modes, strict=True):
            prior = state.prior.replace_table_features(_count_features(embedding), mode.features)
            states.append(replace(state, prior=prior))
        return tuple(states)


def build_factors(
    chain: Chain,
    embeddings: tuple[Embedding, ...],
    mean: PosteriorMean,
    mode_states: tuple[ModeState, ...],
    sweep_count: int,
    uses_history: bool,
    prefers_ordinal: bool,
    update_count: int = 0,
) -> Factors:
    """Return the fitted model of a finished `chain`, with the given solver settings for later updates."""
    data = chain.data
    posterior = Posterior(
        sweep_count=sweep_count,
        uses_history=uses_history,
        prefers_ordinal=prefers_ordinal,
        likelihood=mean.likelihood,
        mode_states=mode_states,
        effects=tuple(tuple(mode_mean.effects) for mode_mean in mean.modes),
        user_basis=_fit_linear_map(mode_states[USER].vectors[:, 1:], embeddings[USER].vectors, data.communicator),
        user_second_moments=chain.compute_second_moments(USER),
        signal_moments=_compute_signal_moments(embeddings, data),
        sketches=compute_sketches(data),
        update_count=update_count,
    )
    return Factors(structure=chain.structure, mean=0.0, embeddings=embeddings, state=posterior)


def _count_features(embedding: Embedding) -> int:
    return len(embedding.feature_map.matrix) if embedding.feature_map else 0


def _fit_linear_map(inputs: Floats, outputs: Floats, communicator: Communicator) -> Floats:
    gram = communicator.all_reduce_sum("user basis Gram matrix", inputs.T @ inputs).astype(np.float64)
    rhs = communicator.all_reduce_sum("user basis right-hand side", inputs.T @ outputs)
    return as_floats(np.linalg.solve(gram + np.eye(len(gram)) * (1e-5 * np.trace(gram) + 1e-12), rhs))


def _compute_signal_moments(embeddings: tuple[Embedding, ...], data: Dataset) -> Floats:
    """Return the mean and the standard deviation, over the rows, of the logarithm of each meta-feature.

    They depend on the length of the chain, and a blend that is fitted on short chains is applied to a long one.
    """
    moments = []
    for name, mode in _SIGNAL_SOURCES.values():
        logs, counts = np.log(embeddings[mode].signals[name] + 1e-6), data.counts[mode]
        all_reduce_mean = data.get_entity_communicator(mode).all_reduce_mean
        mean = np.float64(all_reduce_mean("signal mean", np.average(logs, weights=counts), counts.sum()))
        variance = all_reduce_mean("signal variance", np.average(np.square(logs - mean), weights=counts), counts.sum())
        moments.append([mean, np.sqrt(variance) + 1e-3])
    return as_floats(moments)
