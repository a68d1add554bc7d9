"""`fit_tasks`: many related regression or classification tasks."""

import math
from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np

from cuvee.arrays import as_codes, as_floats
from cuvee.blending.combiners.auto import Auto
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.combiners.global_ridge import Global
from cuvee.data.dataset import Dataset
from cuvee.data.io import Source
from cuvee.data.io.conversion import get_table_library
from cuvee.data.schema.entities import EntityEncoder, InputEncoder, sample_features
from cuvee.errors import SettingError
from cuvee.models.multitask import TaskModel
from cuvee.models.tables import read_targets
from cuvee.models.task_ensemble import TaskEnsemble
from cuvee.options import CommonOptions, Effort
from cuvee.pipelines.options import FitOptions, Kernels
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.predictors.group_mean import GroupMean
from cuvee.predictors.multitask.features import TASK, get_example_features
from cuvee.predictors.multitask.gradient_boosting import Boosting
from cuvee.predictors.multitask.kernel_learning import LearnedKernel, compute_max_kernel_dim
from cuvee.predictors.multitask.regularizers import Regularizer
from cuvee.protocols import Predictor
from cuvee.training.folds.examples import ExampleFolds, draw_random_masks
from cuvee.training.plan import Plan
from cuvee.utils.entry_points import entry_point
from cuvee.utils.progress import log_info

_MAX_FOLDS = {"quick": 1, "standard": 5, "best": 10}
_ROWS_FOR_ONE_FOLD = 90_000
"""One fold of a table of this size has enough rows for the combiner."""
_MAX_ROWS_PER_FOLD = 200_000
_MAX_ROWS_FOR_BOTH_PREDICTORS = 500_000
_SAMPLE_EXAMPLE_COUNT = 500


@entry_point()
def fit_tasks(
    table: Source,
    *,
    task: str = "task",
    target: str = "target",
    tasks: Source = None,
    regularizer: Regularizer | None = None,
    rank: int | None = None,
    effort: Effort = "standard",
    kernels: Kernels = (),
    predictors: Sequence[Predictor] | None = None,
    combiner: Combiner | str | None = None,
    types: Mapping[str, str] | None = None,
    seed: int = 0,
    **options: Unpack[CommonOptions],
) -> TaskModel:
    """Fit all tasks jointly. Every column other than the task and the target is a feature.

    Parameters
    ----------
    table
        A row for each example.
    task
        The column of task IDs.
    target
        The column of targets. If they are all 0 or 1, the tasks are classification tasks.
    tasks
        A feature table of the tasks.
    regularizer
        The regularizer of the learned kernel: "wishart" (the default), "trace", "inverse" or "convex".
    rank
        The rank of the factorization. Giving it adds that predictor to the blend.
    effort
        "quick", "standard" or "best".
    kernels
        Kernels through which the features are mapped, such as "rbf:age,income".
    predictors
        Predictors to use instead of the defaults.
    combiner
        The combiner to use instead of the default.
    types
        The feature type of each column whose type should not be inferred.
    seed
        The seed of all random choices.

    Returns
    -------
    TaskModel

    Raises
    ------
    SettingError
        If an option is invalid.
    DataError
        If a column is missing or invalid, or the table has no usable feature.
    """
    fit_options = FitOptions.from_keywords(kernels, predictors, combiner, types, seed)
    encoding, (rows, (task_table,)) = fit_options.encoding, fit_options.open_tables(table, tasks)
    task, target = rows.require_column(task, "the task"), rows.require_column(target, "the target")
    if task == target:
        raise SettingError(f"Column {task!r} cannot be both the task and the target.")
    targets = read_targets(rows, target, encoding.parse_options)
    task_encoder, task_mode, task_codes = EntityEncoder.fit(
        rows, task, "task", task_table, encoding._replace(kernels=())
    )
    inputs, example_mode = InputEncoder.fit_rows(rows, (task, target), encoding, "example")
    labeled_rows = np.flatnonzero(~np.isnan(targets))
    if len(labeled_rows) < len(targets):
        log_info(f"{len(targets) - len(labeled_rows):,} rows without a target are skipped.")
    data = Dataset(
        modes=(task_mode, example_mode),
        codes=(task_codes[labeled_rows], as_codes(labeled_rows + 1)),
        target=as_floats(targets[labeled_rows]),
        feedback="clicks" if np.array_equal(np.unique(targets[labeled_rows]), [0, 1]) else "ratings",
    )
    plan = _build_plan(data, effort, regularizer, rank).with_overrides(fit_options.overrides)
    fold_fraction = min(1 / max(plan.fold_count, 5), _MAX_ROWS_PER_FOLD / len(data))
    folds = ExampleFolds(draw_random_masks(len(data), plan.fold_count, fold_fraction, seed))
    return TaskModel(
        tasks=task_encoder,
        inputs=inputs,
        target=target,
        parse_options=encoding.parse_options,
        ensemble=TaskEnsemble.fit(data, plan, folds, seed),
        sample=sample_features(get_example_features(data, "fit_tasks"), _SAMPLE_EXAMPLE_COUNT),
        library=get_table_library(table),
        tasks_by_size=as_codes(1 + np.argsort(-data.counts[TASK][1:], kind="stable")),
    )


def _build_plan(data: Dataset, effort: Effort, regularizer: Regularizer | None, rank: int | None) -> Plan:
    """Return the default plan. With many features the kernel has only their principal axes, so it comes second."""
    kernel, factorization = LearnedKernel(regularizer=regularizer or "wishart"), Factorization(rank=rank, solver="sgd")
    has_few_features = get_example_features(data, "fit_tasks").matrix.column_count <= compute_max_kernel_dim(data)
    is_kernel_first = has_few_features or regularizer is not None
    predictors: list[Predictor] = [kernel, factorization] if is_kernel_first else [factorization, kernel]
    is_second_redundant = has_few_features or len(data) > _MAX_ROWS_FOR_BOTH_PREDICTORS
    is_second_requested = is_kernel_first and rank is not None
    if (effort == "quick" or (effort == "standard" and is_second_redundant)) and not is_second_requested:
        predictors.pop()
    if effort == "best" or (effort == "standard" and has_few_features):
        predictors.append(Boosting())
    useful_fold_count = math.ceil(_ROWS_FOR_ONE_FOLD * (2 if effort == "best" else 1) / len(data))
    return Plan(
        predictors=(*predictors, GroupMean(name="task mean", mode=TASK)),
        combiner=Global() if effort == "quick" and len(predictors) == 1 else Auto(),
        fold_count=min(_MAX_FOLDS[effort], useful_fold_count),
    )
