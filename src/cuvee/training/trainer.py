"""The one training loop: tune, fit on each fold and on all rows, then fit and select the blend."""

from dataclasses import replace
from functools import partial

import numpy as np

from cuvee.arrays import Floats
from cuvee.blending.blend import Blend
from cuvee.blending.out_of_fold import HeldOut
from cuvee.data.dataset import Dataset
from cuvee.predictors.baseline import Biases
from cuvee.protocols import check_feedback, estimate_all
from cuvee.training.ensemble import Ensemble
from cuvee.training.executors import Executor, Task, run_locally
from cuvee.training.folds.base import FoldStrategy
from cuvee.training.folds.examples import build_feature_queries
from cuvee.training.model_selection import MIN_GROUP_COUNT, count_groups, drop_lists_without_positives
from cuvee.training.out_of_fold import fit_predictor, validate_fold
from cuvee.training.plan import Plan
from cuvee.utils.progress import log_info

_MAX_BLEND_ROWS = 1_000_000
"""The out-of-fold rows that the partitions of a cluster pool."""
_MAX_ERROR_SAMPLE = 100_000
_FOLD_SEED_STRIDE = 100


def train(
    data: Dataset,
    plan: Plan,
    fold_strategy: FoldStrategy,
    seed: int,
    executor: Executor = run_locally,
    *,
    compact: bool = False,
) -> Ensemble:
    """Return the predictors of `plan` fitted on `data`, with a blend that was validated by `fold_strategy`.

    `compact` discards the parameters of entities without IDs. Queries must then give such entities by their features.
    """
    for predictor in plan.predictors:
        check_feedback(predictor, data)
    log_info(f"Fitting {plan}.")
    settings = fold_strategy.tune(plan.predictors, data, seed)
    folds = fold_strategy.split(data, plan.fold_count, seed) if plan.combiner else ()

    tasks: list[Task] = [
        partial(fit_predictor, predictor, seed + index, compact) for index, predictor in enumerate(settings)
    ]
    tasks += [
        partial(validate_fold, plan.fold_predictors or settings, fold, seed + _FOLD_SEED_STRIDE * number, compact)
        for number, fold in enumerate(folds, 1)
    ]
    results = executor(data, tasks)
    predictors, fold_tables = tuple(results[: len(settings)]), results[len(settings) :]

    local_table = HeldOut.concatenate(fold_tables) if fold_tables else None
    table = None if local_table is None else _pool_partitions(local_table, data)
    transform = fold_strategy.fit_transform(data, table or None)
    if table and not transform.feedback_type.has_target:
        table, local_table = (
            drop_lists_without_positives(table),
            local_table and drop_lists_without_positives(local_table),
        )

    estimates = estimate_all(predictors, build_feature_queries(data, slice(1)))
    names, main_name = estimates.names, estimates.main_name
    can_blend = table is not None and count_groups(table.groups) >= MIN_GROUP_COUNT
    errors = np.ones(1, np.float32) if can_blend else _sample_baseline_errors(data)
    ensemble = Ensemble(
        predictors=predictors, blend=Blend.from_estimate(names, main_name, transform, errors), settings=settings
    )
    if plan.combiner is None or not can_blend:
        return ensemble
    return replace(ensemble.with_combiner(plan.combiner, seed, table), out_of_fold=local_table)


def _pool_partitions(table: HeldOut, data: Dataset) -> HeldOut:
    communicator = data.communicator
    if communicator.partition_count == 1:
        return table
    sample = table.subsample(_MAX_BLEND_ROWS // communicator.partition_count)
    return HeldOut.concatenate(communicator.all_gather("out-of-fold rows", sample))


def _sample_baseline_errors(data: Dataset) -> Floats:
    """Without validation rows, a baseline's errors size the intervals. A stronger predictor's would be too small."""
    sample = data.take(slice(None, None, data.total_row_count // _MAX_ERROR_SAMPLE + 1))
    errors = sample.target - Biases.fit(data).predict(sample.queries)
    return data.communicator.all_concatenate("baseline errors", errors)
