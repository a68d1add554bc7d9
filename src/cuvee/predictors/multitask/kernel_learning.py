"""Multitask learning by learning the kernel: a full-rank factorization whose rank is controlled by a penalty."""

from typing import ClassVar, get_args

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes, as_floats, sigmoid
from cuvee.data.dataset import UNKNOWN, Dataset, Features, Mode, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.data.sparse import build_indptr
from cuvee.predictors.factorization.factors import FeatureMap
from cuvee.predictors.multitask.alternating_minimization import AlternatingSolver
from cuvee.predictors.multitask.features import (
    EXAMPLE,
    TASK,
    build_design_matrix,
    compute_principal_axes,
    get_example_features,
    get_query_examples,
)
from cuvee.predictors.multitask.regularizers import Regularizer
from cuvee.predictors.multitask.task_rows import TaskRows
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored
from cuvee.utils.memory import check_available_memory
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.progress import track_progress
from cuvee.utils.validation import check_choice, check_integer, check_range

_MAX_DESCRIPTORS = 32
_ROWS_PER_BATCH = 50_000


def compute_max_kernel_dim(data: Dataset) -> int:
    """Return the largest dimension of the kernel. A round costs tasks × dim³, and the moments rows × dim²."""
    feature_count = get_example_features(data, "LearnedKernel").matrix.column_count
    limits = (1e9 / data.sizes[TASK]) ** (1 / 3), (2e10 / len(data)) ** 0.5, 2e7 / feature_count
    return int(np.clip(min(limits), 16, 400))


@stored("cuvee.learned_kernel")
class LearnedKernel:
    """A linear model for each task, under a kernel over the features that is learned from all tasks.

    It minimizes Σ loss(⟨w_task, features⟩, target) + penalty / 2 × (tr(Wᵀ K⁻¹ W) + Γ(K)) over W and the kernel K.
    The loss is half the squared error of the standardized target, or the log loss of a binary target.

    Parameters
    ----------
    regularizer
        The choice of Γ: "wishart", "trace", "inverse" or "convex".
    penalty
        The regularization strength. By default it maximizes the marginal likelihood, and the tasks' weights have a
        prior mean that depends on the tasks' features.
    rounds
        The number of alternating updates of W and K.

    Raises
    ------
    SettingError
        If `regularizer` is unknown, or `penalty` or `rounds` is not positive.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    regularizer: Regularizer = "wishart"
    penalty: float | None = None
    rounds: int = 20

    def __post_init__(self) -> None:
        check_choice("regularizer", self.regularizer, get_args(Regularizer.__value__))
        check_integer("rounds", self.rounds)
        if self.penalty is not None:
            check_range("penalty", self.penalty)

    def fit(self, data: Dataset, seed: int) -> TaskWeights:
        """Return the kernel and every task's weights. A task without rows gets the prior mean."""
        check_feedback(self, data)
        features, is_binary = get_example_features(data, "LearnedKernel"), data.feedback_type.has_binary_target
        axes, groups = _reduce_features(features, compute_max_kernel_dim(data), self.regularizer == "convex")
        trained_tasks = np.flatnonzero(data.counts[TASK])
        byte_count = len(groups) * (4 * len(data) + 32 * len(trained_tasks) * len(groups))
        check_available_memory(byte_count, "The learned kernel", "Use fewer rows.")
        target_mean = 0.0 if is_binary else float(data.target.mean(dtype=np.float64))
        target_scale = 1.0 if is_binary else float(data.target.std(dtype=np.float64)) or 1.0
        order, row_weights = data.group_by(TASK).rows, data.relative_weight
        rows = TaskRows(
            indptr=build_indptr(data.counts[TASK][trained_tasks]),
            features=_gather_design_matrix(features, data.codes[EXAMPLE][order], axes, len(groups)),
            target=(data.target[order] - target_mean) / target_scale,
            row_weights=np.ones(len(data), np.float32) if row_weights is None else row_weights[order],
            is_binary=is_binary,
        )

        descriptor_map, descriptors = _compute_descriptors(data.modes[TASK], trained_tasks)
        solver = AlternatingSolver(rows, descriptors[trained_tasks], groups, self.regularizer)
        if self.penalty is None:
            solutions = solver.maximize_evidence(self.rounds)
        else:
            solutions = solver.minimize_penalized_loss(self.penalty, self.rounds)
        for _ in track_progress(range(self.rounds), "Learning the kernel"):
            solution = next(solutions)

        weights, kernel = descriptors @ solution.mean_map, solution.kernel
        if self.penalty is None:
            kernel = kernel + weights[trained_tasks].T @ weights[trained_tasks] / len(trained_tasks)
        weights[trained_tasks] = solution.weights
        cold_start_map = descriptor_map and FeatureMap(
            matrix=as_floats(descriptor_map.matrix @ solution.mean_map),
            offset=as_floats(descriptor_map.offset @ solution.mean_map),
        )
        return TaskWeights(
            axes=axes,
            weights=as_floats(weights),
            cold_start_map=cold_start_map,
            kernel=kernel,
            target_mean=target_mean,
            target_scale=target_scale,
            is_binary=is_binary,
        )


