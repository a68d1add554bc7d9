"""The default plan for implicit feedback, by effort and by the data's shape."""

from dataclasses import replace

import numpy as np

from cuvee.blending.combiners.auto import Auto
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.combiners.boosted_trees import BoostedTrees
from cuvee.blending.combiners.neural_network import NeuralNetwork
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.options import Effort
from cuvee.predictors.context_popularity import ContextPopularity
from cuvee.predictors.factorization.als import ALS
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.predictors.graph_filter import GraphFilter
from cuvee.predictors.item_item.ease import EASE, MAX_HEAD_SIZE, choose_penalty
from cuvee.predictors.item_item.rp3beta import RandomWalk
from cuvee.predictors.item_item.transitions import NearbyItems, NextItemRidge, SamePeriod, UpNext
from cuvee.predictors.popularity import Popularity
from cuvee.predictors.repeats import Repeats
from cuvee.predictors.sequence_factorization import SequenceFactorization
from cuvee.predictors.sequences import has_large_baskets
from cuvee.predictors.trending import Trending
from cuvee.protocols import Predictor
from cuvee.training.folds.lists import ListFolds
from cuvee.training.plan import Plan

_LIST_COUNTS = {"quick": 2000, "standard": 4000, "best": 20_000}
_COMBINERS: dict[Effort, Combiner] = {
    "quick": NeuralNetwork(),
    "standard": Auto(candidates=(NeuralNetwork(), BoostedTrees())),
    "best": Auto(
        candidates=(NeuralNetwork(units=64, steps=2000), BoostedTrees(trees=100, leaves=12, learning_rate=0.12))
    ),
}
_MIN_REPEAT_FRACTION = 0.005
_MIN_EVENTS_PER_ITEM = 5
"""With fewer, vectors that are learned from random starting values are mostly noise."""
_MAX_DENSE_ENTITIES = 300_000
"""With more users and items, vectors are short and the graph filter is left out, to bound memory."""
_MAX_TUNED_ROWS = 300_000
_FOLD_ROW_BUDGET, _MAX_PERIOD_COUNT = 550_000, 8


def choose_list_folds(effort: Effort, is_for_choices: bool = False) -> ListFolds:
    """Return the fold strategy for lists."""
    return ListFolds(_LIST_COUNTS[effort], is_for_choices)


def plan_implicit_feedback(data: Dataset, effort: Effort) -> Plan:
    """Return the default plan for events."""
    communicator = data.communicator
    user_count = communicator.all_reduce_sum("user count", data.sizes[USER])
    is_large = user_count + data.sizes[ITEM] > _MAX_DENSE_ENTITIES
    if data.time is None:
        predictors = _list_untimed_predictors(data, effort, is_large)
        fold_count = min(
            max(round(_LIST_COUNTS[effort] / user_count), 1), {"quick": 1, "standard": 3, "best": 8}[effort]
        )
    else:
        predictors = _list_temporal_predictors(data, effort, is_large)
        fold_count = _choose_period_count(data, effort)
    pair_count = communicator.all_reduce_sum("pair count", len(data.seen_pairs.values))
    if pair_count < (1 - _MIN_REPEAT_FRACTION) * data.total_row_count:
        predictors.append(Repeats())
    if len(data.modes) > 2:
        predictors.append(ContextPopularity())
    return Plan(predictors=tuple(predictors), combiner=_COMBINERS[effort], fold_count=fold_count)


def _choose_period_count(data: Dataset, effort: Effort) -> int:
    """More cutoffs make the blend depend less on one period. The folds have a budget of rows in all."""
    if effort == "quick":
        return 1
    # A period of large baskets has many relevant items in each list.
    min_count = 1 if data.total_row_count > _FOLD_ROW_BUDGET and has_large_baskets(data) else 2
    count = max(round(_FOLD_ROW_BUDGET / data.total_row_count), min_count)
    return min(count * (2 if effort == "best" else 1), _MAX_PERIOD_COUNT)


def _create_factorization(rank: int, iterations: int, confidence: float = 5.0) -> Factorization:
    """Beside the other predictors, tuning it would gain less than it costs."""
    return Factorization(
        rank=rank, solver=ALS(confidence=confidence, penalty=30.0, feature_penalty=32.0, iterations=iterations)
    )


