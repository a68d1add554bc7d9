"""What everyone chooses."""

from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK
from cuvee.protocols import Estimates, Predictor, check_feedback
from cuvee.retrieval.top_k import order_items
from cuvee.stored import replace_keeping, require, stored

_HALF_LIFE = 0.05
_MAX_TIME_SAMPLE = 1000


@stored("cuvee.popularity")
class Popularity:
    """log(1 + the item's number of users) and, with times, its recent popularity: log(1 + Σ ½^(age / 5%)).

    An event's age is the fraction of all events that came after it. With event types, only target events count.
    """

    supported_feedback: ClassVar = IMPLICIT_FEEDBACK

    def fit(self, data: Dataset, seed: int) -> PopularItems:
        check_feedback(self, data)
        events, communicator, size = data.take(data.is_target_row), data.communicator, data.sizes[ITEM]
        counts = {"popularity": np.bincount((data if data.event is None else events).pairs.indices, minlength=size)}
        time_quantiles = np.zeros(0)
        if events.time is not None:
            has_time = ~np.isnan(events.time)
            sample = events.time[has_time][:: 1 + data.total_row_count // _MAX_TIME_SAMPLE]
            time_quantiles = np.sort(communicator.all_concatenate("event times", sample))
            decays = 0.5 ** (_compute_ages(time_quantiles, events.time[has_time]) / _HALF_LIFE)
            counts["recent popularity"] = np.bincount(events.codes[ITEM][has_time], decays, size)
        scores = {name: as_floats(np.log1p(communicator.all_reduce_sum(name, count))) for name, count in counts.items()}
        return PopularItems(
            time_quantiles=time_quantiles, activity=_compute_activity(data, time_quantiles), scores=scores
        )

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()


def _compute_ages(time_quantiles: Doubles, times: Doubles) -> Doubles:
    """A missing time has the age 0."""
    return 1 - np.searchsorted(time_quantiles, times, side="right") / max(1, len(time_quantiles))


def _compute_activity(data: Dataset, time_quantiles: Doubles) -> Floats:
    """Return two rows: each user's log item count, and the log age of the user's last event."""
    return as_floats(
        [np.log1p(np.diff(data.pairs.indptr)), np.log(_compute_ages(time_quantiles, data.last_times) + 0.01)]
    )


@stored("cuvee.popular_items")
class PopularItems:
    time_quantiles: Doubles
    activity: Floats
    scores: dict[str, Floats]
    baseline_names: ClassVar = ("popularity", "recent popularity")
    candidate_fraction: ClassVar = 0.4

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.activity.shape[1], len(self.scores["popularity"])

    def estimate(self, queries: Queries) -> Estimates:
        values = {name: scores.take(queries.codes[ITEM]) for name, scores in self.scores.items()}
        counts, absences = self.activity.take(queries.codes[USER], axis=1)
        return Estimates(values, {"user count": counts, "user absence": absences, "item count": values["popularity"]})

    def get_item_order(self) -> Codes:
        return self._order

    def fold_in_users(self, history: Dataset) -> Self:
        return replace_keeping(self, "_order", activity=_compute_activity(history, self.time_quantiles))

    @cached_property
    def _order(self) -> Codes:
        return order_items(self.scores["popularity"])

    def check(self) -> None:
        shapes = {scores.shape for scores in self.scores.values()}
        require("popularity" in self.scores and len(shapes) == 1, "the shapes of PopularItems.scores")
