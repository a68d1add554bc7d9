"""The interface of a predictor, and the optional capabilities by which other code selects one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, count
from typing import NamedTuple, Protocol, Self, TypeIs, cast, runtime_checkable

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, Mask
from cuvee.data.dataset import ITEM, UNKNOWN, Dataset, Mode, Queries
from cuvee.data.feedback import ALL_FEEDBACK, FeedbackName
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError


@dataclass(frozen=True)
class Estimates:
    """A predictor's output: named columns with one finite number for each query, which depends on that query alone.

    Parameters
    ----------
    values
        Estimates of the target. For implicit feedback they are scores, and a higher one is more likely.
    signals
        Meta-features that tell a combiner how reliable the estimates are.
    main_name
        The name of the predictor's main estimate. Default: the first in `values`.
    """

    values: dict[str, Floats]
    signals: dict[str, Floats] = field(default_factory=dict)
    main_name: str | None = None

    def get_main(self) -> tuple[str, Floats]:
        """Return the name and the values of the main estimate."""
        name = self.main_name or next(iter(self.values))
        return name, self.values[name]


class FittedPredictor(Protocol):
    """An immutable fitted predictor. To be saved it must be `@stored`."""

    def estimate(self, queries: Queries) -> Estimates: ...


class Predictor(Protocol):
    """Settings that can be fitted. An entity without training rows must still get a finite estimate."""

    def fit(self, data: Dataset, seed: int) -> FittedPredictor: ...


@runtime_checkable
class DeclaresFeedback(Protocol):
    """A predictor that names the feedback types that it supports. One that does not is given any type."""

    @property
    def supported_feedback(self) -> tuple[FeedbackName, ...]: ...


@runtime_checkable
class DeclaresBaselines(Protocol):
    """A fitted predictor some of whose estimates are simple baselines, which a blend must not lose to."""

    @property
    def baseline_names(self) -> tuple[str, ...]: ...


@runtime_checkable
class DeclaresSizes(Protocol):
    """A fitted predictor that indexes arrays by code. Loading verifies `sizes` against those of the first modes."""

    @property
    def sizes(self) -> tuple[int, ...]: ...


@runtime_checkable
class SupportsPartitions(Protocol):
    """A predictor that can be fitted on rows that are partitioned by user, through `data.communicator`."""

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor | None, tuple[str, ...]]:
        """Return the settings to fit (None if these cannot be fitted), and descriptions of what they leave out."""


@runtime_checkable
class SupportsFoldIn(Protocol):
    """A fitted predictor that can serve users that it was not trained on."""

    def fold_in_users(self, history: Dataset) -> FittedPredictor:
        """Return the predictor with the users of `history` instead of its own. The other modes keep their codes."""


@runtime_checkable
class SupportsWarmStart(Protocol):
    """A fitted predictor from which a fit on similar rows can start."""

    def refit(self, data: Dataset, seed: int) -> Self:
        """Fit with the same settings. In `data`, each mode keeps its codes and may have new ones."""


@runtime_checkable
class SupportsUserSelection(Protocol):
    """A fitted predictor that can discard users before a warm start."""

    def select_users(self, user_codes: Codes) -> Self:
        """Return the predictor in which user `i` has the parameters of user `user_codes[i]`, and no other user does."""


@runtime_checkable
class SupportsCompaction(Protocol):
    """A fitted predictor that can discard the parameters of entities that have no ID, which no query can name."""

    def compact(self, modes: tuple[Mode, ...]) -> FittedPredictor: ...


@runtime_checkable
class SupportsScoreAll(Protocol):
    """A fitted predictor that can score every item quickly."""

    def score_items(self, queries: Queries) -> Floats:
        """Return a row for each query and a column for each item code. The queries' item codes are ignored."""


class Eligibility(NamedTuple):
    """The items that a user's list may hold: those that are `allowed` and not in the user's row of `seen`."""

    allowed: Mask
    seen: Sparse

    @classmethod
    def from_dataset(cls, data: Dataset, include_seen: bool = False) -> Self:
        """Return the eligibility of every known item that a user neither dislikes nor, by default, already has."""
        return cls(np.arange(data.sizes[ITEM]) != UNKNOWN, data.get_excluded_pairs(include_seen))

    @property
    def arrays(self) -> tuple[Mask, Longs, Codes]:
        return self.allowed, self.seen.indptr, self.seen.indices


@runtime_checkable
class SupportsTopK(Protocol):
    """A fitted predictor that finds its best items without holding a score for every item."""

    def find_top_items(self, queries: Queries, count: int, eligible: Eligibility) -> Codes:
        """Return `count` item codes for each query, best first, padded with `UNKNOWN`."""


@runtime_checkable
class SupportsItemOrder(Protocol):
    """A fitted predictor whose best items are the same for every user."""

    def get_item_order(self) -> Codes:
        """Return all item codes, best first."""


@runtime_checkable
class SupportsQueryVectors(Protocol):
    """A fitted predictor whose estimates are inner products, apart from terms of the query or of the item alone."""

    @property
    def item_vectors(self) -> Floats: ...

    def compute_query_vectors(self, queries: Queries, weights: Floats) -> Floats:
        """Return the vectors whose products with `item_vectors` give the sum of the estimates under `weights`."""


