"""The default combiner: whichever of several combiners, or their average, validates best."""

from cuvee.blending.combiners.base import Combiner, FittedCombiner, register_combiner
from cuvee.blending.combiners.feature_weighted import FeatureWeighted
from cuvee.blending.combiners.global_ridge import Global
from cuvee.blending.combiners.random_trees import RandomTrees
from cuvee.blending.combiners.stacking import average_combiners
from cuvee.blending.least_squares import BlendProblem


@register_combiner("auto")
class Auto:
    """Let cross-validation choose among several combiners and their average.

    The choice replaces the global weights only if it is better by 1.5 standard errors.

    Parameters
    ----------
    candidates
        The combiners to choose from.
    """

    candidates: tuple[Combiner, ...] = (FeatureWeighted(), RandomTrees(trees=16))

    def fit(self, problem: BlendProblem, seed: int) -> FittedCombiner:
        """Return the average of all candidates. The trainer, which has the true metric, makes the choice."""
        return average_combiners([candidate.fit(problem, seed) for candidate in self.candidates or (Global(),)])
