"""The field-weighted factorization machine."""

from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import LANES, Floats, as_codes, as_floats, round_up_to_lanes
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.errors import SettingError
from cuvee.kernels.factorization_machine import BIAS, PAIR_RANK, Parameters
from cuvee.predictors.fields.inputs import (
    TargetScale,
    count_validation_rows,
    gather_features,
    needs_retuning,
    order_rows,
)
from cuvee.predictors.fields.slots import FieldSlots, SlotLayout
from cuvee.predictors.fields.trainer import Hyperparameters, Trainer, create_scalars, score_queries
from cuvee.protocols import Estimates, FeatureImportance, check_feedback
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map
from cuvee.utils.validation import check_integer

_CANDIDATES = (
    # All pairs interact about equally, or few do and their weights must be found quickly.
    Hyperparameters(
        initial_vector_norm=0.5, initial_pair_factor=1, pair_learning_rate=0.02, bias_penalty=0.2, vector_penalty=0.7
    ),
    Hyperparameters(
        initial_vector_norm=0.1, initial_pair_factor=0.3, pair_learning_rate=0.3, bias_penalty=0.5, vector_penalty=2
    ),
)
_MAX_SEARCH_ROWS = 250_000
_EPOCHS_WITHOUT_VALIDATION = 10
_IMPORTANCE_ROWS, _IMPORTANCE_PAIRS = 5000, 50


