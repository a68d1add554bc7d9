"""Fitted combiners that are built from other fitted combiners."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.blending.combiners.base import FittedCombiner, SupportsMerging, compute_scores
from cuvee.blending.least_squares import BlendProblem, apply_weights
from cuvee.stored import require, stored


@stored("cuvee.weighted_sum")
class WeightedSum:
    """A linear combination of the weights of several combiners."""

    members: tuple[FittedCombiner, ...]
    factors: tuple[float, ...]

    def weights(self, values: Floats, signals: Floats) -> Floats:
        total = np.zeros_like(values)
        for member, factor in self._terms:
            total += np.float32(factor) * member.weights(values, signals)
        return total

    def compute_scores(self, values: Floats, signals: Floats) -> Floats:
        total = np.zeros(len(values), np.float32)
        for member, factor in self._terms:
            total += factor * compute_scores(member, values, signals)
        return total

    @cached_property
    def _terms(self) -> list[tuple[FittedCombiner, float]]:
        """The members and their factors, with nested sums expanded and the members of one class merged."""
        by_class = defaultdict(list)
        for member, factor in zip(self.members, self.factors, strict=True):
            for term, term_factor in member._terms if isinstance(member, WeightedSum) else [(member, 1.0)]:
                by_class[type(term)].append((term, factor * term_factor))
        terms: list[tuple[FittedCombiner, float]] = []
        for member_class, group in by_class.items():
            is_merged = len(group) > 1 and issubclass(member_class, SupportsMerging)
            terms += [(member_class.merge(*zip(*group, strict=True)), 1.0)] if is_merged else group  # type: ignore[attr-defined]
        return terms

    def check(self) -> None:
        require(len(self.members) == len(self.factors), "WeightedSum.members and WeightedSum.factors")


def average_combiners(members: Sequence[FittedCombiner]) -> FittedCombiner:
    """Return the combiner whose weights are the mean of those of `members`."""
    if len(members) == 1:
        return members[0]
    return WeightedSum(members=tuple(members), factors=(1 / len(members),) * len(members))


@stored("cuvee.stacked_weights")
class StackedWeights:
    """A mixture that enters the global blend as one more estimate.

    A mixture's weights are all positive and ignore the correlation of errors. Least squares on top of it corrects both.
    """

    inner: FittedCombiner
    inner_weight: float
    coefficients: Floats

    @classmethod
    def fit(cls, inner: FittedCombiner, problem: BlendProblem) -> Self:
        mixture = apply_weights(inner.weights(problem.values, problem.signals), problem.values)
        values, prior_weights = np.column_stack([mixture, problem.values]), np.r_[0, problem.prior_weights]
        coefficients = replace(problem, values=values, prior_weights=prior_weights).coefficients
        return cls(inner=inner, inner_weight=float(coefficients[0]), coefficients=as_floats(coefficients[1:]))

    def weights(self, values: Floats, signals: Floats) -> Floats:
        return self.coefficients + np.float32(self.inner_weight) * self.inner.weights(values, signals)
