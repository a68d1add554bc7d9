"""The mean plus a bias for each entity, which every other predictor must beat."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, as_doubles, as_floats, sigmoid
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK
from cuvee.kernels.indexing import add_moments
from cuvee.protocols import Estimates, Predictor, check_feedback
from cuvee.stored import require, stored

_ITERATION_COUNT = 4
_MIN_PRIOR_COUNT, _MAX_PRIOR_COUNT = 0.01, 5.0
_MIN_RATE = 1e-6


@stored("cuvee.biases")
class Biases:
    """estimate = mean + b_user + b_item, by alternating shrunk means."""

    mean: float
    user_biases: Floats
    item_biases: Floats
    prior_counts: tuple[float, float]
    """For users and for items: the number of average rows that each entity is taken to have besides its own."""

    @classmethod
    def fit(cls, data: Dataset) -> Self:
        user_biases = np.zeros(data.sizes[USER])
        weights, sums, _ = _compute_moments(data, ITEM, user_biases)
        mean = float(sums.sum() / weights.sum())
        prior_counts = _estimate_prior_count(data, USER, mean), _estimate_prior_count(data, ITEM, mean)
        for _ in range(_ITERATION_COUNT):
            item_biases = _compute_shrunk_means(data, ITEM, mean + user_biases, prior_counts[ITEM])
            user_biases = _compute_shrunk_means(data, USER, mean + item_biases, prior_counts[USER])
        return cls(
            mean=mean, user_biases=as_floats(user_biases), item_biases=as_floats(item_biases), prior_counts=prior_counts
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return len(self.user_biases), len(self.item_biases)

    def predict(self, queries: Queries) -> Floats:
        return np.float32(self.mean) + self.user_biases[queries.codes[USER]] + self.item_biases[queries.codes[ITEM]]

    def fold_in_users(self, history: Dataset) -> Self:
        offsets = self.mean + as_doubles(self.item_biases)
        return replace(
            self, user_biases=as_floats(_compute_shrunk_means(history, USER, offsets, self.prior_counts[USER]))
        )

    def check(self) -> None:
        require(self.user_biases.ndim == self.item_biases.ndim == 1, "the dimensions of the biases")


def _compute_moments(data: Dataset, mode: int, offsets: Doubles) -> Doubles:
    """Return each entity's Σ w, Σ w y and Σ w y², where y is a target less the offset of its row's other entity."""
    weight = np.zeros(0, np.float32) if data.relative_weight is None else data.relative_weight
    sums = np.zeros((data.sizes[mode], 3))
    add_moments(data.codes[mode], data.codes[USER + ITEM - mode], offsets, data.target, weight, sums)
    return data.get_row_communicator(mode).all_reduce_sum("target moments", sums).T


def _compute_shrunk_means(data: Dataset, mode: int, offsets: Doubles, prior_count: float) -> Doubles:
    weights, sums, _ = _compute_moments(data, mode, offsets)
    return sums / (weights + prior_count)


def _estimate_prior_count(data: Dataset, mode: int, mean: float) -> float:
    """Return the ratio of the variance within entities to that between them. Prices, for one, need little shrinkage."""
    weights, sums, squares = _compute_moments(data, mode, np.full(data.sizes[USER + ITEM - mode], mean))
    has_rows = weights > 0
    local_totals = np.array(
        [weights.sum(), squares.sum(), (sums[has_rows] ** 2 / weights[has_rows]).sum(), has_rows.sum()]
    )
    total_weight, total, explained, entity_count = data.get_entity_communicator(mode).all_reduce_sum(
        "variance components", local_totals
    )
    if total_weight < 1.5 * entity_count:
        return _MAX_PRIOR_COUNT
    within = (total - explained) / (total_weight - entity_count)
    between = total / total_weight - within
    return float(np.clip(within / between, _MIN_PRIOR_COUNT, _MAX_PRIOR_COUNT)) if between > 0 else _MAX_PRIOR_COUNT


@stored("cuvee.baseline")
class Baseline:
    """The mean plus a user bias and an item bias, and each entity's mean. It has no settings.

    For clicks, the biases are differences of log odds. Its signals are each entity's row count and standard deviation.
    """

    supported_feedback: ClassVar = EXPLICIT_FEEDBACK

    def fit(self, data: Dataset, seed: int) -> FittedBaseline:
        check_feedback(self, data)
        fitted_type = FittedClickBaseline if data.feedback_type.has_binary_target else FittedBaseline
        return fitted_type.from_dataset(data)

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()


def _compute_statistics(data: Dataset, mode: int, biases: Biases, variance: float, mean_count: float) -> Floats:
    """Return three rows: each entity's mean, log count, and standard deviation relative to that of all rows.

    Counts are percentages of `mean_count`, so that they mean the same in a fold as in the final fit.
    """
    log_counts = np.log1p(100 * data.counts[mode] / mean_count)
    weights, sums, squares = _compute_moments(data, mode, np.full(data.sizes[USER + ITEM - mode], biases.mean))
    means = sums / (weights + biases.prior_counts[mode])
    scatter = np.maximum(squares - means * (2 * sums - means * weights), 0) / (variance or 1)
    stds = np.sqrt((scatter + _MAX_PRIOR_COUNT) / (weights + _MAX_PRIOR_COUNT))
    return as_floats([biases.mean + means, log_counts, stds])


@stored("cuvee.fitted_baseline")
class FittedBaseline:
    biases: Biases
    variance: float
    mean_user_count: float
    users: Floats
    items: Floats
    baseline_names: ClassVar = ("baseline", "user mean", "item mean")

    @classmethod
    def from_dataset(cls, data: Dataset) -> Self:
        biases, variance = Biases.fit(data), float(data.target_sample.var(dtype=np.float64))
        mean_counts = [
            data.total_row_count / data.get_entity_communicator(mode).all_reduce_sum("entity count", data.sizes[mode])
            for mode in (USER, ITEM)
        ]
        users, items = (_compute_statistics(data, mode, biases, variance, mean_counts[mode]) for mode in (USER, ITEM))
        return cls(biases=biases, variance=variance, mean_user_count=mean_counts[USER], users=users, items=items)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.biases.sizes

    def estimate(self, queries: Queries) -> Estimates:
        values, signals = {"baseline": self.biases.predict(queries)}, {}
        for name, statistics, mode in (("user", self.users, USER), ("item", self.items, ITEM)):
            means, log_counts, stds = statistics.take(queries.codes[mode], axis=1)
            values[f"{name} mean"], signals[f"{name} count"], signals[f"{name} spread"] = means, log_counts, stds
        return Estimates(values, signals)

    def fold_in_users(self, history: Dataset) -> Self:
        users = _compute_statistics(history, USER, self.biases, self.variance, self.mean_user_count)
        return replace(self, biases=self.biases.fold_in_users(history), users=users)

    def refit(self, data: Dataset, seed: int) -> Self:
        """Fit from the start, but keep the class: a stored blend of clicks may have been fitted on either one."""
        return self.from_dataset(data)

    def select_users(self, user_codes: Codes) -> Self:
        user_codes = user_codes[user_codes < self.sizes[USER]]
        biases = replace(self.biases, user_biases=self.biases.user_biases[user_codes])
        return replace(self, biases=biases, users=self.users.take(user_codes, axis=1))

    def check(self) -> None:
        shapes = [self.users.shape, self.items.shape]
        require(shapes == [(3, size) for size in self.sizes], "FittedBaseline's statistics and its biases")


@stored("cuvee.fitted_click_baseline")
class FittedClickBaseline(FittedBaseline):
    """logit(estimate) = logit(user mean) + logit(item mean) − logit(mean). A sum of rates could leave (0, 1)."""

    def estimate(self, queries: Queries) -> Estimates:
        estimates = super().estimate(queries)
        rates = estimates.values["user mean"], estimates.values["item mean"], as_floats([self.biases.mean])
        user_log_odds, item_log_odds, mean_log_odds = map(_compute_log_odds, rates)
        baseline = sigmoid(user_log_odds + item_log_odds - mean_log_odds).clip(_MIN_RATE, 1 - _MIN_RATE)
        return Estimates(estimates.values | {"baseline": baseline}, estimates.signals)


def _compute_log_odds(rates: Floats) -> Floats:
    """A fold may have only clicks or none, so `rates` can be 0 or 1."""
    rates = rates.clip(_MIN_RATE, 1 - _MIN_RATE)
    return as_floats(np.log(rates / (1 - rates)))
