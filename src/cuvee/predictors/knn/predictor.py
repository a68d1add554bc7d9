"""Item-based and user-based nearest neighbors, which are one algorithm with the modes swapped."""

from dataclasses import field, replace
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats, round_mantissas
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.kernels import knn_prediction as kernels
from cuvee.options import format_option
from cuvee.predictors.baseline import Biases
from cuvee.predictors.knn.similarity_index import CandidatePool, ResidualMatrix, SimilarityIndex, get_other_mode
from cuvee.protocols import Estimates, check_feedback
from cuvee.storage.invariants import are_indices_in_range
from cuvee.stored import require, stored
from cuvee.utils.memory import check_available_memory
from cuvee.utils.parallel import parallel_map
from cuvee.utils.validation import check_choice, check_integer, check_range

_MODE_NAMES = {USER: "user", ITEM: "item"}
_MAX_NEIGHBORS = 10_000
_BYTES_PER_ROW = 120
_INTERIOR_NEIGHBOR_COUNT = 4
"""The number of nearest users, and of nearest items, that the interior estimate combines."""
_PRIOR_WEIGHT = 0.02
"""The weight of the baseline, so that one neighbor of low similarity does not determine an estimate."""
_TIME_SCALES = {ITEM: 300.0, USER: 90 * 86_400.0}
"""In seconds. A user's ratings correlate within a session, and an item's over months."""


class NearestNeighbors(NamedTuple):
    """A row for each query with its nearest rated neighbors, padded with zeros."""

    codes: Codes
    weights: Floats
    residuals: Floats


@stored("cuvee.neighbors")
class Neighbours:
    """Item-based and user-based k-nearest neighbors, on the residuals of a baseline.

    With b the baseline, y a rating's residual, w the squared similarity and d a pair's mean difference in y, the
    estimates are b + y + d for the nearest neighbor, the weighted mean b + Σ w y / Σ w, and slope one,
    b + Σ w (y + d) / Σ w. With both modes, the interior estimate for user u and item i is b plus the weighted mean of
    y[v, i] + y[u, j] − y[v, j] over the nearest users v and items j.

    Parameters
    ----------
    along
        The mode of the neighbors: "item", "user" or "both".
    count
        The number of neighbors in one estimate.
    kept
        The number of neighbors stored for each entity. With "both", users keep a third as many.
    shrinkage
        A similarity from n shared ratings is multiplied by n / (n + shrinkage).

    Raises
    ------
    SettingError
        If `along` is unknown, `shrinkage` is negative, or 1 ≤ `count` ≤ `kept` ≤ 10,000 does not hold.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    along: Literal["item", "user", "both"] = field(default="both", kw_only=False)
    count: int = 40
    kept: int = 256
    shrinkage: float = 100.0

    def __post_init__(self) -> None:
        check_choice("along", self.along, ("item", "user", "both"))
        check_integer("count", self.count, 1, _MAX_NEIGHBORS)
        check_integer("kept", self.kept, self.count, _MAX_NEIGHBORS)
        check_range("shrinkage", self.shrinkage, is_inclusive=True)

    def get_max_neighbors(self, mode: int) -> int:
        """Return the number of neighbors stored for an entity of `mode`. Beside item neighbors, users add little."""
        return max(self.count, self.kept // 3) if mode == USER and self.along == "both" else self.kept

    def fit(self, data: Dataset, seed: int) -> FittedNeighbors:
        """Return the residuals of `data`, and each entity's most similar entities."""
        check_feedback(self, data)
        advice = f"Use {format_option('effort', 'quick')}, or fewer rows."
        check_available_memory(_BYTES_PER_ROW * len(data), "The nearest-neighbor search", advice)
        biases, scale = Biases.fit(data), float(data.target.std(dtype=np.float64)) or 1.0
        residuals = round_mantissas(_compute_residuals(data, biases, scale))
        matrices = parallel_map(lambda mode: ResidualMatrix.from_dataset(data, mode, residuals), (USER, ITEM))

        def fit_mode(mode: int) -> ModeNeighbors:
            by_entity, by_rater = matrices[mode].matrix, matrices[get_other_mode(mode)]
            pool = CandidatePool.select(by_entity, by_rater.matrix)
            index = SimilarityIndex.build(by_entity, pool, len(by_entity), self.get_max_neighbors(mode), self.shrinkage)
            return ModeNeighbors(
                mode=mode, index=index.round_values(), residuals=by_rater, pool=pool if mode == USER else None
            )

        modes = parallel_map(fit_mode, [mode for mode in (ITEM, USER) if self.along in ("both", _MODE_NAMES[mode])])
        return FittedNeighbors(settings=self, biases=biases, scale=scale, modes=tuple(modes))


@stored("cuvee.mode_neighbors")
class ModeNeighbors:
    """The neighbors of the entities of one mode. The entities of the other mode are their raters."""

    mode: int
    index: SimilarityIndex
    residuals: ResidualMatrix
    """A row for each rater."""
    pool: CandidatePool | None
    """Stored for users only, to find the neighbors of a user who is folded in."""

    def aggregate_neighbors(self, queries: Queries, count: int, nearest_count: int) -> tuple[Floats, NearestNeighbors]:
        """Return the statistics of each query's `count` nearest rated neighbors, and the first `nearest_count`."""
        raters, shape = queries.codes[get_other_mode(self.mode)], (len(queries), nearest_count)
        statistics = np.zeros((kernels.STATISTIC_COUNT, len(queries)), np.float32)
        nearest = np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        kernels.aggregate_neighbors(
            as_codes(np.argsort(raters)),
            queries.codes[self.mode],
            raters,
            np.full(len(queries), np.nan) if queries.time is None else queries.time,
            (*self.index.similarities.arrays, self.index.differences),
            (*self.residuals.matrix.arrays, self.residuals.times),
            _PRIOR_WEIGHT,
            _TIME_SCALES[self.mode],
            statistics,
            nearest,
            np.zeros(self.residuals.matrix.column_count, np.int32),
            np.empty(count, np.int64),
        )
        return statistics, NearestNeighbors(*nearest)

    def check(self) -> None:
        entity_count = self.residuals.matrix.column_count
        require(
            self.mode in _MODE_NAMES and self.index.similarities.column_count == entity_count,
            "ModeNeighbors.index and ModeNeighbors.residuals must have a column for each user or for each item",
        )
        require((self.pool is not None) == (self.mode == USER), "ModeNeighbors must have a pool for users only")
        if self.pool:
            require(
                are_indices_in_range(self.pool.codes, entity_count)
                and len(self.pool.by_rater) == len(self.residuals.matrix),
                "ModeNeighbors.pool must hold valid codes and a row for each rater",
            )