@runtime_checkable
class DeclaresCandidateFraction(Protocol):
    """A fitted predictor that contributes fewer candidates to a list than a strong one."""

    @property
    def candidate_fraction(self) -> float: ...


@runtime_checkable
class SupportsExplanation(Protocol):
    """A fitted predictor that can name the user's items that contribute to an estimate."""

    def find_contributing_items(self, queries: Queries, count: int) -> tuple[Codes, Floats]:
        """Return `count` item codes for each query and their contributions, largest first, padded with `UNKNOWN`."""


@runtime_checkable
class SupportsVectors(Protocol):
    """A fitted predictor that has an embedding of each entity."""

    def get_vectors(self, mode: int) -> tuple[Floats, Floats]:
        """Return the vector (without padding) and the bias of each code of `mode`."""

    def get_unit_vectors(self, mode: int) -> Floats:
        """Return the vector of each code of `mode`, scaled to unit length."""

    def compute_vectors(self, queries: Queries, mode: int) -> Floats:
        """Return each query's vector in `mode`, from its query features if it has any, as wide as the unit vectors."""


class FeatureImportance(NamedTuple):
    """The fraction of a score's variance that one column, or one pair of columns, accounts for."""

    owner: str
    """"user", "item", "context" or "pair"."""
    name: str
    fraction: float


@runtime_checkable
class SupportsImportance(Protocol):
    """A fitted predictor that can attribute its scores to feature columns and contexts."""

    def compute_importance(self, data: Dataset, seed: int) -> list[FeatureImportance]: ...


@runtime_checkable
class SupportsKernel(Protocol):
    """A fitted multitask predictor that has learned a kernel over the examples' features."""

    def get_kernel_factors(self) -> tuple[Floats, Doubles, Floats] | None:
        """Return A, K and the task vectors, where the kernel is A K Aᵀ, or None if this fit has no feature map."""


def get_supported_feedback(predictor: object) -> tuple[FeedbackName, ...]:
    """Return the feedback types that `predictor` can be fitted on."""
    return predictor.supported_feedback if isinstance(predictor, DeclaresFeedback) else ALL_FEEDBACK


def check_feedback(predictor: object, data: Dataset) -> None:
    """Raise SettingError if `predictor` does not support the feedback type of `data`."""
    if data.feedback not in (supported := get_supported_feedback(predictor)):
        raise SettingError(
            f"{type(predictor).__name__} supports {' and '.join(supported)} feedback with these settings, "
            f"but the table has {data.feedback} feedback. Remove it from predictors."
        )


_IMPLEMENTATIONS: dict[tuple[type, type], bool] = {}


def implements[Capability](instance: object, capability: Callable[..., Capability]) -> TypeIs[Capability]:
    """Return `isinstance(instance, capability)`, cached by class because checking a protocol is slow."""
    key = type(instance), cast(type, capability)
    if key not in _IMPLEMENTATIONS:
        _IMPLEMENTATIONS[key] = isinstance(instance, key[1])
    return _IMPLEMENTATIONS[key]


class EstimateTable(NamedTuple):
    """The estimates of several predictors, in matrices with a row for each query."""

    names: tuple[str, ...]
    values: Floats
    signal_names: tuple[str, ...]
    signals: Floats
    main_name: str
    """The main estimate of the first predictor that has any."""


def estimate_all(predictors: Sequence[FittedPredictor], queries: Queries) -> EstimateTable:
    """Return the columns of all `predictors`. A repeated name gets a number."""
    return stack_estimates(predictors, [predictor.estimate(queries) for predictor in predictors], len(queries))


def stack_estimates(predictors: Sequence[FittedPredictor], outputs: list[Estimates], query_count: int) -> EstimateTable:
    """Return the `outputs` of `predictors` as one table. Raise SettingError if a column is invalid."""
    names = _number_repeats(tuple([name for output in outputs for name in output.values]))
    signal_names = _number_repeats(tuple([name for output in outputs for name in output.signals]))
    columns = [column for output in outputs for column in output.values.values()]
    columns += [column for output in outputs for column in output.signals.values()]
    if (matrix := _stack_finite_columns(columns, query_count)) is None:
        predictor, name = next(
            (predictor, name)
            for predictor, output in zip(predictors, outputs, strict=True)
            for name, column in (*output.values.items(), *output.signals.items())
            if _stack_finite_columns([column], query_count) is None
        )
        raise SettingError(f"{type(predictor).__name__} must give one finite {name!r} for each query.")
    main_name = next((output.get_main()[0] for output in outputs if output.values), "")
    return EstimateTable(names, matrix[: len(names)].T, signal_names, matrix[len(names) :].T, main_name)


def _stack_finite_columns(columns: list[Floats], length: int) -> Floats | None:
    """Return a matrix with a row for each of `columns`, or None unless each has `length` finite numbers."""
    try:
        matrix = np.array(columns or np.zeros((0, length)), np.float32)
    except ValueError:
        return None
    return matrix if matrix.shape == (len(columns), length) and np.isfinite(matrix).all() else None


@lru_cache(maxsize=256)
def _number_repeats(names: tuple[str, ...]) -> tuple[str, ...]:
    distinct: dict[str, None] = {}
    for name in names:
        variants = chain([name], (f"{name} {number}" for number in count(2)))
        distinct[next(variant for variant in variants if variant not in distinct)] = None
    return tuple(distinct)
