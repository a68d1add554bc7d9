"""Gradient-boosted trees over all tasks at once. They fit the steps and interactions that a smooth kernel misses."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from cuvee.arrays import Floats, as_doubles, as_floats, sigmoid
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.predictors.multitask.features import (
    EXAMPLE,
    TASK,
    build_design_matrix,
    compute_principal_axes,
    get_example_features,
    get_query_examples,
)
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import stored
from cuvee.trees.boosting import Examples, GradientBoosting
from cuvee.trees.ensemble import TreeEnsemble
from cuvee.trees.objectives import LogisticLoss, SquaredLoss

_MAX_ROWS, _MAX_COLUMNS = 100_000, 200
_PRIOR_COUNT = 10
_MIN_ROWS_FOR_VALIDATION = 200
_MAX_ROWS_FOR_SMALL_TREES = 50_000
_SMALL_TREES = GradientBoosting(learning_rate=0.05, max_leaves=8, column_fraction=0.3, max_stalled_trees=30)
_LARGE_TREES = replace(_SMALL_TREES, learning_rate=0.15, max_leaves=31, max_trees=100)


@stored("cuvee.boosting")
class Boosting:
    """Gradient boosting on the features and on each task's mean residual from one linear fit to all tasks."""

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    def fit(self, data: Dataset, seed: int) -> FittedBoosting:
        """Fit on a sample of the rows, a tenth of which decides the number of trees."""
        check_feedback(self, data)
        rng = np.random.default_rng(seed)
        data = data.take(np.sort(rng.permutation(len(data))[:_MAX_ROWS]))
        features = get_example_features(data, "Boosting").matrix.scipy[data.codes[EXAMPLE]]
        axes = compute_principal_axes(features, _MAX_COLUMNS // 4) if features.shape[1] > _MAX_COLUMNS else None
        design = as_floats(build_design_matrix(features, axes))
        task_offsets = _compute_task_offsets(data, design)
        design[:, -1] = task_offsets[data.codes[TASK]]

        is_binary = data.feedback_type.has_binary_target
        loss_type = LogisticLoss if is_binary else SquaredLoss
        settings = _LARGE_TREES if len(data) > _MAX_ROWS_FOR_SMALL_TREES else _SMALL_TREES
        if len(data) < _MIN_ROWS_FOR_VALIDATION:
            trees = settings.fit(Examples(design, loss_type(data.target)), seed=seed)
        else:
            is_validation = rng.permutation(len(data)) < len(data) // 10
            training, validation = (
                Examples(design[mask], loss_type(data.target[mask])) for mask in (~is_validation, is_validation)
            )
            trees = settings.fit(training, validation, seed)
        return FittedBoosting(axes=axes, task_offsets=task_offsets, is_binary=is_binary, trees=trees)


def _compute_task_offsets(data: Dataset, design: Floats) -> Floats:
    """Return each task's shrunken mean residual from a ridge regression on `design`."""
    centered = data.target - data.target.mean()
    gram = as_doubles(design.T @ design) + (1 + 1e-5 * len(data)) * np.eye(design.shape[1])
    residuals = centered - design @ as_floats(np.linalg.solve(gram, centered @ design))
    return as_floats(np.bincount(data.codes[TASK], residuals, data.sizes[TASK]) / (data.counts[TASK] + _PRIOR_COUNT))


@stored("cuvee.fitted_boosting")
class FittedBoosting:
    """Trees whose columns are the features, projected on `axes` if there are any, and then the task's offset."""

    axes: Floats | None
    task_offsets: Floats
    is_binary: bool
    trees: TreeEnsemble

    def estimate(self, queries: Queries) -> Estimates:
        examples, rows = get_query_examples(queries)
        design = as_floats(build_design_matrix(examples, self.axes)[rows])
        design[:, -1] = self.task_offsets[queries.codes[TASK]]
        scores = self.trees.predict(design)
        return Estimates({"boosted trees": sigmoid(scores) if self.is_binary else scores})
