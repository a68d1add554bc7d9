"""The learned kernel, against independent solvers."""

import numpy as np
import pytest
from conftest import create_dataset
from scipy import sparse
from scipy.optimize import minimize

import cuvee
from cuvee.arrays import as_codes, as_floats
from cuvee.data.encoding.kernel_approximation import Landmarks
from cuvee.errors import SettingError
from cuvee.predictors.multitask.alternating_minimization import AlternatingSolver, backtrack_newton_steps
from cuvee.predictors.multitask.regularizers import solve_kernel
from cuvee.predictors.multitask.task_rows import TaskRows

REGULARIZERS = ["trace", "inverse", "wishart", "convex"]
TASK_COUNT, ROWS_PER_TASK, DIM = 8, 25, 4


def build_rows(seed, target_type):
    """Return tasks with heavy-tailed features, and targets that are nearly separable or log-normal."""
    random = np.random.default_rng(seed)
    features = as_floats(random.standard_t(2, (TASK_COUNT * ROWS_PER_TASK, DIM)))
    weights = random.normal(size=DIM) + random.normal(size=(TASK_COUNT, DIM))
    scores = np.vecdot(features, weights.repeat(ROWS_PER_TASK, axis=0))
    if target_type == "separable":
        target = (scores > 0) ^ (random.random(len(scores)) < 0.01)
    else:
        target = np.exp(np.tanh(scores) + 2 * random.normal(size=len(scores)))
        target = (target - target.mean()) / target.std()
    indptr = np.arange(TASK_COUNT + 1) * ROWS_PER_TASK
    return TaskRows(indptr, features, as_floats(target), np.ones(len(scores), np.float32), target_type == "separable")


def build_solver(rows, regularizer):
    return AlternatingSolver(rows, np.ones((TASK_COUNT, 1)), as_codes([0, 0, 1, 1]), regularizer)


def compute_task_losses(rows, weights):
    scores = np.vecdot(rows.features, weights.repeat(ROWS_PER_TASK, axis=0))
    losses = np.logaddexp(0, scores) - rows.target * scores if rows.is_binary else (scores - rows.target) ** 2 / 2
    return losses.reshape(TASK_COUNT, -1).sum(axis=1)


def test_trace_regularizer_and_factorization_both_solve_the_nuclear_norm_problem():
    """Each task has as many items as each item has tasks, so that SGD's penalties are the same for all."""
    random, size = np.random.default_rng(0), 16
    tasks, items = np.nonzero(np.add.outer(np.arange(size), np.arange(size)) % 4)
    truth = random.normal(size=(size, 2)) @ random.normal(size=(2, size))
    data = create_dataset(tasks + 1, items + 1, target=truth[tasks, items] + 0.3 * random.normal(size=len(tasks)))

    fitted = cuvee.Factorization(rank=8, solver=cuvee.SGD(epochs=1500)).fit(data, 0)
    left, right = fitted.embeddings
    factorized = (left.vectors[1:] @ right.vectors[1:].T).astype(float)
    strengths = [fitted.state.gradient_scale * penalty.ids[0] * np.sqrt(12) for penalty in fitted.state.penalties]
    penalty = np.sqrt(np.prod(strengths))
    target = fitted.state.link.standardize(data).target - fitted.mean - left.bias[tasks + 1] - right.bias[items + 1]

    convex = np.zeros((size, size))
    for _ in range(1000):  # proximal gradient descent
        convex[tasks, items] = target
        left_vectors, singular_values, right_vectors = np.linalg.svd(convex)
        convex = left_vectors * np.maximum(singular_values - penalty, 0) @ right_vectors

    rows = TaskRows(np.arange(size + 1) * 12, as_floats(np.eye(size)[items]), target, np.ones_like(target), False)
    solver = AlternatingSolver(rows, np.ones((size, 1)), np.zeros(size, np.int32), "trace")
    *_, solution = solver.minimize_penalized_loss(penalty, 300)

    def compute_objective(matrix):
        return np.sum((matrix[tasks, items] - target) ** 2) / 2 + penalty * np.linalg.norm(matrix, "nuc")

    assert 1 <= np.linalg.matrix_rank(convex, 1e-6) < 8
    assert compute_objective(convex) < 0.9 * compute_objective(0 * convex)
    for matrix in (solution.weights, factorized):
        assert compute_objective(matrix) == pytest.approx(compute_objective(convex), rel=2e-3)
        np.testing.assert_allclose(matrix, convex, atol=0.04)


