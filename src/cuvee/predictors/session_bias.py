"""Session bias: the mean residual of a user's ratings near the time of a query."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import LANES, Doubles, Floats, Longs, as_floats, round_mantissas
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.data.sparse import build_indptr
from cuvee.kernels.session_bias import sum_nearby_ratings
from cuvee.predictors.baseline import Biases
from cuvee.protocols import Estimates, Predictor, check_feedback
from cuvee.storage.invariants import are_parallel_vectors, is_valid_indptr
from cuvee.stored import require, stored

_TIME_SCALES = {"second": 1.0, "minute": 60.0, "hour": 3600.0, "month": 30 * 86_400.0}
_DECAY_RATES = as_floats(np.resize([1 / seconds for seconds in _TIME_SCALES.values()], LANES))
_MEAN_RATING_SCALES, _COUNT_SCALES = ("second", "minute"), ("second", "minute", "hour")
_MAX_TIME_DISTANCE = 365 * 86_400.0
_PRIOR_WEIGHT = 1.0
_TERM_COUNT = 3


@stored("cuvee.session_bias")
class Sittings:
    """Session bias: the baseline plus the mean residual of the user's ratings near the time of the query.

    There is an estimate for each time scale of a second, a minute, an hour and a month. The first two also give the
    mean rating without item biases, since items that are rated together tend to get similar ratings.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        """Return these settings, since a partition has all rows of its users."""
        return self, ()

    def fit(self, data: Dataset, seed: int) -> FittedSessionBias:
        """Return each user's residuals in order of time."""
        check_feedback(self, data)
        fitted = FittedSessionBias.from_dataset(data, Biases.fit(data))
        return replace(fitted, values=round_mantissas(fitted.values))


@stored("cuvee.fitted_session_bias")
class FittedSessionBias:
    biases: Biases
    indptr: Longs
    """The offsets of each user's ratings, which are in order of time."""
    times: Doubles
    values: Floats
    """For each rating, its weight times each of 1, its residual and its item's bias."""

    @classmethod
    def from_dataset(cls, data: Dataset, biases: Biases) -> Self:
        """Return the residuals of `biases` for the rows of `data` that have a time."""
        times, rows = np.full(len(data), np.nan) if data.time is None else data.time, data.group_by(USER).rows
        rows = rows[~np.isnan(times[rows])]
        timed = data.take(rows)
        values = np.ones((len(rows), _TERM_COUNT), np.float32)
        values[:, 1] = timed.target - biases.predict(timed.queries)
        values[:, 2] = biases.item_biases[timed.codes[ITEM]]
        if (weight := data.relative_weight) is not None:  # `timed` lacks the mean weight of all training rows.
            values *= weight[rows, None]
        return cls(biases=biases, indptr=build_indptr(timed.counts[USER]), times=times[rows], values=values)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.biases.sizes

    def estimate(self, queries: Queries) -> Estimates:
        """Return the estimates at each time scale. A query without a time gets the baseline."""
        sums = np.zeros((len(queries), _TERM_COUNT, LANES), np.float32)
        distances = np.full((2, len(queries)), _MAX_TIME_DISTANCE, np.float32)
        if queries.time is not None:
            users = queries.codes[USER]
            sum_nearby_ratings(self.indptr, self.times, self.values, users, queries.time, _DECAY_RATES, sums, distances)
        baseline, item_bias = self.biases.predict(queries), self.biases.item_biases[queries.codes[ITEM]]
        values, signals = {}, {}
        for lane, name in enumerate(_TIME_SCALES):
            weight_sum, residual_sum, item_bias_sum = sums[:, :, lane].T
            values[f"same {name}"] = baseline + residual_sum / (weight_sum + _PRIOR_WEIGHT)
            if name in _MEAN_RATING_SCALES:
                deviation_sum = residual_sum + item_bias_sum - weight_sum * item_bias
                values[f"same {name}, alike"] = baseline + deviation_sum / (weight_sum + _PRIOR_WEIGHT)
            if name in _COUNT_SCALES:
                signals[f"ratings that {name}"] = np.log1p(weight_sum)
        signals["time since last"], signals["time to next"] = np.log1p(np.minimum(distances, _MAX_TIME_DISTANCE))
        return Estimates(values, signals)

    def fold_in_users(self, history: Dataset) -> Self:
        """Return the predictor for the users of `history`."""
        return self.from_dataset(history, self.biases.fold_in_users(history))

    def check(self) -> None:
        require(
            are_parallel_vectors(self.times) and self.values.shape == (len(self.times), _TERM_COUNT),
            "FittedSessionBias.values must have a row for each time",
        )
        require(
            len(self.indptr) == self.sizes[USER] + 1 and is_valid_indptr(self.indptr, len(self.times)),
            "FittedSessionBias.indptr must divide the ratings among the users",
        )
