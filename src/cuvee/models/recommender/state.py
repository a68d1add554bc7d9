"""What a recommender holds. Its methods are written against this class, so that they need not import `Model`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from cuvee.arrays import Codes, Floats
from cuvee.blending.blend import Blend
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.segments import COLD_USER, assign_list_segments, assign_segments
from cuvee.data.dataset import Dataset, Queries
from cuvee.data.schema import Schema
from cuvee.protocols import EstimateTable, FittedPredictor, SupportsVectors
from cuvee.stored import require
from cuvee.training.ensemble import Ensemble, EnsembleOutput

CHOICE_EVENT_NAMES = ("unliked", "liked")
"""The event types of `build_choice_events`."""
_RATING_WEIGHT = 0.6
"""The log odds in a list for one standard deviation of the rating. The choices alone hardly reflect low ratings."""
_UNLIKED_VALUE = 0.6
"""A rating below the mean still shows what its user chooses."""


@dataclass(frozen=True)
class Scorer:
    """An ensemble together with the rows that it knows."""

    data: Dataset
    ensemble: Ensemble
    rating_ensemble: Ensemble | None = None
    """If `ensemble` predicts the choices of a ratings model: that of the ratings, which adds a term to list scores."""

    def assign_segments(self, queries: Queries) -> Codes:
        assign = assign_list_segments if self.ensemble.blend.is_listwise else assign_segments
        return assign(self.data, queries)

    def estimate(self, queries: Queries) -> EnsembleOutput:
        """Return the estimates and their blend for one batch of queries."""
        return self.ensemble.estimate(queries, self.assign_segments(queries))

    def compute_list_scores(self, pairs: Queries, table: EstimateTable, blends: Sequence[Blend]) -> list[Floats]:
        """Return the scores that order lists under each of `blends`, from the estimates `table` for `pairs`."""
        segments = self.assign_segments(pairs)
        rating_terms = self.compute_rating_terms(pairs, segments)
        return [blend.compute_scores(table.values, table.signals, segments) + rating_terms for blend in blends]

    def compute_rating_terms(self, pairs: Queries, segments: Codes) -> Floats | float:
        """Return a multiple of the factorization's standardized rating, which costs far less than the blend's."""
        ratings = self.rating_ensemble
        factors = ratings and ratings.find_predictor(SupportsVectors)  # type: ignore[type-abstract]
        if ratings is None or not factors:
            return 0.0
        estimates = cast(FittedPredictor, factors).estimate(pairs).get_main()[1]
        return _RATING_WEIGHT * ratings.blend.transform.standardize_target(estimates) * (segments != COLD_USER)


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelState:
    schema: Schema
    data: Dataset
    ensemble: Ensemble
    seed: int
    choice_ensemble: Ensemble | None = None
    """In a ratings model: the ensemble that predicts which items a user chooses and likes, for lists."""

    @property
    def predictors(self) -> tuple[FittedPredictor, ...]:
        return self.ensemble.predictors

    @property
    def blend(self) -> Blend:
        return self.ensemble.blend

    @property
    def held_out(self) -> HeldOut | None:
        """The out-of-fold table, or None if the model has no fitted blend."""
        return self.ensemble.out_of_fold

    @property
    def scorer(self) -> Scorer:
        """The scorer of the target."""
        return Scorer(self.data, self.ensemble)

    @cached_property
    def list_scorer(self) -> Scorer:
        """The scorer that orders lists by default."""
        if self.choice_ensemble is None:
            return self.scorer
        return Scorer(build_choice_events(self.data, self.ensemble), self.choice_ensemble, self.ensemble)

    @cached_property
    def end_time(self) -> float:
        """The time of the latest row, or NaN."""
        return float(np.fmax.reduce(self.data.last_times))

    @cached_property
    def default_weight(self) -> float:
        """The weight of a folded-in row that has none, in the unit of the training weights."""
        if self.data.weight is None or self.data.feedback_type.has_target:
            return self.data.mean_weight
        positive_weights = self.data.weight[self.data.weight > 0]
        return float(np.median(positive_weights)) if len(positive_weights) else 1.0

    def find_relevant_rows(self, rows: Dataset) -> np.ndarray:
        """Return which of `rows` a list should hold: target events, clicks, or ratings above the training mean."""
        if not self.data.feedback_type.has_target:
            return rows.is_target_row
        return is_liked(rows.target, self.ensemble)

    def check(self) -> None:
        require(self.schema.sizes == self.data.sizes, "the sizes of Model.schema and of Model.data")
        for ensemble in filter(None, (self.ensemble, self.choice_ensemble)):
            require(len(ensemble.settings) == len(ensemble.predictors), "a Model's settings and its predictors")
            ensemble.check_sizes(self.data.sizes)


def is_liked(target: Floats, ensemble: Ensemble) -> np.ndarray:
    """Return which of the ratings `target` are above the training mean of `ensemble`."""
    return target > ensemble.blend.transform.mean


def build_choice_events(ratings: Dataset, ensemble: Ensemble) -> Dataset:
    """Return `ratings` as implicit events of two types. The target type is a rating above the mean of `ensemble`."""
    return replace(
        ratings,
        feedback="implicit",
        target=np.ones_like(ratings.target),
        weight=None,
        global_mean_weight=None,
        event=is_liked(ratings.target, ensemble).astype(np.int32),
        is_target_event=np.array([False, True]),
        event_values=np.array([_UNLIKED_VALUE, 1], np.float32),
        is_every_event_seen=True,
    )
