"""The settings of the ALS solver, and the state of a fit."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Floats, allocate_aligned, as_codes, as_floats, pad_columns, round_up_to_lanes
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK, FeedbackName
from cuvee.errors import SettingError
from cuvee.predictors.confidence_weights import compute_confidences, compute_median_weight
from cuvee.predictors.factorization.als.factor_block import FactorBlock, Hyperparameters
from cuvee.predictors.factorization.factors import Embedding, Factors, Structure
from cuvee.predictors.factorization.warm_start import compute_rotation, rotate_embedding
from cuvee.protocols import Estimates, check_feedback
from cuvee.retrieval.tuning import ValidationSplit
from cuvee.stored import require, stored
from cuvee.utils.memory import check_available_memory
from cuvee.utils.parallel import limit_threads
from cuvee.utils.progress import track_progress
from cuvee.utils.validation import check_integer, check_range

_CONFIDENCE_GRID = (0.5, 1.5, 4.0, 12.0, 36.0)
_PENALTY_GRID = tuple(2.0**power for power in range(-1, 12))
_FEATURE_PENALTY_GRID = (0.5, 4.0, 32.0, 256.0)
_MAX_ENTITIES_AT_HIGH_RANK = 100_000
_FOLD_IN_STEPS = 12
_WARM_START_ITERATIONS, _FIRST_TUNING_ITERATIONS = 3, 5


@stored("cuvee.als")
class ALS:
    """Implicit-feedback alternating least squares (Hu, Koren and Volinsky 2008).

    It minimizes Σ c (p − ⟨e_user, e_item⟩)² over all pairs + penalty · (Σ |e − A φ − b|² + feature_penalty · |A|²). A
    pair whose events have a positive total weight has p = 1 and c = 1 + confidence · √log₂(1 + weight / median weight).
    Any other has p = 0 and c = 1. A mode without features φ has no A or b.

    Parameters
    ----------
    confidence, penalty, feature_penalty
        Positive numbers. Those that are None are chosen on validation events.
    iterations
        The number of times that the items and the users are updated.

    Raises
    ------
    SettingError
        If a setting is not positive.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = IMPLICIT_FEEDBACK

    confidence: float | None = None
    penalty: float | None = None
    feature_penalty: float | None = None
    iterations: int = 10

    def __post_init__(self) -> None:
        for name in Hyperparameters._fields:
            if (value := getattr(self, name)) is not None:
                check_range(name, value)
        check_integer("iterations", self.iterations)

    def tune(self, split: ValidationSplit, structure: Structure) -> Self:
        """Return the solver with its unset hyperparameters chosen on `split`. Each trial continues the previous one."""
        if self.confidence and self.penalty and self.feature_penalty:
            return self
        previous: Factors | None = None

        def fit_trial(*values: float) -> Factors:
            nonlocal previous
            iterations = _WARM_START_ITERATIONS if previous else _FIRST_TUNING_ITERATIONS
            settings = Hyperparameters(*values)
            previous = _run_als(split.train, structure, settings, median_weight, iterations, previous or split.seed)
            return previous

        median_weight = compute_median_weight(split.train)
        confidence, penalty, feature_penalty = split.search_settings(
            fit_trial,
            (_CONFIDENCE_GRID, self.confidence),
            (_PENALTY_GRID, self.penalty),
            (_FEATURE_PENALTY_GRID, self._get_feature_penalty(split.train)),
        )
        return replace(self, confidence=confidence, penalty=penalty, feature_penalty=feature_penalty)

    def solve(self, data: Dataset, structure: Structure, seed: int) -> Factors:
        check_feedback(self, data)
        if structure.tucker:
            raise SettingError("tucker=True requires solver='sgd', got the ALS solver.")
        feature_penalty = self._get_feature_penalty(data)
        if self.confidence is None or self.penalty is None or feature_penalty is None:
            return self.tune(ValidationSplit(data, seed), structure).solve(data, structure, seed)
        settings = Hyperparameters(self.confidence, self.penalty, feature_penalty)
        return _run_als(data, structure, settings, compute_median_weight(data), self.iterations, seed)

    def adapt_to_partitions(self) -> tuple[Self, tuple[str, ...]]:
        return self, ()

    def _get_feature_penalty(self, data: Dataset) -> float | None:
        """Return `feature_penalty`, or a constant that needs no tuning if there are no features."""
        has_features = data.modes[USER].features or data.modes[ITEM].features
        return self.feature_penalty or (None if has_features else 1.0)


