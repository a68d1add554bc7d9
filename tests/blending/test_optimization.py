"""Iterative fits never increase their true loss, and their derivatives are those of that loss."""

import numpy as np
import pytest
from scipy.special import expit, logsumexp
from sklearn.linear_model import LogisticRegression

import cuvee
from cuvee.arrays import as_codes, as_floats
from cuvee.blending import optimization
from cuvee.blending.combiners import list_combiner_names, resolve_combiner
from cuvee.blending.least_squares import BlendProblem
from cuvee.blending.losses import create_loss
from cuvee.blending.optimization import compute_scores, fit_global_weights, fit_local_weights
from cuvee.blending.target_transform import TargetTransform

ROW_COUNT, LIST_LENGTH = 3000, 10


def generate_problem(feedback, scale, seed=0):
    """Return a problem and its loss. A large `scale` makes it nearly separable."""
    random = np.random.default_rng(seed)
    log_odds = scale * random.standard_t(3, ROW_COUNT)
    estimates = log_odds[:, None] * [3, 0.5] + scale * random.normal(size=(ROW_COUNT, 2)) * [1, 0.1]
    if feedback == "clicks":
        target, groups = random.random(ROW_COUNT) < expit(log_odds), np.arange(ROW_COUNT)
    else:
        utilities = (log_odds + random.gumbel(size=ROW_COUNT)).reshape(-1, LIST_LENGTH)
        target, groups = (utilities == utilities.max(1, keepdims=True)).ravel(), np.arange(ROW_COUNT) // LIST_LENGTH
    transform = TargetTransform(
        feedback=feedback, levels=as_floats([0, 1]), is_discrete=True, mean=as_floats([0]), scale=as_floats([1])
    )
    problem = BlendProblem(
        names=("overconfident", "accurate"),
        values=as_floats(np.column_stack([estimates, np.ones(ROW_COUNT)])),
        signals=as_floats(random.normal(size=(ROW_COUNT, 3))),
        target=as_floats(target),
        importance=np.ones(ROW_COUNT, np.float32),
        groups=as_codes(groups),
        levels=transform.standardized_levels,
        prior_weights=np.zeros(3),
    )
    return problem, create_loss(problem.target, problem.groups, transform)


def compute_true_loss(feedback, target, scores):
    scores = scores.astype(np.float64)
    if feedback == "clicks":
        return np.logaddexp(0, scores).sum() - target @ scores
    return logsumexp(scores.reshape(-1, LIST_LENGTH), axis=1).sum() - target @ scores


def test_global_click_weights_equal_ridge_logistic_regression():
    problem, loss = generate_problem("clicks", 1)
    reference = LogisticRegression(C=1 / problem.regularization, fit_intercept=False, tol=1e-8)
    expected = reference.fit(problem.values, problem.target).coef_[0]
    assert fit_global_weights(problem, loss) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("feedback", ["clicks", "implicit"])
def test_the_loss_and_its_newton_system_match_finite_differences(feedback):
    problem, loss = generate_problem(feedback, 0.5)
    weights, steps = np.array([0.1, 0.8, 0.2]), 0.01 * np.eye(3)

    def compute_loss(weights):
        return compute_true_loss(feedback, problem.target, problem.values @ weights)

    def compute_gradient(weights):
        return np.array([compute_loss(weights + step) - compute_loss(weights - step) for step in steps]) / 0.02

    hessian, gradient = loss.compute_newton_system(problem.values, as_floats(problem.values @ weights))
    assert loss.compute_total(problem.values @ weights) == pytest.approx(compute_loss(weights), rel=1e-4)
    assert gradient == pytest.approx(compute_gradient(weights), rel=0.02, abs=0.1)
    expected = np.array([compute_gradient(weights + step) - compute_gradient(weights - step) for step in steps]) / 0.02
    assert hessian == pytest.approx(expected, rel=0.02, abs=0.5)


@pytest.mark.parametrize("feedback", ["clicks", "implicit"])
def test_each_global_iteration_lowers_the_loss_from_a_poor_start(feedback, monkeypatch):
    problem, loss = generate_problem(feedback, 8)
    losses = []
    for iteration_count in range(7):
        monkeypatch.setattr(optimization, "_MAX_GLOBAL_ITERATIONS", iteration_count)
        weights = fit_global_weights(problem, loss, as_floats([3, -8, 0]))
        losses.append(compute_true_loss(feedback, problem.target, problem.values @ weights))
    assert (np.diff(losses) <= 0.01 * np.array(losses[1:])).all()  # the objective also has a small penalty
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize("feedback", ["clicks", "implicit"])
@pytest.mark.parametrize("name", list_combiner_names())
def test_local_weights_do_not_increase_the_loss_of_a_nearly_separable_problem(name, feedback):
    problem, loss = generate_problem(feedback, 8)
    weights = fit_global_weights(problem, loss)
    combiner = cuvee.PairClassifier(members=2, subset=200) if name == "svm" else resolve_combiner(name)
    scores = compute_scores(fit_local_weights(problem, loss, combiner, weights, 0), problem.values, problem.signals)
    global_loss = compute_true_loss(feedback, problem.target, problem.values @ weights)
    assert compute_true_loss(feedback, problem.target, scores) <= 1.001 * global_loss
