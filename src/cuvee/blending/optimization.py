"""Minimization of a blend's true loss by Newton steps with a line search, so that no step increases it."""

from collections.abc import Callable

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.blending.combiners.base import Combiner, FittedCombiner, compute_scores
from cuvee.blending.combiners.global_ridge import FixedWeights
from cuvee.blending.combiners.residual import ResidualCombiner, ResidualProblem, build_features
from cuvee.blending.combiners.stacking import WeightedSum
from cuvee.blending.least_squares import BlendProblem
from cuvee.blending.losses import BlendLoss

_MAX_GLOBAL_ITERATIONS = 12
_LOCAL_ITERATIONS = 2
_STEP_SIZES = tuple(0.5**power for power in range(7))
_RELATIVE_TOLERANCE = 5e-4
_LISTWISE_REGULARIZATION = 8.0


def fit_global_weights(problem: BlendProblem, loss: BlendLoss, start: Floats | None = None) -> Floats:
    """Return the weights that minimize `loss` plus the ridge penalty of `problem`, searching from `start`."""
    if loss.is_quadratic:
        return as_floats(problem.coefficients)
    regularization = _LISTWISE_REGULARIZATION if loss.is_listwise else problem.regularization

    def compute_objective(weights: Floats) -> float:
        penalty = regularization / 2 * float(np.square(weights - problem.prior_weights).sum())
        return loss.compute_total(problem.values @ weights) + penalty

    initial_weights = (
        [as_floats(problem.prior_weights), np.zeros(len(problem.prior_weights), np.float32)]
        if start is None
        else [start]
    )
    objective, weights = min(
        ((compute_objective(weights), weights) for weights in initial_weights), key=lambda pair: pair[0]
    )
    for _ in range(_MAX_GLOBAL_ITERATIONS):
        hessian, gradient = loss.compute_newton_system(problem.values, problem.values @ weights)
        hessian.flat[:: len(hessian) + 1] += regularization + 1e-6 * hessian.diagonal().max()  # the sums were rounded
        proposal = as_floats(
            weights - np.linalg.solve(hessian, gradient + regularization * (weights - problem.prior_weights))
        )
        step_size, improved = _search_line(compute_objective, weights, proposal, objective)
        weights = as_floats(weights + step_size * (proposal - weights))
        if objective - improved <= _RELATIVE_TOLERANCE * objective:
            break
        objective = improved
    return weights


def fit_local_weights(
    problem: BlendProblem, loss: BlendLoss, combiner: Combiner, global_weights: Floats, seed: int
) -> FittedCombiner:
    """Return `combiner` fitted to `loss`. A least-squares combiner takes Newton steps from `global_weights`."""
    if isinstance(combiner, ResidualCombiner):
        return _fit_residual(problem, loss, combiner, global_weights, seed)
    if loss.is_quadratic:
        return combiner.fit(problem, seed)
    fitted: FittedCombiner = FixedWeights(coefficients=global_weights)
    scores = problem.values @ global_weights
    total = loss.compute_total(scores)
    for _ in range(_LOCAL_ITERATIONS):
        proposal = combiner.fit(loss.approximate(problem, scores), seed)
        proposed_scores = compute_scores(proposal, problem.values, problem.signals)
        step_size, total = _search_line(loss.compute_total, scores, proposed_scores, total)
        if step_size == 0:
            break
        scores = scores + np.float32(step_size) * (proposed_scores - scores)
        fitted = (
            proposal if step_size == 1 else WeightedSum(members=(fitted, proposal), factors=(1 - step_size, step_size))
        )
    return fitted


def _fit_residual(
    problem: BlendProblem, loss: BlendLoss, combiner: ResidualCombiner, global_weights: Floats, seed: int
) -> FittedCombiner:
    scores = problem.values @ global_weights
    rows, offsets = loss.sample_rows(scores, seed)
    features, loss = build_features(problem.values[rows], problem.signals[rows]), loss.take(rows)
    residual = ResidualProblem(
        features, as_floats(scores[rows] + offsets), loss.groups, lambda batch: loss.take(batch).objective
    )
    return combiner.fit_residual(residual, global_weights, seed)


def _search_line(
    objective: Callable[[Floats], float], start: Floats, proposal: Floats, start_value: float
) -> tuple[float, float]:
    """Return the step size toward `proposal`, halved while that helps, and its objective. 0 means no improvement."""
    best_step_size, best_value = 0.0, start_value
    for step_size in _STEP_SIZES:
        value = objective(start + np.float32(step_size) * (proposal - start))
        if value < best_value:
            best_step_size, best_value = step_size, value
        elif best_step_size:
            break
    return best_step_size, best_value