@pytest.mark.parametrize("regularizer", REGULARIZERS)
def test_kernel_update_minimizes_its_penalty(regularizer):
    weights = np.random.default_rng(1).normal(size=(3, 6))
    scatter, groups = weights @ weights.T, as_codes([0, 1, 1])

    def build_kernel(point):
        if regularizer == "convex":
            return np.diag((np.exp(point[:2]) / np.exp(point[:2]).sum())[groups])
        return point.reshape(3, 3) @ point.reshape(3, 3).T

    def compute_penalty(point):
        kernel = build_kernel(point)
        inverse = np.linalg.inv(kernel)
        penalties = {
            "trace": np.trace(kernel),
            "inverse": np.trace(kernel) + 3 * np.trace(inverse),
            "wishart": 11 * np.linalg.slogdet(kernel)[1] + 2.5 * np.trace(inverse),
            "convex": 0,
        }
        return np.trace(inverse @ scatter) + penalties[regularizer]

    expected, actual = minimize(compute_penalty, np.eye(3).ravel()), solve_kernel(regularizer, scatter, 6, groups, 0.5)
    np.testing.assert_allclose(actual.kernel, build_kernel(expected.x), atol=1e-3)
    assert actual.penalty == pytest.approx(expected.fun)


@pytest.mark.parametrize("seed", range(5))
def test_backtracking_lowers_each_tasks_loss_where_the_newton_step_raises_it(seed):
    rows, precision = build_rows(seed, "separable"), 0.01 * np.eye(DIM)
    weights = 5 * np.random.default_rng(seed + 100).normal(size=(TASK_COUNT, DIM))
    moments = rows.compute_moments(weights)
    proposal = np.matvec(np.linalg.inv(moments.grams + precision), moments.rhs)
    accepted, log_losses = backtrack_newton_steps(rows, weights, proposal, 0 * weights, precision)
    before, undamped, after = (
        compute_task_losses(rows, point) + 0.005 * np.square(point).sum(axis=1)
        for point in (weights, proposal, accepted)
    )
    assert (after < before).all() and (after <= undamped + 1e-3).all()
    np.testing.assert_allclose(log_losses, compute_task_losses(rows, accepted), rtol=1e-3, atol=1e-3)
    overshot = backtrack_newton_steps(rows, accepted, accepted + 1e3, 0 * weights, precision)[0]
    assert (compute_task_losses(rows, overshot) + 0.005 * np.square(overshot).sum(axis=1) <= after + 1e-3).all()


@pytest.mark.parametrize("target_type", ["separable", "log-normal"])
@pytest.mark.parametrize("seed", range(4))
def test_penalized_loss_is_monotone_and_reaches_the_optimum(seed, target_type):
    rows, penalty = build_rows(seed, target_type), 0.3

    def compute_objective(point):
        weights = point.reshape(TASK_COUNT, DIM)
        return compute_task_losses(rows, weights).sum() + penalty * np.linalg.norm(weights, "nuc")

    solutions = build_solver(rows, "trace").minimize_penalized_loss(penalty, 100)
    weights = [np.zeros((TASK_COUNT, DIM))] + [solution.weights for solution in solutions]
    losses = list(map(compute_objective, weights))
    assert np.diff(losses).max() <= 1e-4
    assert losses[-1] <= 1.02 * minimize(compute_objective, weights[-1].ravel(), options={"maxiter": 50}).fun


@pytest.mark.parametrize("regularizer", REGULARIZERS)
@pytest.mark.parametrize("target_type", ["separable", "log-normal"])
@pytest.mark.parametrize("seed", range(3))
def test_evidence_is_monotone_and_the_fit_beats_zero_weights(seed, target_type, regularizer):
    rows = build_rows(seed, target_type)
    solutions = list(build_solver(rows, regularizer).maximize_evidence(20))
    losses = [solution.loss for solution in solutions]
    assert np.diff(losses).max() <= 0 and losses[-1] < losses[0]
    weights = solutions[-1].weights
    assert compute_task_losses(rows, weights).sum() < compute_task_losses(rows, 0 * weights).sum()


def test_evidence_loss_matches_the_gaussian_marginal_likelihood():
    rows = build_rows(0, "log-normal")
    solver = build_solver(rows, "wishart")
    features, tasks = rows.features.astype(float), rows.task_indices
    # The first round has unit noise and a unit prior on the shared mean.
    within_task = (tasks[:, None] == tasks) * (features @ solver.kernel @ features.T)
    covariance = np.eye(len(tasks)) + within_task + features @ features.T
    expected = (rows.target @ np.linalg.solve(covariance, rows.target) + np.linalg.slogdet(covariance)[1]) / 2
    assert next(solver.maximize_evidence(1)).loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("settings", [{"regularizer": "lasso"}, {"penalty": 0}, {"rounds": 0}])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(SettingError, match=f"{next(iter(settings))} must be"):
        cuvee.LearnedKernel(**settings)


def test_nystrom_features_reproduce_the_kernel():
    points = as_floats(np.random.default_rng(2).normal(size=(300, 2)))
    landmarks = Landmarks.fit(sparse.csr_array(points), cuvee.RBFKernel(landmarks=150), 0)
    mapped = landmarks(sparse.csr_array(points)) @ landmarks.compute_inverse_gram_root()
    distances = np.square(points[:, None] - points).sum(axis=2)
    assert np.abs(mapped @ mapped.T - np.exp(-distances / distances.mean())).mean() < 1e-3
