"""The base of the combiners that add a nonlinear correction to the global blend, fitted to the true loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, as_floats
from cuvee.blending.combiners.base import FittedCombiner
from cuvee.blending.least_squares import BlendProblem
from cuvee.trees.objectives import Objective, SquaredLoss


class ResidualProblem(NamedTuple):
    features: Floats
    """See `build_features`."""
    initial_scores: Floats
    groups: Codes
    create_objective: Callable[[Longs | slice], Objective]
    """Returns the loss over some rows, among which each group's are consecutive."""


def build_features(values: Floats, signals: Floats) -> Floats:
    """Return the estimates without their constant, followed by the signals."""
    return as_floats(np.concatenate([values[:, :-1], signals], axis=1))


class ResidualCombiner(ABC):
    @abstractmethod
    def fit_residual(self, problem: ResidualProblem, global_weights: Floats, seed: int) -> FittedCombiner:
        """Return `global_weights` with a correction that lowers the loss of `problem`."""

    def fit(self, problem: BlendProblem, seed: int) -> FittedCombiner:
        def create_objective(rows: Longs | slice) -> Objective:
            return SquaredLoss(problem.target[rows], problem.importance[rows])

        weights, features = as_floats(problem.coefficients), build_features(problem.values, problem.signals)
        residual = ResidualProblem(features, problem.values @ weights, problem.groups, create_objective)
        return self.fit_residual(residual, weights, seed)
