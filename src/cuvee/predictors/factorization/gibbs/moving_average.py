"""The exponential moving average of posterior means over successive updates.

An update runs few sweeps, so its mean alone has more Monte Carlo error than that of a full fit. The previous mean is
still valid for an entity whose rows have not changed, and is retained to the extent that they have not.
"""

from dataclasses import replace

import numpy as np

from cuvee.arrays import Doubles, Floats, as_floats, pad_columns
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.sparse import expand_indptr
from cuvee.predictors.factorization.gibbs.likelihood import Likelihood, OrdinalLikelihood
from cuvee.predictors.factorization.gibbs.sample_averaging import LowRankAverage, ModeMean, PosteriorMean
from cuvee.predictors.factorization.gibbs.time_effects import TimeEffect
from cuvee.predictors.factorization.warm_start import compute_rotation
from cuvee.utils.collectives import Communicator

_FORGETTING_RATE = 10
"""The weight of the new samples for an unchanged entity, as a multiple of the fraction of all rows that changed."""


def compute_average_weights(
    changed_fractions: list[Floats], total_fraction: float, sweep_count: int, fit_sweep_count: int
) -> tuple[float, list[Floats]]:
    """Return `decay` and `validities` for an update of `sweep_count` sweeps.

    Changing a fraction f of an entity's rows moves its mean by about f posterior variances, and the Monte Carlo
    variance of n sweeps is 1 / n of one, so the previous mean is useful only if f · n is small. Unchanged entities
    follow the new samples only as fast as the data change, which keeps their vectors stable.
    """
    min_decay = fit_sweep_count / (fit_sweep_count + sweep_count)
    decay = max(1 - _FORGETTING_RATE * total_fraction, min_decay)
    validities = [
        as_floats(np.where(fractions > 0, min_decay / decay * (1 - fractions) ** sweep_count, 1))
        for fractions in changed_fractions
    ]
    return decay, validities


def average_posterior_means(
    previous: PosteriorMean,
    current: PosteriorMean,
    decay: float,
    validities: list[Floats],
    data: Dataset,
    active_dim: int,
) -> PosteriorMean:
    """Return the mean whose scores are `decay` times those of `previous` plus 1 − `decay` times those of `current`.

    Both have the same entities. `validities` holds, for each mode, a weight from 0 to 1 for each entity's parameters in
    `previous`; the rest is taken from `current`. The vectors of the result have `active_dim` columns before padding.
    """
    counts, communicator = data.counts, data.communicator
    padded_dim = previous.modes[ITEM].vectors.shape[1]
    vectors = [np.pad(mean.vectors, ((0, 0), (0, padded_dim - mean.vectors.shape[1]))) for mean in current.modes]
    rotation = compute_rotation(vectors[ITEM], previous.modes[ITEM].vectors, active_dim)
    rotation = communicator.broadcast("basis of the previous mean", rotation)
    refreshed = [
        _refresh_parameters(
            np.column_stack([previous.modes[mode].bias, previous.modes[mode].vectors]),
            np.column_stack([current.modes[mode].bias, vectors[mode] @ rotation]),
            validities[mode],
            data.get_entity_communicator(mode),
        )
        for mode in range(len(counts))
    ]
    average = LowRankAverage(counts, active_dim, communicator)
    average.add(np.concatenate(refreshed)[:, 1 : active_dim + 1], decay)
    average.add(np.concatenate(vectors)[:, :active_dim], 1 - decay)
    averaged_vectors = np.split(pad_columns(average.compute_mean()), np.cumsum(list(map(len, counts)))[:-1])

    modes = []
    for mode, (old, new) in enumerate(zip(previous.modes, current.modes, strict=True)):
        weights = decay * validities[mode]
        effects = [_average_effects(*pair, weights) for pair in zip(old.effects, new.effects, strict=False)]
        mean = ModeMean(
            vectors=averaged_vectors[mode],
            bias=_interpolate(refreshed[mode][:, 0], new.bias, decay),
            score_variances=_interpolate(old.score_variances, new.score_variances, weights),
            noise_precisions=_interpolate(old.noise_precisions, new.noise_precisions, weights),
            effects=effects or new.effects,
        )
        modes.append(mean)
    likelihood = _average_likelihoods(previous.likelihood, current.likelihood, decay * validities[USER], data)
    return PosteriorMean(tuple(modes), likelihood)


def _refresh_parameters(previous: Floats, current: Floats, validities: Floats, communicator: Communicator) -> Floats:
    """Return `previous`, with each entity's invalid part replaced by its row of `current`.

    Scores are invariant under affine maps of one mode with the inverse maps of the others, and the chain drifts along
    these. `current` is therefore first mapped to the coordinates of `previous`, by a ridge regression on the valid
    entities whose prior mean is the identity.
    """
    inputs = np.column_stack([np.ones(len(current), np.float32), current[:, 1:]])
    weighted_inputs = inputs.T * validities
    gram = communicator.all_reduce_sum("drift Gram matrix", weighted_inputs @ inputs).astype(np.float64)
    rhs = communicator.all_reduce_sum("drift right-hand side", weighted_inputs @ (previous - current))
    local_mean_square = np.square(inputs[:, 1:]).sum(axis=1).mean()
    mean_square = communicator.all_reduce_mean("mean squared norm", local_mean_square, len(inputs)) + 1e-12
    ridge = np.diag([1.0, *[mean_square] * (len(gram) - 1)])
    correction = as_floats(np.linalg.solve(gram + ridge, rhs))
    return _interpolate(previous, current + inputs @ correction, validities[:, None])


def _average_effects(previous: TimeEffect, current: TimeEffect, weights: Floats) -> TimeEffect:
    previous_values = previous.find_values_like(current)
    previous_values = np.where(np.isnan(previous_values), current.values, previous_values)
    return replace(
        current, values=_interpolate(previous_values, current.values, weights[expand_indptr(current.indptr)])
    )


def _average_likelihoods(previous: Likelihood, current: Likelihood, weights: Floats, data: Dataset) -> Likelihood:
    if not (isinstance(previous, OrdinalLikelihood) and isinstance(current, OrdinalLikelihood)):
        return current
    local_weight = np.average(weights, weights=data.counts[USER])
    mean_weight = data.communicator.all_reduce_mean("weight of the previous mean", local_weight, len(data))
    return replace(
        current,
        thresholds=mean_weight * previous.thresholds + (1 - mean_weight) * current.thresholds,
        shifts=_interpolate(previous.shifts, current.shifts, weights[:, None]),
    )


def _interpolate(previous: Doubles | Floats, current: Doubles | Floats, previous_weight: Floats | float) -> Floats:
    return as_floats(current + previous_weight * (previous - current))
