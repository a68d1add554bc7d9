"""The conditional means of new users' parameters, given everything else in a fitted model."""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, allocate_aligned, as_codes, pad_columns, round_up_to_lanes
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Queries
from cuvee.kernels.gibbs import CONDITIONAL_MEAN, RESIDUAL, WEIGHT
from cuvee.predictors.factorization.factors import Embedding, Factors
from cuvee.predictors.factorization.gibbs.field_sampler import FieldSampler, NoisePrior
from cuvee.predictors.factorization.gibbs.likelihood import OrdinalSampler
from cuvee.predictors.factorization.gibbs.time_effects import TimeEffect

_ITERATIONS, _ORDINAL_ITERATIONS = 4, 12


class UserProblem(NamedTuple):
    """The regression of each user's rows in `history` on the vectors of the other modes of `factors`."""

    factors: Factors
    history: Dataset
    user_basis: Floats
    """The linear map from a user's vector in the chain's coordinates to the coordinates of `factors`."""

    def create_sampler(self, latent_targets: Floats, other_effects: Floats) -> FieldSampler:
        """Return a sampler of the users, given each row's latent target and the time effects of the other modes."""
        factors, history, user_basis = self
        partner_sums = np.zeros((len(history), user_basis.shape[1]), np.float32)
        for mode in factors.structure.get_paired_modes(USER):
            partner_sums += factors.embeddings[mode].vectors[history.codes[mode]]
        users = factors.embeddings[USER]
        cold_queries = Queries(codes=(np.full_like(history.codes[USER], UNKNOWN), *history.codes[USER + 1 :]))
        offsets = factors.compute_scores(cold_queries) - users.bias[UNKNOWN] - partner_sums @ users.vectors[UNKNOWN]
        offsets += other_effects

        active_dim = len(user_basis) + 1
        table = allocate_aligned(len(history), round_up_to_lanes(active_dim))
        table[:, 1:active_dim] = partner_sums @ user_basis.T
        vectors = allocate_aligned(history.sizes[USER], table.shape[1])
        field = FieldSampler(history, USER, [as_codes(np.arange(len(history)))], table, vectors)
        weights = 1 / factors.embeddings[ITEM].signals["noise"][history.codes[ITEM]]
        if history.relative_weight is not None:
            weights *= history.relative_weight
        field.observations[:, RESIDUAL] = (latent_targets - offsets)[field.rows]
        field.observations[:, WEIGHT] = weights[field.rows]
        return field

    def build_embedding(self, field: FieldSampler, effects: list[TimeEffect]) -> Embedding:
        """Return the embedding of the users of `field`. Those without rows get cold-start parameters."""
        trained, is_cold = self.factors.embeddings[USER], field.counts == 0
        vectors = pad_columns(field.vectors[:, 1 : field.active_dim] @ self.user_basis)
        bias = field.vectors[:, 0].copy()
        vectors[is_cold], bias[is_cold] = trained.vectors[UNKNOWN], trained.bias[UNKNOWN]
        if trained.feature_map and (features := self.history.modes[USER].features):
            cold_parameters = trained.feature_map(features)[is_cold]
            bias[is_cold], vectors[is_cold] = cold_parameters[:, 0], cold_parameters[:, 1:]
        variances = np.where(is_cold, trained.signals["posterior_variance"][UNKNOWN], field.score_variances)
        signals = field.build_signals(variances, field.noise_precisions, effects)
        return Embedding(vectors=vectors, bias=bias, feature_map=trained.feature_map, signals=signals)


def iterate_conditional_means(field: FieldSampler, noise_prior: NoisePrior, ordinal: OrdinalSampler | None) -> None:
    """Set each parameter of `field` to its conditional mean, repeatedly. No user affects another."""
    field.set_noise_precisions(np.full_like(field.noise_precisions, noise_prior.mean))
    for _ in range(_ORDINAL_ITERATIONS if ordinal else _ITERATIONS):
        for chunk in field.chunks:
            if ordinal:
                ordinal.draw_chunk(chunk, 0, 0.0)
            field.draw_chunk(chunk, 0, CONDITIONAL_MEAN)
        if ordinal:
            ordinal.update_thresholds(includes_common=False)
        # The expected squared residuals of a draw exceed those of the mean by the posterior variance.
        field.squared_residuals += field.score_variances * field.counts * field.noise_precisions
        field.draw_noise_precisions(noise_prior)
