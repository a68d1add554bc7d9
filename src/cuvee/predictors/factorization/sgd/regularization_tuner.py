"""Adaptation of the penalties to the validation rows during a fit."""

import numpy as np

from cuvee.arrays import Doubles, Floats
from cuvee.kernels.sgd import BIAS
from cuvee.predictors.factorization.sgd.block_schedule import BlockGrid
from cuvee.predictors.factorization.sgd.objective import BlockGradient, Objective
from cuvee.predictors.factorization.sgd.regularization import Penalty

_MAX_LOG_CHANGE = 0.5
_SATURATING_Z_SCORE = 3.0
"""At this many standard errors, a penalty changes by the maximum amount."""
_MIN_RELATIVE_PENALTY = 0.1


class PenaltyTuner:
    """Increases the penalty of each set of parameters θ whose shrinkage would reduce the validation loss L.

    That is the case if θ · ∇L is positive. The sum is divided by its standard error, so noise has little effect.
    """

    def __init__(self, objective: Objective, validation_grid: BlockGrid) -> None:
        self.objective, self.validation_grid, self.initial_penalties = objective, validation_grid, objective.penalties

    def adapt_penalties(self, gradients: list[BlockGradient]) -> list[Penalty]:
        if self.objective.has_ids_only:
            return self.initial_penalties
        return [self._adapt_penalty(mode, gradients) for mode in range(len(self.initial_penalties))]

    def _adapt_penalty(self, mode: int, gradients: list[BlockGradient]) -> Penalty:
        parameters, current = self.objective.mode_parameters[mode], self.objective.penalties[mode]
        initial, padded_dim = self.initial_penalties[mode], parameters.padded_dim
        ids, groups = current.ids, current.groups
        if parameters.ids is not None:
            products = [
                parameters.ids[block.entities[mode]] * gradient.gradients[block.table_slices[mode]]
                for block, gradient in zip(self.validation_grid.blocks, gradients, strict=True)
                if gradient.gradients is not None
            ]
            terms = np.concatenate(products)
            multipliers = _compute_multipliers(terms, padded_dim, np.zeros(len(terms), int), 1)[0]
            ids = np.maximum(ids * multipliers, _MIN_RELATIVE_PENALTY * initial.ids)
        if parameters.design:
            terms = parameters.matrix * np.sum([gradient.maps[mode] for gradient in gradients], axis=0)
            multipliers = _compute_multipliers(terms, padded_dim, parameters.design.groups, len(groups))
            groups = np.maximum(groups * multipliers, _MIN_RELATIVE_PENALTY * initial.groups)
        return Penalty(ids=ids, groups=groups)


def _compute_multipliers(terms: Floats, padded_dim: int, groups: np.ndarray, count: int) -> Doubles:
    """Return the multipliers of each group's two strengths."""
    multipliers = np.empty((count, 2))
    for column, column_terms in enumerate([terms[:, :padded_dim], terms[:, padded_dim + BIAS, None]]):
        sums = np.bincount(groups, column_terms.sum(axis=1), count)
        squares = np.bincount(groups, np.einsum("ij,ij->i", column_terms, column_terms), count)
        evidence = sums / (_SATURATING_Z_SCORE * np.sqrt(squares) + 1e-30)
        multipliers[:, column] = np.exp(_MAX_LOG_CHANGE * np.clip(evidence, -1, 1))
    return multipliers
