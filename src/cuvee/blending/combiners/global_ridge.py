"""The same weights for every query."""

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.blending.combiners.base import register_combiner
from cuvee.blending.least_squares import BlendProblem
from cuvee.stored import stored


@stored("cuvee.fixed_weights")
class FixedWeights:
    coefficients: Floats

    def weights(self, values: Floats, signals: Floats) -> Floats:
        return np.tile(self.coefficients, (len(values), 1))


@register_combiner("global")
class Global:
    """Ridge regression on the estimates and a constant. It has no settings."""

    def fit(self, problem: BlendProblem, seed: int) -> FixedWeights:
        return FixedWeights(coefficients=as_floats(problem.coefficients))