@stored("cuvee.task_weights")
class TaskWeights:
    """A weight vector for each task, and the learned kernel. The last dimension of both is the intercept."""

    baseline_names: ClassVar[tuple[str, ...]] = ("pooled",)

    axes: Floats | None
    """The projection from the features to the kernel's dimensions, if the features are too many."""
    weights: Floats
    """A row for each task code. That of `UNKNOWN` is the mean of all tasks."""
    cold_start_map: FeatureMap | None
    """From the features of a new task to its weights."""
    kernel: Doubles
    target_mean: float
    target_scale: float
    is_binary: bool

    def estimate(self, queries: Queries) -> Estimates:
        """Return the estimates of each query's task, and those of the pooled model."""
        examples, rows = get_query_examples(queries)
        design, weights = build_design_matrix(examples, self.axes)[rows], self.weights[queries.codes[TASK]]
        if self.cold_start_map and TASK in queries.query_features:
            task_features, task_rows = queries.query_features[TASK]
            has_features = task_rows > 0
            weights[has_features] = self.cold_start_map(task_features)[task_rows[has_features]]
        scores = {"learned kernel": np.vecdot(design, weights), "pooled": np.vecdot(design, self.weights[UNKNOWN])}
        return Estimates({name: self._restore_target(values) for name, values in scores.items()})

    def get_kernel_factors(self) -> tuple[Floats, Doubles, Floats]:
        """Return A, K and the task vectors, without the intercept. The kernel over features is A K Aᵀ."""
        axes = np.eye(len(self.kernel) - 1, dtype=np.float32) if self.axes is None else self.axes
        return axes, self.kernel[:-1, :-1], self.weights[1:, :-1]

    def _restore_target(self, scores: Floats) -> Floats:
        return sigmoid(scores) if self.is_binary else self.target_mean + self.target_scale * scores

    def check(self) -> None:
        dim = len(self.kernel)
        is_valid = self.weights.shape[1:] == (dim,) and self.kernel.shape == (dim, dim)
        require(is_valid, "TaskWeights.kernel must be square, with a row for each column of weights")


def _reduce_features(features: Features, max_dim: int, keep_groups: bool) -> tuple[Floats | None, Codes]:
    """Return the principal axes of the features if there are more than `max_dim`, and the group of each dimension."""
    from scipy.linalg import block_diag

    axes, groups, rows = None, features.groups, features.matrix.scipy
    if len(groups) > max_dim:
        matrices = [rows[:, groups == group] for group in range(len(features.names))] if keep_groups else [rows]
        blocks = [compute_principal_axes(matrix, max(1, max_dim // len(matrices))) for matrix in matrices]
        axes = as_floats(block_diag(*blocks))
        groups = as_codes(np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks]))
    intercept_group = groups.max(initial=-1) + 1
    return axes, as_codes(np.append(groups, intercept_group))


def _gather_design_matrix(features: Features, examples: Codes, axes: Floats | None, dim: int) -> Floats:
    design = np.empty((len(examples), dim), np.float32)

    def fill_batch(batch: slice) -> None:
        design[batch] = build_design_matrix(features.matrix.scipy[examples[batch]], axes)

    parallel_map(fill_batch, split_range(len(examples), _ROWS_PER_BATCH))
    return design


def _compute_descriptors(tasks: Mode, trained_tasks: Longs) -> tuple[FeatureMap | None, Doubles]:
    """Return the map from a task's features to a 1 and their principal components, and its value for each task."""
    if not tasks.features:
        return None, np.ones((tasks.size, 1))
    rows = tasks.features.matrix.scipy[trained_tasks]
    matrix = np.pad(compute_principal_axes(rows, _MAX_DESCRIPTORS), ((0, 0), (1, 0)))
    offset = -as_floats(rows.mean(axis=0)) @ matrix
    offset[0] = 1
    descriptor_map = FeatureMap(matrix=matrix, offset=offset)
    descriptors = descriptor_map(tasks.features).astype(np.float64)
    descriptors[UNKNOWN, 1:] = 0
    return descriptor_map, descriptors