@stored("cuvee.fitted_neighbors")
class FittedNeighbors:
    settings: Neighbours
    biases: Biases
    scale: float
    """The standard deviation of the target, which is the unit of the residuals."""
    modes: tuple[ModeNeighbors, ...]
    """The item neighbors come first."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.biases.sizes

    def estimate(self, queries: Queries) -> Estimates:
        """Return the estimates of each mode, with the neighbors' total weight and spread as meta-features."""
        residuals, signals, nearest_by_mode = {}, {}, []
        for neighbors in self.modes:
            name = _MODE_NAMES[neighbors.mode]
            statistics, nearest = neighbors.aggregate_neighbors(queries, self.settings.count, _INTERIOR_NEIGHBOR_COUNT)
            nearest_by_mode.append(nearest)
            residuals[f"{name} neighbours"] = statistics[kernels.MEAN]
            residuals[f"{name} slope one"] = statistics[kernels.SLOPE_ONE]
            residuals[f"nearest {name}"] = statistics[kernels.NEAREST]
            signals[f"nearest {name} similarity"] = statistics[kernels.SIMILARITY]
            signals[f"{name} neighbours' weight"] = np.log(statistics[kernels.WEIGHT] + _PRIOR_WEIGHT)
            signals[f"{name} neighbours' spread"] = statistics[kernels.STD]
            if len(neighbors.residuals.times):
                residuals[f"recent {name} neighbours"] = statistics[kernels.RECENT_MEAN]
                signals[f"recent {name} neighbours' weight"] = np.log(statistics[kernels.RECENT_WEIGHT] + _PRIOR_WEIGHT)
        if len(self.modes) == 2:
            items, users = (nearest[:] for nearest in nearest_by_mode)  # kernels take plain tuples
            residuals["interior"] = interior = np.empty(len(queries), np.float32)
            kernels.estimate_interior(items, users, self.modes[1].residuals.matrix.arrays, _PRIOR_WEIGHT, interior)
        baseline, scale = self.biases.predict(queries), np.float32(self.scale)
        return Estimates({name: baseline + scale * column for name, column in residuals.items()}, signals)

    def find_contributing_items(self, queries: Queries, count: int) -> tuple[Codes, Floats]:
        """Return the user's `count` items with the largest absolute contributions to the item neighbors' mean."""
        if self.modes[0].mode != ITEM:
            return np.zeros((len(queries), count), np.int32), np.zeros((len(queries), count), np.float32)
        neighbor_count = self.settings.count
        statistics, nearest = self.modes[0].aggregate_neighbors(queries, neighbor_count, max(neighbor_count, count))
        total_weights = statistics[kernels.WEIGHT, :, None] + _PRIOR_WEIGHT
        contributions = as_floats(self.scale * nearest.weights * nearest.residuals / total_weights)
        order = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, :count]
        return np.take_along_axis(nearest.codes, order, 1), np.take_along_axis(contributions, order, 1)

    def fold_in_users(self, history: Dataset) -> Self:
        """Return the predictor for the users of `history`, whose neighbors are among the training users."""
        biases = self.biases.fold_in_users(history)
        by_user = ResidualMatrix.from_dataset(history, USER, _compute_residuals(history, biases, self.scale))

        def fold_in_mode(neighbors: ModeNeighbors) -> ModeNeighbors:
            if neighbors.pool is None:
                # Empty times mean a model without times, so even an empty history gets one.
                missing_times = np.full(max(len(by_user.matrix.values), 1), np.nan, np.float32)
                times = by_user.times if len(by_user.times) else missing_times
                times = times if len(neighbors.residuals.times) else times[:0]
                return replace(neighbors, residuals=replace(by_user, times=times))
            index = SimilarityIndex.build(
                by_user.matrix,
                neighbors.pool,
                neighbors.residuals.matrix.column_count,
                self.settings.get_max_neighbors(USER),
                self.settings.shrinkage,
                is_fold_in=True,
            )
            return replace(neighbors, index=index)

        return replace(self, biases=biases, modes=tuple(map(fold_in_mode, self.modes)))

    def check(self) -> None:
        modes = [neighbors.mode for neighbors in self.modes]
        require(modes in ([ITEM], [USER], [ITEM, USER]), "FittedNeighbors.modes must be items, users, or both in order")
        for neighbors in self.modes:
            entity_count, rater_count = self.sizes[neighbors.mode], self.sizes[get_other_mode(neighbors.mode)]
            matrix = neighbors.residuals.matrix
            require(
                len(neighbors.index.similarities) == matrix.column_count == entity_count and len(matrix) == rater_count,
                "the matrices of FittedNeighbors must have the sizes of the user and item modes",
            )


def _compute_residuals(data: Dataset, biases: Biases, scale: float) -> Floats:
    return (data.target - biases.predict(data.queries)) / np.float32(scale)
