"""Gradient-boosted trees on the estimates and signals, as a correction to the global blend."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.blending.combiners.base import register_combiner
from cuvee.blending.combiners.residual import ResidualCombiner, ResidualProblem, build_features
from cuvee.stored import stored
from cuvee.trees.boosting import Examples, GradientBoosting
from cuvee.trees.ensemble import TreeEnsemble
from cuvee.utils.validation import check_integer, check_range

_REGULARIZATION = 20.0
_MIN_LEAF_ROWS = 30


@stored("cuvee.boosted_weights")
class BoostedWeights:
    coefficients: Floats
    trees: TreeEnsemble

    @classmethod
    def merge(cls, members: Sequence[Self], factors: Sequence[float]) -> Self:
        """Return one combiner with the trees of all `members`."""
        return cls(
            coefficients=as_floats(np.dot(factors, [member.coefficients for member in members])),
            trees=TreeEnsemble.merge([member.trees for member in members], factors),
        )

    def weights(self, values: Floats, signals: Floats) -> Floats:
        weights = np.tile(self.coefficients, (len(values), 1))
        weights[:, -1] += self.trees.predict(build_features(values, signals))
        return weights

    def compute_scores(self, values: Floats, signals: Floats) -> Floats:
        return as_floats(values @ self.coefficients + self.trees.predict(build_features(values, signals)))


@register_combiner("boosted")
class BoostedTrees(ResidualCombiner):
    """The global weights, with boosted trees as the constant. For lists the trees minimize a softmax loss.

    Parameters
    ----------
    trees
        The number of trees.
    leaves
        The maximum number of leaves in a tree.
    learning_rate
        The shrinkage of each tree.
    """

    trees: int = 50
    leaves: int = 8
    learning_rate: float = 0.18

    def __post_init__(self) -> None:
        check_integer("trees", self.trees)
        check_integer("leaves", self.leaves, 2, 32)
        check_range("learning_rate", self.learning_rate)

    def fit_residual(self, problem: ResidualProblem, global_weights: Floats, seed: int) -> BoostedWeights:
        boosting = GradientBoosting(
            max_trees=self.trees,
            learning_rate=self.learning_rate,
            max_leaves=self.leaves,
            min_leaf_rows=_MIN_LEAF_ROWS,
            regularization=_REGULARIZATION,
        )
        examples = Examples(problem.features, problem.create_objective(slice(None)), problem.initial_scores)
        return BoostedWeights(coefficients=global_weights, trees=boosting.fit(examples, None, seed))
