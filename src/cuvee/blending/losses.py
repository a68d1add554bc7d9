"""The true loss of a blend's scores for each feedback type, with its quadratic approximation and its metric."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_doubles, as_floats, as_longs
from cuvee.blending.least_squares import BlendProblem
from cuvee.blending.target_transform import TargetTransform
from cuvee.data.dataset import Selection
from cuvee.data.sparse import Sparse
from cuvee.metrics.pointwise import compute_log_losses
from cuvee.trees import objectives

_MIN_CURVATURE = 1e-4
_NDCG_CUTOFF = 10
_SAMPLED_CANDIDATES = 30
_LIST_WEIGHT_POWER = 0.25


@dataclass(frozen=True)
class BlendLoss(ABC):
    """A loss that is bound to the targets of some out-of-fold rows."""

    target: Floats
    groups: Codes
    transform: TargetTransform
    metric_name: ClassVar[str]
    is_quadratic: ClassVar[bool] = False
    is_listwise: ClassVar[bool] = False

    def take(self, rows: Selection) -> Self:
        """Return the loss over the rows that `rows` selects."""
        return replace(self, target=self.target[rows], groups=self.groups[rows])

    @abstractmethod
    def create_objective(self) -> objectives.Objective:
        """Return the loss as a function of the scores."""

    @abstractmethod
    def compute_metric_terms(self, scores: Floats) -> Doubles:
        """Return each group's contribution to the metric. Lower is better."""

    @cached_property
    def objective(self) -> objectives.Objective:
        return self.create_objective()

    def compute_total(self, scores: Floats) -> float:
        """Return the sum of the rows' losses."""
        return self.objective.compute_loss(as_floats(scores)) * len(self.target)

    def approximate(self, problem: BlendProblem, scores: Floats) -> BlendProblem:
        """Return the least-squares problem whose solution is the Newton step from `scores`."""
        gradients, curvatures = self.objective.compute_derivatives(as_floats(scores))
        curvatures = np.maximum(curvatures, np.float32(_MIN_CURVATURE))
        return replace(problem, target=scores - gradients / curvatures, importance=curvatures)

    def compute_newton_system(self, values: Floats, scores: Floats) -> tuple[Doubles, Doubles]:
        """Return the Hessian and the gradient of the total loss with respect to global weights on `values`."""
        gradients, curvatures = self.objective.compute_derivatives(as_floats(scores))
        scaled = values * np.sqrt(curvatures)[:, None]
        return as_doubles(scaled.T @ scaled), as_doubles(gradients @ values)

    def sample_rows(self, scores: Floats, seed: int) -> tuple[Longs | slice, Floats | float]:
        """Return the rows on which to fit a nonlinear correction, and the offsets that correct for their sampling."""
        return slice(None), 0.0

    def summarize_metric(self, terms: Doubles) -> float:
        """Return the metric, as users know it, from the result of `compute_metric_terms`."""
        return float(terms.sum() / len(self.target))

    @cached_property
    def _group_indices(self) -> Longs:
        return np.unique_inverse(self.groups).inverse_indices

    def _sum_by_group(self, values: Doubles) -> Doubles:
        return np.bincount(self._group_indices, values).astype(np.float64)


class SquaredLoss(BlendLoss):
    metric_name = "RMSE"
    is_quadratic = True

    def create_objective(self) -> objectives.Objective:
        return objectives.SquaredLoss(self.transform.standardize_target(self.target))

    def compute_metric_terms(self, scores: Floats) -> Doubles:
        return self._sum_by_group(np.square(self.target - self.transform.restore_target(scores), dtype=np.float64))

    def summarize_metric(self, terms: Doubles) -> float:
        return super().summarize_metric(terms) ** 0.5


class LogisticLoss(BlendLoss):
    metric_name = "log loss"

    def create_objective(self) -> objectives.Objective:
        return objectives.LogisticLoss(self.target)

    def compute_metric_terms(self, scores: Floats) -> Doubles:
        return self._sum_by_group(compute_log_losses(self.target, self.transform.restore_target(scores)))


class SoftmaxLoss(BlendLoss):
    """Cross-entropy over each list's candidates. A list's weight grows slowly with the sum of its targets."""

    metric_name = f"NDCG@{_NDCG_CUTOFF} among candidates"
    is_listwise = True

    def create_objective(self) -> objectives.Objective:
        totals = np.add.reduceat(self.target, self._indptr[:-1])
        factors = np.maximum(totals, np.float32(1e-9)) ** (_LIST_WEIGHT_POWER - 1)
        return objectives.SoftmaxLoss(as_floats(self.target * factors.repeat(np.diff(self._indptr))), self._indptr)

    def compute_total(self, scores: Floats) -> float:
        return self.objective.compute_loss(as_floats(scores)) * float(self.objective.targets.sum())

    def compute_newton_system(self, values: Floats, scores: Floats) -> tuple[Doubles, Doubles]:
        gradients = self.objective.compute_derivatives(as_floats(scores))[0]
        masses = np.maximum(gradients + self.objective.targets, 0)  # each list's weight times its softmax
        rows = np.arange(len(masses), dtype=np.int32)
        list_sums = Sparse(indptr=self._indptr, indices=rows, values=masses, column_count=len(rows)).scipy @ values
        list_sums /= np.sqrt(np.add.reduceat(masses, self._indptr[:-1]) + np.float32(1e-12))[:, None]
        scaled = values * np.sqrt(masses)[:, None]
        return as_doubles(scaled.T @ scaled) - as_doubles(list_sums.T @ list_sums), as_doubles(gradients @ values)

    def sample_rows(self, scores: Floats, seed: int) -> tuple[Longs | slice, Floats | float]:
        """Keep the positives, and other candidates with a probability that grows with their score."""
        starts, lengths = self._indptr[:-1], np.diff(self._indptr)
        weights = np.exp((scores - np.maximum.reduceat(scores, starts).repeat(lengths)) / 2)
        probabilities = np.clip(
            _SAMPLED_CANDIDATES * weights / np.add.reduceat(weights, starts).repeat(lengths), 0.02, 1
        )
        rows = np.flatnonzero((self.target > 0) | (np.random.default_rng(seed).random(len(scores)) < probabilities))
        return rows, as_floats(-np.log(probabilities[rows]))

    def compute_metric_terms(self, scores: Floats) -> Doubles:
        return -self._ndcg.compute_ndcg(as_floats(scores))

    def summarize_metric(self, terms: Doubles) -> float:
        return float(-terms.mean())

    @cached_property
    def _ndcg(self) -> objectives.LambdaRankLoss:
        return objectives.LambdaRankLoss(self.target, self._indptr, _NDCG_CUTOFF)

    @cached_property
    def _indptr(self) -> Longs:
        return as_longs(np.flatnonzero(np.r_[True, self.groups[1:] != self.groups[:-1], True]))


_LOSSES: dict[str, type[SquaredLoss | LogisticLoss | SoftmaxLoss]] = {
    "rmse": SquaredLoss,
    "log_loss": LogisticLoss,
    "ndcg": SoftmaxLoss,
}


def create_loss(target: Floats, groups: Codes, transform: TargetTransform) -> BlendLoss:
    """Return the loss of the feedback type of `transform`."""
    return _LOSSES[transform.feedback_type.metric](target, groups, transform)
