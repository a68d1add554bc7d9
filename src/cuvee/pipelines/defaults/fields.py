"""The default predictors for ratings and clicks that have context fields."""

import math
from dataclasses import replace

from cuvee.blending.combiners.feature_weighted import FeatureWeighted
from cuvee.blending.combiners.global_ridge import Global
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.options import Effort
from cuvee.predictors.baseline import Baseline
from cuvee.predictors.factorization.gibbs import Gibbs
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.predictors.fields.boosting import FieldBoosting
from cuvee.predictors.fields.factorization_machine import FieldFactorization
from cuvee.predictors.group_mean import GroupMean
from cuvee.protocols import Predictor
from cuvee.training.plan import Plan

_MAX_FEW_CONTEXTS = 5
"""With more, most pairs of fields are pairs of contexts, which the joint factorization does not model."""
_MAX_CONTEXT_VALUES = 1000
"""A context with more values is an entity like the user and the item."""
_SMALL_ROW_COUNT, _LARGE_ROW_COUNT = 300_000, 5_000_000
_MAX_ENSEMBLE_COUNT = 4


def adapt_plan_to_fields(data: Dataset, effort: Effort, plan: Plan) -> Plan:
    """Return the plan for a table of ratings or clicks, given the `plan` that is made for users and items.

    The joint factorization models a user and an item best, so it stays wherever its cost is moderate, and the field
    predictors join it. They replace it if either ID is absent, or if a large table has many contexts.
    """
    contexts = data.modes[ITEM + 1 :]
    if not contexts or data.communicator.partition_count > 1:
        return plan
    has_many_contexts, is_small = len(contexts) > _MAX_FEW_CONTEXTS, len(data) <= _SMALL_ROW_COUNT
    if not (data.modes[USER].has_ids and data.modes[ITEM].has_ids) or (has_many_contexts and not is_small):
        return plan_fields(data, effort)
    has_entity_context = any(mode.has_ids and mode.size > _MAX_CONTEXT_VALUES for mode in contexts)
    if has_entity_context and not is_small and data.feedback_type.has_binary_target and effort == "standard":
        # Crosses of three IDs matter most here, so neighborhood predictors and long Markov chains do not pay.
        return _append_predictor(plan_fields(data, effort), *map(_create_short_factorization, (24, 12)))
    if effort == "quick":
        return plan
    if has_many_contexts:
        plan = _append_predictor(plan, FieldFactorization(), FieldFactorization())
    return _append_predictor(plan, *_choose_trees(data, effort))


def _create_short_factorization(sweeps: int) -> Factorization:
    return Factorization(rank=15, solver=Gibbs(sweeps=sweeps))


def _append_predictor(plan: Plan, predictor: Predictor, fold_predictor: Predictor) -> Plan:
    fold_predictors = (*(plan.fold_predictors or plan.predictors), fold_predictor)
    return replace(plan, predictors=(*plan.predictors, predictor), fold_predictors=fold_predictors)


def plan_fields(data: Dataset, effort: Effort) -> Plan:
    """Return a blend of the field-weighted factorization machine, boosted trees and the baseline."""
    row_count = len(data)
    machine = FieldFactorization(rank={"quick": 8, "standard": 16, "best": 32}[effort])
    fold_machine = machine
    if row_count > _LARGE_ROW_COUNT and effort != "best":
        machine, fold_machine = (
            replace(machine, max_epochs=1 if effort == "quick" else 2),
            replace(machine, max_epochs=1),
        )
    trees, fold_trees = _choose_trees(data, effort)
    max_fold_count = {"quick": 1, "standard": 3, "best": 8}[effort]
    has_ids = data.modes[USER].has_ids or data.modes[ITEM].has_ids
    baseline = Baseline() if has_ids else GroupMean(name="mean", mode=USER)
    return Plan(
        predictors=(machine, trees, baseline),
        fold_predictors=(fold_machine, fold_trees, baseline),
        combiner=Global() if effort == "quick" else FeatureWeighted(),
        fold_count=min(max_fold_count, math.ceil(_SMALL_ROW_COUNT / row_count)),
    )


def _choose_trees(data: Dataset, effort: Effort) -> tuple[FieldBoosting, FieldBoosting]:
    """Return the settings of the final fit, and cheaper ones for the validation folds."""
    max_crosses, max_rows = {"quick": (10, 100_000), "standard": (40, 500_000), "best": (100, 2_000_000)}[effort]
    ensemble_count = min(max(max_rows // (4 * len(data)), 1), _MAX_ENSEMBLE_COUNT)
    trees = FieldBoosting(max_crosses=max_crosses, max_rows=max_rows, ensemble_count=ensemble_count)
    return trees, replace(trees, max_rows=max_rows // 2, ensemble_count=1)
