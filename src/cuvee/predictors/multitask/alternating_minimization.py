"""Alternating minimization over the tasks' weights, given the kernel, and over the kernel, given the weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Codes, Doubles
from cuvee.predictors.multitask.regularizers import Regularizer, apply_to_eigenvalues, solve_kernel
from cuvee.predictors.multitask.task_rows import TaskRows
from cuvee.utils.parallel import parallel_map, split_range

_NOISE_PRIOR_ROWS = 30
"""A task's noise variance is estimated as if it also had this many rows with the pooled variance."""
_TASKS_PER_BATCH = 64
_MAX_STEP_HALVINGS = 12


class Solution(NamedTuple):
    """The parameters after one round, and their loss."""

    loss: float
    weights: Doubles
    mean_map: Doubles
    kernel: Doubles


class AlternatingSolver:
    """Task t has the weights w_t ~ N(Mᵀ ψ_t, K), where ψ_t is its row of `descriptors` and starts with a 1.

    Both methods yield the best solution so far after each round, so the loss that they yield never rises. They
    need that because their kernel updates are not exact: one is smoothed, and the other is over-relaxed.
    """

    def __init__(self, rows: TaskRows, descriptors: Doubles, groups: Codes, regularizer: Regularizer) -> None:
        self.rows, self.descriptors, self.groups, self.regularizer = rows, descriptors, groups, regularizer
        task_count, dim = len(descriptors), len(groups)
        self.weights, self.mean_map = np.zeros((task_count, dim)), np.zeros((descriptors.shape[1], dim))
        self.mean_map_variances = np.ones_like(self.mean_map)
        sample = rows.features[:: len(rows.target) // 10_000 + 1]
        self.kernel = np.eye(dim) / (1 + np.square(sample).mean() * dim)
        self.noise_variances = np.ones(task_count)
        self.moments = rows.compute_moments(self.weights)

    def minimize_penalized_loss(self, penalty: float, rounds: int) -> Iterator[Solution]:
        """Minimize loss + penalty / 2 × (tr(Wᵀ K⁻¹ W) + Γ(K)). M is not in that loss, and only serves new tasks."""
        # Each feature group has a norm of about 1, so weights of this variance give scores of unit variance.
        prior_variance = 1 / len(np.unique(self.groups))
        best = None
        for round_index in range(rounds):
            precision = self._compute_precision() * penalty
            covariances = self._compute_covariances(precision)
            self._update_mean_map(precision, covariances)
            data_loss = self._update_weights(precision, covariances, np.zeros_like(self.weights))
            scatter = self.weights.T @ self.weights
            exact = solve_kernel(self.regularizer, scatter, len(self.weights), self.groups, prior_variance)
            # A direction with zero variance could never return, so each keeps a decaying minimum.
            scatter += np.eye(len(scatter)) * np.diag(scatter).mean() * 1e-12 ** ((round_index + 1) / rounds)
            self.kernel = solve_kernel(self.regularizer, scatter, len(self.weights), self.groups, prior_variance).kernel
            yield (best := self._keep_best(best, data_loss + penalty / 2 * exact.penalty))
            self._update_moments(round_index)

    def maximize_evidence(self, rounds: int) -> Iterator[Solution]:
        """Fit K, M and the noise variances by empirical Bayes. The loss is the negative log marginal likelihood.

        For a binary target that is the Laplace approximation. Each row of M is integrated out by itself.
        """
        best = None
        for round_index in range(rounds):
            precision = self._compute_precision()
            covariances = self._compute_covariances(precision)
            loss = self._update_mean_map(precision, covariances)
            means = self.descriptors @ self.mean_map
            loss += self._update_weights(precision, covariances, means)
            deviations = self.weights - means
            log_determinants = np.linalg.slogdet(covariances).logabsdet + np.linalg.slogdet(precision).logabsdet
            loss += (np.vdot(deviations @ precision, deviations) - log_determinants.sum()) / 2
            self._update_kernel(deviations, covariances.sum(axis=0), precision)
            yield (best := self._keep_best(best, loss))
            if not self.rows.is_binary:
                self._update_noise_variances(covariances)
            self._update_moments(round_index)

    def _keep_best(self, best: Solution | None, loss: float) -> Solution:
        if best is not None and not loss <= best.loss:
            return best
        return Solution(loss, self.weights, self.mean_map.copy(), self.kernel)

    def _compute_precision(self) -> Doubles:
        return apply_to_eigenvalues(self.kernel, lambda values: 1 / (values + 1e-8 * values[-1] + 1e-10))

    def _compute_covariances(self, precision: Doubles) -> Doubles:
        """Return the posterior covariance of each task's weights."""
        covariances = np.empty(self.moments.grams.shape)

        def invert_batch(tasks: slice) -> None:
            hessians = self.moments.grams[tasks] / self.noise_variances[tasks, None, None] + precision
            covariances[tasks] = np.linalg.inv(hessians)

        parallel_map(invert_batch, split_range(len(covariances), _TASKS_PER_BATCH))
        return covariances

    def _update_moments(self, round_index: int) -> None:
        """Recompute the quadratic model of the log loss, less often once the weights change little."""
        if self.rows.is_binary and (round_index < 4 or round_index % 3 == 0):
            self.moments = self.rows.compute_moments(self.weights)

    def _update_weights(self, precision: Doubles, covariances: Doubles, means: Doubles) -> float:
        """Lower each task's loss under the prior N(means, precision⁻¹), and return the negative log likelihood."""
        proposal = np.matvec(covariances, self.moments.rhs / self.noise_variances[:, None] + means @ precision)
        if self.rows.is_binary:
            self.weights, log_losses = backtrack_newton_steps(self.rows, self.weights, proposal, means, precision)
            return float(log_losses.sum())
        self.weights = proposal
        scaled_errors = self.moments.compute_squared_errors(proposal) / self.noise_variances
        return float(scaled_errors.sum() + np.diff(self.rows.indptr) @ np.log(self.noise_variances)) / 2

    def _update_mean_map(self, precision: Doubles, covariances: Doubles) -> float:
        """Solve for each row of M with the tasks' weights integrated out, and return M's terms of the loss."""
        rhs, means = self.moments.rhs / self.noise_variances[:, None], self.descriptors @ self.mean_map
        loss = 0.0
        for row, variances, descriptor in zip(self.mean_map, self.mean_map_variances, self.descriptors.T, strict=True):
            means -= np.outer(descriptor, row)
            gradient = precision @ (descriptor @ (np.matvec(covariances, rhs + means @ precision) - means))
            squares = np.square(descriptor)
            hessian = precision * squares.sum() - precision @ np.tensordot(squares, covariances, 1) @ precision
            covariance = np.linalg.inv(apply_to_eigenvalues(hessian, np.positive) + np.diag(1 / variances))
            row[:] = covariance @ gradient
            means += np.outer(descriptor, row)
            loss += (np.sum(row**2 / variances + np.log(variances)) - np.linalg.slogdet(covariance).logabsdet) / 2
            # MacKay's update of each group's variance, shrunk toward the pooled variance.
            squared_norms = np.bincount(self.groups, row**2)
            degrees_of_freedom = np.bincount(self.groups, 1 - np.diag(covariance) / variances)
            pooled = squared_norms.sum() / (degrees_of_freedom.sum() + 1e-9)
            variances[:] = np.clip((squared_norms + pooled) / (degrees_of_freedom + 1), 1e-8, 100)[self.groups]
        return loss

    def _update_kernel(self, deviations: Doubles, covariance_sum: Doubles, precision: Doubles) -> None:
        mean_scatter, weight_count = deviations.T @ deviations, deviations.size
        scatter = mean_scatter + covariance_sum
        prior_variance = np.trace(scatter) / weight_count
        self.kernel = solve_kernel(self.regularizer, scatter, len(deviations), self.groups, prior_variance).kernel
        # MacKay's update of the scale has the same fixed point as the EM update, and converges much faster.
        degrees_of_freedom = max(weight_count - float(np.vdot(precision, covariance_sum)), 1e-9)
        mackay_scale = np.vdot(precision, mean_scatter) / degrees_of_freedom
        over_relaxation = np.clip(mackay_scale * weight_count / np.vdot(precision, scatter), 0.3, 3)
        self.kernel *= over_relaxation * np.vdot(self._compute_precision(), scatter) / weight_count

    def _update_noise_variances(self, covariances: Doubles) -> None:
        errors = self.moments.compute_squared_errors(self.weights)
        errors += np.einsum("tij,tij->t", self.moments.grams, covariances)
        row_counts = np.diff(self.rows.indptr)
        prior_errors = _NOISE_PRIOR_ROWS * errors.sum() / row_counts.sum()
        self.noise_variances = np.maximum((errors + prior_errors) / (row_counts + _NOISE_PRIOR_ROWS), 1e-5)


def backtrack_newton_steps(
    rows: TaskRows, weights: Doubles, proposal: Doubles, means: Doubles, precision: Doubles
) -> tuple[Doubles, Doubles]:
    """Return weights between `weights` and `proposal` at which no task's penalized log loss is higher than before.

    The second result is each task's log loss there, without the penalty.
    """
    direction = proposal - weights
    scores, score_changes = rows.compute_scores(weights), rows.compute_scores(direction)
    # The penalty changes by step × linear + step² × quadratic.
    linear = np.vecdot(direction @ precision, weights - means)
    quadratic = np.vecdot(direction @ precision, direction) / 2
    previous_losses, steps = rows.compute_log_losses(scores), np.ones(len(weights))
    for _ in range(_MAX_STEP_HALVINGS):
        losses = rows.compute_log_losses(scores + steps[rows.task_indices] * score_changes)
        is_worse = losses + steps * linear + steps**2 * quadratic > previous_losses
        if not is_worse.any():
            break
        steps[is_worse] /= 2
    steps[is_worse] = 0
    return weights + steps[:, None] * direction, np.where(is_worse, previous_losses, losses)