@stored("cuvee.als_state")
class ALSState:
    confidence: float
    penalty: float
    feature_penalty: float
    median_weight: float
    eigenvalues: Floats
    """Those of YᵀY + penalty, where Y holds the item vectors."""
    eigenvectors: Floats | None
    """The corresponding columns, or None if YᵀY is diagonal."""
    cold_start_vector: Floats
    """The vector of a user without events or features."""

    @property
    def _settings(self) -> Hyperparameters:
        return Hyperparameters(self.confidence, self.penalty, self.feature_penalty)

    def compute_estimates(self, factors: Factors, queries: Queries, scores: Floats) -> Estimates:
        return Estimates({"factorization": scores})

    def refit(self, factors: Factors, data: Dataset, seed: int) -> Factors:
        """Continue from `factors`, and rotate the result from its eigenbasis to the basis of `factors`."""
        structure = factors.structure
        fitted = _run_als(data, structure, self._settings, self.median_weight, _WARM_START_ITERATIONS, factors)
        assert structure.rank and isinstance(fitted.state, ALSState)
        rotation = compute_rotation(fitted.embeddings[ITEM].vectors, factors.embeddings[ITEM].vectors, structure.rank)
        rotation = data.communicator.broadcast("ALS basis", rotation)
        cold_start_vector = fitted.state.cold_start_vector @ rotation
        return replace(
            fitted,
            embeddings=tuple(rotate_embedding(embedding, rotation) for embedding in fitted.embeddings),
            state=replace(fitted.state, eigenvectors=as_floats(rotation.T), cold_start_vector=cold_start_vector),
        )

    def fold_in_users(self, factors: Factors, history: Dataset) -> Factors:
        """Return the factors with the least-squares vectors of the users of `history`, given the item vectors."""
        feature_map, item_vectors = factors.embeddings[USER].feature_map, factors.embeddings[ITEM].vectors
        events = compute_confidences(history, self.median_weight)
        features = history.modes[USER].features if feature_map else None
        if self.eigenvectors is not None:
            item_codes, indices = np.unique(events.indices, return_inverse=True)
            events = replace(events, indices=as_codes(indices), column_count=len(item_codes))
            item_vectors = pad_columns(item_vectors[item_codes] @ self.eigenvectors)
        users = FactorBlock(events, self._settings, features, len(self.eigenvalues))
        users.restore_feature_map(feature_map)
        if self.eigenvectors is not None:
            users.transform(self.eigenvectors)
        users.solve_locally(item_vectors, self.eigenvalues, _FOLD_IN_STEPS, limits_long_rows=False)
        if self.eigenvectors is not None:
            users.transform(self.eigenvectors.T)
        embedding = users.build_embedding(self.cold_start_vector)
        return factors.replace_embedding(USER, replace(embedding, feature_map=feature_map))

    def select_entities(self, factors: Factors, mode: int, codes: Codes) -> Self:
        return self

    def check_factors(self, factors: Factors) -> None:
        shape = factors.embeddings[ITEM].vectors.shape[1:]
        has_valid_basis = self.eigenvectors is None or self.eigenvectors.shape == shape * 2
        has_valid_vectors = self.eigenvalues.shape == self.cold_start_vector.shape == shape
        require(has_valid_basis and has_valid_vectors, "the arrays of ALSState and the item vectors")


def _run_als(
    data: Dataset,
    structure: Structure,
    settings: Hyperparameters,
    median_weight: float,
    iterations: int,
    start: Factors | int,
) -> Factors:
    """Return the factors after `iterations`, from the vectors of `start` or from random ones with `start` as seed."""
    communicator = data.communicator
    sizes = communicator.all_reduce_sum("user count", data.sizes[USER] - 1) + 1, *data.sizes[ITEM:]
    rank = structure.rank or min(128 if sum(sizes) <= _MAX_ENTITIES_AT_HIGH_RANK else 64, *sizes[:2])
    required_bytes, padded_dim = 40 * len(data) + 12 * rank * sum(data.sizes), round_up_to_lanes(rank)
    check_available_memory(required_bytes, f"ALS at rank {rank}", "Use a lower rank or fewer rows.")
    events = compute_confidences(data, median_weight)
    users = FactorBlock(events, settings, data.modes[USER].features, padded_dim, entity_communicator=communicator)
    items = FactorBlock(events.transposed, settings, data.modes[ITEM].features, padded_dim, communicator)
    user_count = max(1, int(communicator.all_reduce_sum("active user count", users.is_active.sum())))
    if isinstance(start, Factors):
        users.restore(start.embeddings[USER])
        items.restore(start.embeddings[ITEM])
    else:
        rng = np.random.default_rng(start + communicator.partition_index)
        noise = rng.random((users.is_active.sum(), rank), np.float32) - 0.5
        users.vectors[users.is_active, :rank] = noise * (12 * settings.penalty / user_count) ** 0.5
    with limit_threads():
        for _ in track_progress(range(iterations), "ALS"):
            items.update(users, rank)
            eigenvalues = users.update(items, rank)

    vector_sum = communicator.all_reduce_sum("user vector sum", users.vectors.sum(axis=0, dtype=np.float64))
    mean_user_vector = as_floats(vector_sum / user_count)
    contexts = [
        Embedding(vectors=allocate_aligned(size, padded_dim), bias=np.zeros(size, np.float32))
        for size in data.sizes[ITEM + 1 :]
    ]
    embeddings = users.build_embedding(mean_user_vector), items.build_embedding(0 * mean_user_vector), *contexts
    state = ALSState(
        **settings._asdict(),
        median_weight=median_weight,
        eigenvalues=eigenvalues,
        eigenvectors=None,
        cold_start_vector=mean_user_vector,
    )
    return Factors(structure=Structure(rank=rank), mean=0.0, embeddings=embeddings, state=state)
