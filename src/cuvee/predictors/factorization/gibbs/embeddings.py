"""The embeddings of a posterior mean, including the parameters of cold-start entities."""

import numpy as np

from cuvee.arrays import Floats, Longs, as_floats
from cuvee.data.dataset import Features
from cuvee.kernels.gibbs import CONDITIONAL_MEAN
from cuvee.predictors.factorization.factors import Embedding, FeatureMap
from cuvee.predictors.factorization.gibbs.chain import Chain
from cuvee.predictors.factorization.gibbs.prior import Prior, PriorSampler
from cuvee.predictors.factorization.gibbs.sample_averaging import PosteriorMean
from cuvee.utils.collectives import Communicator

_COLD_START_ITERATIONS = 16


def build_embeddings(chain: Chain, posterior_mean: PosteriorMean) -> tuple[Embedding, ...]:
    """Return each mode's embedding. This overwrites the parameters in `posterior_mean` of entities without rows."""
    data = chain.data

    def build_embedding(task: tuple[int, np.random.Generator]) -> Embedding:
        mode, rng = task
        field, features, mean = chain.fields[mode], data.modes[mode].features, posterior_mean.modes[mode]
        vectors, bias, variances, is_cold = mean.vectors, mean.bias, mean.score_variances, field.counts == 0
        leading_columns = np.column_stack([bias, vectors[:, : chain.active_dim - 1]])
        communicator = data.get_entity_communicator(mode)
        feature_map = _fit_cold_start_map(features, field.counts, leading_columns, vectors.shape[1], rng, communicator)
        cold_parameters = feature_map(features)[is_cold] if features else feature_map.offset[None]
        bias[is_cold], vectors[is_cold] = cold_parameters[:, 0], cold_parameters[:, 1:]
        variances[is_cold] = np.diag(chain.priors[mode].covariance) @ chain.compute_second_moments(mode)
        signals = field.build_signals(variances, mean.noise_precisions, mean.effects)
        return Embedding(vectors=vectors, bias=bias, feature_map=feature_map if features else None, signals=signals)

    return tuple(data.communicator.map_in_order(build_embedding, enumerate(chain.shared_rng.spawn(len(data.modes)))))


def _fit_cold_start_map(
    features: Features | None,
    counts: Longs,
    parameters: Floats,
    padded_dim: int,
    rng: np.random.Generator,
    communicator: Communicator,
) -> FeatureMap:
    """Return the prior mean of `parameters` given the feature table alone.

    The chain's prior also has implicit-feedback features, which a cold-start entity lacks. The offset weights entities
    by √count: most new entities have few rows, but those with many are queried more often.
    """
    active_dim = parameters.shape[1]
    matrix = np.zeros((features.matrix.column_count if features else 0, padded_dim + 1), np.float32)
    weights = as_floats(np.sqrt(counts) / communicator.all_reduce_sum("cold-start weight", np.sqrt(counts).sum()))
    offset = np.pad(weights @ parameters, (0, padded_dim + 1 - active_dim))
    if features:
        active_codes = np.flatnonzero(counts)
        sampler = PriorSampler(features, active_codes, Prior.create_uninformative(active_dim), communicator)
        active_parameters, averaged_count = parameters[active_codes], _COLD_START_ITERATIONS // 2
        for iteration in range(_COLD_START_ITERATIONS):
            sampler.draw(active_parameters, CONDITIONAL_MEAN, rng)
            if iteration >= _COLD_START_ITERATIONS - averaged_count:
                matrix[:, :active_dim] += sampler.matrix / averaged_count
        offset -= weights @ features.matrix.scipy @ matrix
    return FeatureMap(matrix=matrix, offset=communicator.all_reduce_sum("cold-start offset", offset))