@stored("cuvee.field_factorization")
class FieldFactorization:
    """A factorization machine over all fields, with learned weights for each pair of fields.

    score = intercept + Σ bias_f + Σ_{f<g} ⟨w_fg ∘ e_f, e_g⟩, where e_f is the embedding of field f's value plus those
    of its features. The weights w_fg have rank 4 in (f, g), so a row's cost is linear in the number of fields.

    Parameters
    ----------
    rank
        The dimension of the embeddings, up to 128. It is rounded up to a multiple of 8.
    max_epochs
        The upper bound on the number of epochs, which is chosen on validation rows.
    max_values
        The number of values, over all fields, that have their own parameters. Rarer values are pooled by field.

    Raises
    ------
    SettingError
        If a setting is not a positive integer.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    rank: int = 16
    max_epochs: int = 50
    max_values: int = 1_000_000

    def __post_init__(self) -> None:
        check_integer("rank", self.rank, 1, 128)
        check_integer("max_epochs", self.max_epochs)
        check_integer("max_values", self.max_values)

    def fit(self, data: Dataset, seed: int) -> FieldFactors:
        """Choose the hyperparameters and the number of epochs on validation rows, and train on all rows."""
        check_feedback(self, data)
        if not count_validation_rows(len(data)):
            return self.train(data, _CANDIDATES[0], min(self.max_epochs, _EPOCHS_WITHOUT_VALIDATION), seed)
        rng = np.random.default_rng(seed)
        rows = order_rows(data, rng, _MAX_SEARCH_ROWS)
        sample, validation_rows = data.take(rows), as_codes(np.arange(count_validation_rows(len(rows))))

        def evaluate_candidate(candidate: Hyperparameters) -> tuple[float, int]:
            candidate_rng = np.random.default_rng(seed)
            trainer = self._create_trainer(sample, candidate, candidate_rng)
            return trainer.train_with_early_stopping(validation_rows, self.max_epochs, candidate_rng)

        results = parallel_map(evaluate_candidate, _CANDIDATES)
        best = results.index(min(results))
        if len(sample) == len(data) or self.max_epochs == 1:
            return self.train(data, _CANDIDATES[best], results[best][1], seed)
        # The sample's number of epochs does not carry over, so all rows get their own early stopping.
        trainer, validation_rows = self._create_trainer(data, _CANDIDATES[best], rng), rows[validation_rows]
        _, epoch_count = trainer.train_with_early_stopping(validation_rows, self.max_epochs, rng)
        trainer.train_in_order(validation_rows[::-1])
        return self._build_fitted(trainer, epoch_count)

    def train(self, data: Dataset, hyperparameters: Hyperparameters, epoch_count: int, seed: int) -> FieldFactors:
        """Train on all rows for `epoch_count` epochs."""
        rng = np.random.default_rng(seed)
        trainer = self._create_trainer(data, hyperparameters, rng)
        for _ in range(epoch_count):
            trainer.train_epoch(np.arange(len(data), dtype=np.int32), rng)
        return self._build_fitted(trainer, epoch_count)

    def _create_trainer(self, data: Dataset, hyperparameters: Hyperparameters, rng: np.random.Generator) -> Trainer:
        layout = SlotLayout.fit(data, self.max_values)
        return Trainer.initialize(data, layout, hyperparameters, round_up_to_lanes(self.rank), rng)

    def _build_fitted(self, trainer: Trainer, epoch_count: int) -> FieldFactors:
        return FieldFactors(
            settings=self,
            hyperparameters=trainer.hyperparameters,
            epoch_count=epoch_count,
            tuned_row_count=len(trainer.data),
            target_scale=trainer.target_scale,
            layout=trainer.layout,
            vectors=trainer.parameters.vectors,
            biases=trainer.parameters.scalars[:, BIAS].copy(),
            pair_factors=trainer.parameters.pair_factors,
        )


@stored("cuvee.field_factors")
class FieldFactors:
    """A fitted `FieldFactorization`, with a vector and a bias for each slot of `layout`."""

    settings: FieldFactorization
    hyperparameters: Hyperparameters
    epoch_count: int
    tuned_row_count: int
    """The number of rows for which `hyperparameters` and `epoch_count` were chosen."""
    target_scale: TargetScale
    layout: SlotLayout
    vectors: Floats
    biases: Floats
    pair_factors: Floats

    def estimate(self, queries: Queries) -> Estimates:
        parameters = Parameters(self.vectors, self.biases.reshape(-1, 1), self.pair_factors)
        scores = score_queries(self.layout, parameters, queries)
        return Estimates({"field factorization": self.target_scale.restore(scores)})

    def refit(self, data: Dataset, seed: int) -> FieldFactors:
        """Train with the chosen hyperparameters, from new vectors since further epochs on the old ones overfit."""
        if needs_retuning(self.tuned_row_count, data):
            return self.settings.fit(data, seed)
        fitted = self.settings.train(data, self.hyperparameters, self.epoch_count, seed)
        return replace(fitted, tuned_row_count=self.tuned_row_count)

    def fold_in_users(self, history: Dataset) -> Self:
        """Train a vector and a bias for each user of `history`, with all other parameters fixed."""
        layout, first_slot = self.layout.replace_entities(USER, history.modes[USER]), self.layout.slot_count
        vectors = np.pad(self.vectors, ((0, layout.slot_count - first_slot), (0, 0)))
        scalars = create_scalars(layout, history)
        scalars[:first_slot, BIAS] = self.biases
        trainer = Trainer(
            data=history,
            layout=layout,
            target_scale=self.target_scale,
            hyperparameters=self.hyperparameters,
            parameters=Parameters(vectors, scalars, self.pair_factors),
            first_trainable_slot=first_slot,
        )
        # Without shuffling, a user's result does not depend on the other users.
        for _ in range(self.epoch_count):
            trainer.train_in_order(np.arange(len(history), dtype=np.int32))
        return replace(self, layout=layout, vectors=vectors, biases=scalars[:, BIAS].copy())

    def get_vectors(self, mode: int) -> tuple[Floats, Floats]:
        field = self._get_field(mode)
        codes = np.arange(len(field.features.matrix if field.features else field.code_slots), dtype=np.int32)
        embeddings = self._embed(field, Queries(codes=(codes,) * (mode + 1)))
        return embeddings[:, 1:], embeddings[:, 0]

    def get_unit_vectors(self, mode: int) -> Floats:
        if mode not in self._unit_vectors:
            vectors = self.get_vectors(mode)[0]
            self._unit_vectors[mode] = as_floats(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12))
        return self._unit_vectors[mode]

    def compute_vectors(self, queries: Queries, mode: int) -> Floats:
        return as_floats(self._embed(self._get_field(mode), queries)[:, 1:])

    def compute_importance(self, data: Dataset, seed: int) -> list[FeatureImportance]:
        """Return the fraction of the score's variance that is due to each field, feature column and strong pair.

        For a field or column, that is the variance of the change when its embedding is held at its mean. For a pair,
        it is the variance of the interaction of the two centered embeddings.
        """
        rows = np.random.default_rng(seed).choice(len(data), min(len(data), _IMPORTANCE_ROWS), replace=False)
        queries, fields = data.queries.take(data.resample_by_weight(as_codes(rows))), self.layout.fields
        parameters = Parameters(self.vectors, self.biases.reshape(-1, 1), self.pair_factors)
        score_variance = score_queries(self.layout, parameters, queries).var() + 1e-12
        embeddings = np.array([self._embed(field, queries) for field in fields])
        vectors, names = embeddings[:, :, 1:], [data.modes[field.mode].name for field in fields]
        pair_weights = np.einsum("frd,grd->fgd", self.pair_factors, self.pair_factors)
        pair_weights[np.diag_indices(len(fields))] = 0

        importances = []
        for index, field in enumerate(fields):
            # The score is linear in one field's bias and vector, with these coefficients.
            gradients = np.pad(
                np.einsum("gd,gnd->nd", pair_weights[index], vectors), ((0, 0), (1, 0)), constant_values=1
            )
            components = {names[index]: embeddings[index]}
            if field.mode <= ITEM and field.features:
                components |= self._embed_feature_groups(field, queries)
            for name, component in components.items():
                variance = np.vecdot(component - component.mean(axis=0), gradients).var()
                owner = names[index] if field.mode <= ITEM else "context"
                importances.append(FeatureImportance(owner, name, float(variance / score_variance)))

        centered = vectors - vectors.mean(axis=1, keepdims=True)
        pairs = [
            FeatureImportance(
                "pair",
                f"{names[left]} × {names[right]}",
                float(((centered[left] * centered[right]) @ pair_weights[left, right]).var() / score_variance),
            )
            for left, right in combinations(range(len(fields)), 2)
        ]
        return importances + sorted(pairs, key=lambda pair: -pair.fraction)[:_IMPORTANCE_PAIRS]

    @cached_property
    def _unit_vectors(self) -> dict[int, Floats]:
        return {}

    def _get_field(self, mode: int) -> FieldSlots:
        for field in self.layout.fields:
            if field.mode == mode:
                return field
        raise SettingError(f"Mode {mode} has neither IDs nor features, so it has no vectors.")

    def _gather_slots(self, slots: np.ndarray) -> Floats:
        return np.column_stack([self.biases[slots], self.vectors[slots]])

    def _embed(self, field: FieldSlots, queries: Queries) -> Floats:
        """Return each query's bias (column 0) and vector in `field`."""
        embeddings = self._gather_slots(field.get_slots(queries.codes[field.mode]))
        if field.features:
            feature_embeddings = self._gather_slots(field.first_feature_slot + np.arange(field.feature_count))
            embeddings += gather_features(field.features, queries, field.mode) @ feature_embeddings
        return embeddings

    def _embed_feature_groups(self, field: FieldSlots, queries: Queries) -> dict[str, Floats]:
        """Return the term of `_embed` that each column of the field's feature table contributes."""
        assert field.features is not None
        matrix = gather_features(field.features, queries, field.mode).tocsc()
        columns = {
            name: np.flatnonzero(field.features.groups == group) for group, name in enumerate(field.features.names)
        }
        return {
            name: matrix[:, indices] @ self._gather_slots(field.first_feature_slot + indices)
            for name, indices in columns.items()
        }

    def check(self) -> None:
        slot_count, dim = self.layout.slot_count, self.vectors.shape[-1]
        has_valid_slots = self.vectors.shape == (slot_count, dim) and self.biases.shape == (slot_count,)
        require(has_valid_slots and dim % LANES == 0, "FieldFactors must have a padded vector and a bias for each slot")
        has_valid_factors = self.pair_factors.shape == (len(self.layout.fields), PAIR_RANK, dim)
        require(has_valid_factors, "FieldFactors must have pair factors for each field")