def _list_temporal_predictors(data: Dataset, effort: Effort, is_large: bool) -> list[Predictor]:
    predictors: list[Predictor] = [
        SamePeriod(),
        UpNext(),
        Popularity(),
        # Vectors that have not converged would keep moving in later updates, and break an external index.
        _create_factorization(16 if is_large else 32, 3 if is_large else 10),
    ]
    if not data.communicator.broadcast("is time ordinal", data.is_time_ordinal):
        predictors.append(Trending())
    if effort != "quick" or data.event is not None:
        predictors.append(NearbyItems())
    is_dense = data.total_row_count >= _MIN_EVENTS_PER_ITEM * data.sizes[ITEM]
    if effort != "quick" and is_dense:
        neighbor_count = 32 if effort == "standard" else 64  # the cost is quadratic in it
        predictors.insert(0, EASE(penalty=choose_penalty(data), item_power=0.0, neighbor_count=neighbor_count))
    # Within large baskets the order says little, and a sequence model does not repay its cost.
    if is_dense and (effort == "best" or (effort == "standard" and not has_large_baskets(data))):
        predictors.append(SequenceFactorization(max_examples=1_500_000 if effort == "standard" else 6_000_000))
    if effort == "best":
        predictors += [NextItemRidge(), RandomWalk(discount=0.4)]
    return predictors


def _list_untimed_predictors(data: Dataset, effort: Effort, is_large: bool) -> list[Predictor]:
    is_small_catalog = data.sizes[ITEM] <= MAX_HEAD_SIZE
    # The sparser the matrix, the more an observed cell must outweigh an empty one.
    density = data.communicator.broadcast("density", len(data) / (data.sizes[USER] * data.sizes[ITEM]))
    confidence = float(np.clip(0.5 / np.sqrt(density), 2, 20))
    if effort == "quick":
        table = EASE(penalty=choose_penalty(data), item_power=0.0) if is_small_catalog else RandomWalk(discount=0.3)
        return [table, _create_factorization(32, 3, confidence), Popularity()]
    is_best, has_few_rows = effort == "best", data.total_row_count <= _MAX_TUNED_ROWS
    is_tuned, is_compact = has_few_rows or (is_best and is_small_catalog), has_few_rows or is_small_catalog
    ease = EASE() if is_tuned else EASE(penalty=choose_penalty(data), item_power=0.0)
    rank = (32 if is_large else 64) * (1 if not is_best else 2 if is_large or is_tuned else 4)
    predictors: list[Predictor] = [
        replace(ease, neighbor_count=2 * ease.neighbor_count) if is_best and not is_tuned else ease,
        RandomWalk(discount=0.3),
        Factorization(rank=rank) if is_tuned else _create_factorization(rank, 5, confidence),
        Popularity(),
    ]
    # Factorizations of other ranks and confidences err differently, and cost little.
    if is_compact:
        predictors.append(_create_factorization(24, 6, confidence / 2))
    if is_tuned:
        predictors.append(_create_factorization(64, 8, 2.5 * confidence))
    if is_best and not is_large:
        predictors.append(_create_factorization(64, 8, confidence / 5 if is_compact else confidence))
    if is_best and is_compact:
        predictors += [GraphFilter(rank=48), RandomWalk(discount=0.0)]
    if not is_large and not is_compact:
        predictors.append(GraphFilter(rank=512 if is_best else 256))
    return predictors


def plan_choices(events: Dataset, effort: Effort) -> Plan:
    """Return a cheap plan for the lists of a ratings model, from its rows as `events`."""
    predictors: list[Predictor] = [RandomWalk(discount=0.3) if events.time is None else SamePeriod(), Popularity()]
    predictors.append(_create_factorization(32, 3 if effort == "quick" else 5))
    if events.time is not None:
        predictors.append(Trending())
    if events.time is not None and effort != "quick":
        predictors.append(NearbyItems())
    return Plan(predictors=tuple(predictors), combiner=NeuralNetwork(), fold_count=1)
