"""The losses that boosting can minimize. Each object holds the targets of one set of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from cuvee.arrays import Doubles, Floats, Longs, as_floats, as_longs, sigmoid
from cuvee.errors import SettingError
from cuvee.kernels.listwise import compute_dcg, compute_lambda_gradients, compute_softmax_loss
from cuvee.storage.invariants import is_valid_indptr
from cuvee.utils.parallel import parallel_map, split_by_work

_BATCH_SIZE = 65_536


class Objective(Protocol):
    """A loss as a function of one score for each row."""

    @property
    def targets(self) -> Floats: ...

    def compute_base_score(self) -> float:
        """Return the best constant score."""

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return each row's gradient and its non-negative Hessian."""

    def compute_loss(self, scores: Floats) -> float:
        """Return the mean loss."""


@dataclass(frozen=True)
class SquaredLoss:
    """The squared error, with optional row weights."""

    targets: Floats
    weights: Floats | None = None

    def compute_base_score(self) -> float:
        return float(np.average(self.targets, weights=self.weights))

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        weights = np.ones_like(scores) if self.weights is None else as_floats(self.weights)
        return as_floats(weights * (scores - self.targets)), weights

    def compute_loss(self, scores: Floats) -> float:
        return float(np.average(np.square(scores - self.targets, dtype=np.float64), weights=self.weights))


@dataclass(frozen=True)
class LogisticLoss:
    """The log loss of targets from 0 to 1, with optional row weights. Scores are log odds."""

    targets: Floats
    weights: Floats | None = None

    def compute_base_score(self) -> float:
        mean = np.clip(np.average(self.targets, weights=self.weights), 1e-5, 1 - 1e-5)
        return float(np.log(mean / (1 - mean)))

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        probabilities, weights = sigmoid(scores), 1 if self.weights is None else self.weights
        gradients = weights * (probabilities - self.targets)
        return as_floats(gradients), as_floats(weights * probabilities * (1 - probabilities))

    def compute_loss(self, scores: Floats) -> float:
        softplus = np.maximum(scores, 0) + np.log1p(np.exp(-np.abs(scores)))
        return float(np.average((softplus - self.targets * scores).astype(np.float64), weights=self.weights))


@dataclass(frozen=True)
class _ListwiseLoss:
    targets: Floats
    """The non-negative gain of each row."""
    indptr: Longs
    """Group `g` consists of the rows from `indptr[g]` to `indptr[g + 1]`."""

    def __post_init__(self) -> None:
        if not is_valid_indptr(self.indptr, len(self.targets)):
            raise SettingError(f"indptr must be non-decreasing from 0 to the row count, {len(self.targets)}.")

    @cached_property
    def _batches(self) -> list[Longs]:
        indptr = as_longs(self.indptr)
        return [indptr[groups.start : groups.stop + 1] for groups in split_by_work(indptr, _BATCH_SIZE)]

    def compute_base_score(self) -> float:
        return 0.0


@dataclass(frozen=True)
class SoftmaxLoss(_ListwiseLoss):
    """The cross-entropy of the softmax over each group, −Σ gain × log softmax(score), divided by the total gain."""

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        return self._evaluate(scores)[1:]

    def compute_loss(self, scores: Floats) -> float:
        return self._evaluate(scores)[0] / (float(self.targets.sum()) or 1)

    def _evaluate(self, scores: Floats) -> tuple[float, Floats, Floats]:
        gains, gradients, hessians = as_floats(self.targets), np.empty_like(scores), np.empty_like(scores)
        losses = parallel_map(
            lambda indptr: compute_softmax_loss(indptr, gains, scores, gradients, hessians), self._batches
        )
        return sum(losses), gradients, hessians


@dataclass(frozen=True)
class LambdaRankLoss(_ListwiseLoss):
    """LambdaRank. The loss is 1 − NDCG at `cutoff`, averaged over the groups that have a positive gain."""

    cutoff: int = 30

    def compute_derivatives(self, scores: Floats) -> tuple[Floats, Floats]:
        gains = self._normalized_gains
        row_discounts, gradients, hessians = np.zeros((3, len(scores)), np.float32)

        def process_batch(indptr: Longs) -> None:
            top_rows = np.empty(self.cutoff, np.int32)
            compute_lambda_gradients(
                indptr, gains, scores, self._discounts, top_rows, row_discounts, gradients, hessians
            )

        parallel_map(process_batch, self._batches)
        return gradients, hessians

    def compute_loss(self, scores: Floats) -> float:
        return float(1 - self.compute_ndcg(scores).sum() / max(np.count_nonzero(self._ideal_dcg), 1))

    def compute_ndcg(self, scores: Floats) -> Doubles:
        """Return each group's NDCG at `cutoff`, or 0 if it has no positive gain."""
        return self._compute_dcg(self._normalized_gains, scores)

    @cached_property
    def _discounts(self) -> Doubles:
        return 1 / np.log2(np.arange(self.cutoff) + 2.0)

    @cached_property
    def _ideal_dcg(self) -> Doubles:
        return self._compute_dcg(as_floats(self.targets), as_floats(self.targets))

    @cached_property
    def _normalized_gains(self) -> Floats:
        divisors = np.where(self._ideal_dcg > 0, self._ideal_dcg, 1)
        return as_floats(self.targets / divisors.repeat(np.diff(self.indptr)))

    def _compute_dcg(self, gains: Floats, scores: Floats) -> Doubles:
        def process_batch(indptr: Longs) -> Doubles:
            dcg = np.empty(len(indptr) - 1)
            compute_dcg(indptr, gains, scores, self._discounts, np.empty(self.cutoff, np.int32), dcg)
            return dcg

        return np.concatenate([np.empty(0), *parallel_map(process_batch, self._batches)])
