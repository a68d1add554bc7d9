"""Stochastic gradient training of the factorization machine. It is serial, so folds and settings run in parallel."""

from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Codes, Floats, allocate_aligned, as_codes, as_floats
from cuvee.data.dataset import Dataset, Queries
from cuvee.kernels.factorization_machine import (
    BIAS,
    BIAS_ACCUMULATOR,
    INVERSE_COUNT,
    PAIR_RANK,
    VECTOR_ACCUMULATOR,
    Parameters,
    StepSettings,
    Workspace,
    compute_scores,
    train_rows,
)
from cuvee.predictors.fields.inputs import TargetScale
from cuvee.predictors.fields.slots import SlotLayout
from cuvee.stored import stored
from cuvee.utils.parallel import parallel_map, split_range

_LEARNING_RATE = 0.1
_PAIR_FACTOR_NOISE = 0.2
_BATCH_SIZE = 32_768
_BLOCK_SIZE, _SHUFFLE_SIZE = 1024, 262_144
"""An epoch shuffles blocks of rows, and then the rows of several blocks, so that reading them stays in the cache."""
_MIN_RELATIVE_IMPROVEMENT = 1e-4


@stored("cuvee.field_hyperparameters")
class Hyperparameters:
    """The initialization, penalties and step size of the pair weights. The penalties are per field."""

    initial_vector_norm: float
    initial_pair_factor: float
    pair_learning_rate: float
    bias_penalty: float
    vector_penalty: float


def create_workspace(pair_factors: Floats) -> Workspace:
    """Return the buffers that one thread needs."""
    field_count, _, dim = pair_factors.shape
    return Workspace(
        field_vectors=allocate_aligned(field_count, dim),
        sums=allocate_aligned(PAIR_RANK, dim),
        pair_gradients=allocate_aligned(*pair_factors.shape),
        pair_accumulators=np.ones_like(pair_factors),
    )


def score_queries(layout: SlotLayout, parameters: Parameters, queries: Queries) -> Floats:
    """Return the log odds or the standardized target of each query."""
    scores = np.empty(len(queries), np.float32)

    def score_batch(rows: slice) -> None:
        design = layout.build_design(queries.take(rows))
        compute_scores(design, parameters, create_workspace(parameters.pair_factors), scores[rows])

    parallel_map(score_batch, split_range(len(queries), _BATCH_SIZE))
    return scores


def create_scalars(layout: SlotLayout, data: Dataset) -> Floats:
    """Return zero biases, with the optimizer state of each slot for training on `data`."""
    scalars = np.zeros((layout.slot_count, 4), np.float32)
    scalars[:, [BIAS_ACCUMULATOR, VECTOR_ACCUMULATOR]] = 1
    scalars[:, INVERSE_COUNT] = 1 / np.maximum(layout.count_rows(data), 1)
    return scalars


@dataclass(kw_only=True)
class Trainer:
    """Parameters that are being trained on the rows of `data`."""

    data: Dataset
    layout: SlotLayout
    target_scale: TargetScale
    hyperparameters: Hyperparameters
    parameters: Parameters
    first_trainable_slot: int = 0

    def __post_init__(self) -> None:
        self._workspace = create_workspace(self.parameters.pair_factors)

    @classmethod
    def initialize(
        cls, data: Dataset, layout: SlotLayout, hyperparameters: Hyperparameters, dim: int, rng: np.random.Generator
    ) -> Trainer:
        """Return a trainer with random vectors. A slot without rows keeps the zero vector."""
        target_scale, scalars = TargetScale.fit(data), create_scalars(layout, data)
        scalars[0, BIAS] = target_scale.create_objective(data).compute_base_score()
        vectors = allocate_aligned(layout.slot_count, dim)
        rng.standard_normal(dtype=np.float32, out=vectors)
        vectors *= as_floats(hyperparameters.initial_vector_norm / dim**0.5 * (layout.count_rows(data) > 0))[:, None]
        pair_factors = allocate_aligned(len(layout.fields), PAIR_RANK, dim)
        pair_factors[:] = rng.normal(0, _PAIR_FACTOR_NOISE, pair_factors.shape)
        pair_factors[:, 0] += hyperparameters.initial_pair_factor
        parameters = Parameters(vectors, scalars, pair_factors)
        return cls(
            data=data, layout=layout, target_scale=target_scale, hyperparameters=hyperparameters, parameters=parameters
        )

    def train_in_order(self, rows: Codes) -> None:
        """Take one step on each of `rows`."""
        field_count, weights = len(self.layout.fields), self.data.relative_weight
        step = StepSettings(
            is_logistic=bool(self.target_scale.is_binary),
            learning_rate=_LEARNING_RATE,
            pair_learning_rate=float(self.hyperparameters.pair_learning_rate),
            bias_penalty=float(self.hyperparameters.bias_penalty * field_count),
            vector_penalty=float(self.hyperparameters.vector_penalty * field_count),
            first_trainable_slot=self.first_trainable_slot,
        )
        for batch in split_range(len(rows), _BATCH_SIZE):
            batch_rows = rows[batch]
            design = self.layout.build_design(self.data.queries.take(batch_rows))
            targets = self.target_scale.standardize(self.data.target[batch_rows])
            batch_weights = np.ones_like(targets) if weights is None else weights[batch_rows]
            train_rows(design, targets, batch_weights, self.parameters, self._workspace, step)

    def train_epoch(self, rows: Codes, rng: np.random.Generator) -> None:
        """Take one step on each of the ascending `rows`, in random order."""
        blocks = split_range(len(rows), _BLOCK_SIZE)
        block_order = rng.permutation(len(blocks))
        for group in split_range(len(blocks), _SHUFFLE_SIZE // _BLOCK_SIZE):
            self.train_in_order(rng.permutation(np.concatenate([rows[blocks[index]] for index in block_order[group]])))

    def train_with_early_stopping(
        self, validation_rows: Codes, max_epochs: int, rng: np.random.Generator
    ) -> tuple[float, int]:
        """Train on the other rows, restore the parameters with the lowest validation loss, and return it and its epoch.

        Training stops when the epochs since the best one are more than a quarter of those up to it.
        """
        rows = as_codes(np.delete(np.arange(len(self.data), dtype=np.int32), validation_rows))
        validation = self.data.take(validation_rows)
        objective = self.target_scale.create_objective(validation)
        best_loss, best_epoch, best_parameters = np.inf, 0, [array.copy() for array in self.parameters]
        for epoch in range(1, max_epochs + 1):
            self.train_epoch(rows, rng)
            loss = objective.compute_loss(score_queries(self.layout, self.parameters, validation.queries))
            if loss < best_loss * (1 - _MIN_RELATIVE_IMPROVEMENT):
                best_loss, best_epoch, best_parameters = loss, epoch, [array.copy() for array in self.parameters]
            elif epoch - best_epoch > best_epoch // 4:
                break
        for array, best_array in zip(self.parameters, best_parameters, strict=True):
            array[:] = best_array
        return best_loss, best_epoch
