"""The default plan for ratings and clicks, by effort and by the data's shape."""

import numpy as np

from cuvee.blending.combiners.auto import Auto
from cuvee.blending.combiners.feature_weighted import FeatureWeighted
from cuvee.data.dataset import MAX_LEVELS, Dataset
from cuvee.options import MAX_FOLDS, Effort
from cuvee.predictors.baseline import Baseline
from cuvee.predictors.factorization.feature_crosses import Crossed
from cuvee.predictors.factorization.gibbs import Gibbs
from cuvee.predictors.factorization.gibbs.solver import choose_rank, count_entities
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.predictors.gaussian_process import GaussianProcess
from cuvee.predictors.knn import Neighbours
from cuvee.predictors.session_bias import Sittings
from cuvee.protocols import Predictor
from cuvee.training.plan import Plan

_TINY_ROWS, _SMALL_ROWS, _LARGE_ROWS, _HUGE_ROWS = 20_000, 300_000, 2_000_000, 20_000_000
_ROWS_PER_ENTITY = 5
"""The cost of a user or an item in rows, since each takes a linear solve in every sweep."""
_MIN_ROWS_PER_ENTITY = 4
"""With fewer, sampling is no more accurate than SGD, and takes many times as long."""
_MIN_PAIRS_PER_ROW = 0.8
"""With fewer distinct pairs for each row, a pair's other rows are worth a predictor."""


def plan_explicit_feedback(data: Dataset, effort: Effort) -> Plan:
    """Return the default plan for ratings or clicks."""
    row_count = data.total_row_count
    simple: list[Predictor] = [Baseline(), *([Sittings()] if data.time is not None else [])]
    can_use_sgd = data.communicator.partition_count == 1
    if row_count > (_LARGE_ROWS if effort == "quick" else _HUGE_ROWS) and can_use_sgd:
        return Plan(predictors=(Factorization(solver="sgd"), Baseline()), combiner=FeatureWeighted(), fold_count=1)
    if _SMALL_ROWS < row_count < _MIN_ROWS_PER_ENTITY * count_entities(data) and effort != "best" and can_use_sgd:
        return Plan(predictors=(Factorization(solver="sgd"), *simple), combiner=FeatureWeighted(), fold_count=1)
    if effort == "quick":
        final, cheap = (Factorization(rank=15, solver=Gibbs(sweeps=sweeps)) for sweeps in (24, 12))
        return Plan(
            predictors=(final, *simple), fold_predictors=(cheap, *simple), combiner=FeatureWeighted(), fold_count=1
        )

    is_tiny, is_large = row_count <= _TINY_ROWS, row_count > _LARGE_ROWS
    is_small = row_count + _ROWS_PER_ENTITY * count_entities(data) <= _SMALL_ROWS
    fold_count = 8 if is_tiny else 5 if is_small else 1 if is_large else 2
    rank, sweeps, neighbors = choose_rank(data), 120 if is_small else 80, Neighbours()
    if effort == "best":
        rank, sweeps = rank if is_tiny else 2 * rank + 1, 160 if is_large else 240
        fold_count, neighbors = min(2 * fold_count, MAX_FOLDS), Neighbours(kept=512)
        simple.insert(0, GaussianProcess())
    # An ordered probit costs twice as much, and pays because its errors differ from the linear fit's.
    is_ordinal = 2 < len(np.unique(data.target_sample)) <= MAX_LEVELS
    ordinal_choices = (False, True) if is_ordinal and (effort == "best" or is_tiny) else (False,)
    has_repeats = not is_large and len(data.pairs.values) < _MIN_PAIRS_PER_ROW * len(data)
    has_repeats = data.communicator.broadcast("has repeated pairs", has_repeats)

    def list_predictors(sweeps: int) -> tuple[Predictor, ...]:
        def create_factorization(ordinal: bool, history: bool = True) -> Factorization:
            return Factorization(rank=rank, solver=Gibbs(sweeps=sweeps, ordinal=ordinal, history=history))

        if has_repeats:
            crossed = [
                Crossed(factorization=create_factorization(ordinal, history=False)) for ordinal in ordinal_choices
            ]
            return *crossed, create_factorization(False), neighbors, *simple
        return *map(create_factorization, ordinal_choices), neighbors, *simple

    return Plan(
        predictors=list_predictors(sweeps),
        fold_predictors=list_predictors(sweeps // 3),
        combiner=Auto(),
        fold_count=fold_count,
    )
