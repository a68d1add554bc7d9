"""A factorization machine whose pairs of fields have low-rank weights.

score = intercept + Σ biases + Σ_{f<g} Σ_r ⟨u_rf ∘ e_f, u_rg ∘ e_g⟩, where e_f is the sum of field f's embeddings. The
sum over pairs is ½ Σ_r (‖Σ_f u_rf ∘ e_f‖² − Σ_f ‖u_rf ∘ e_f‖²), so its cost is linear in the number of fields.
"""

import math
from typing import NamedTuple

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import add_scaled, load, prefetch, splat, store, total

type Scalar = float | np.float32

PAIR_RANK = 4
BIAS, BIAS_ACCUMULATOR, VECTOR_ACCUMULATOR, INVERSE_COUNT = range(4)
"""The columns of `Parameters.scalars`. Prediction reads only the first."""
_PREFETCH_DISTANCE = 2
_PAIR_BATCH_SIZE = 32


class Design(NamedTuple):
    """Rows as parameter slots: one for each field's ID, and a sparse row of weighted feature slots."""

    id_slots: Codes
    indptr: Longs
    feature_slots: Codes
    feature_fields: Codes
    feature_values: Floats


class Parameters(NamedTuple):
    """Slot 0 is the intercept. `pair_factors` has the shape (fields, PAIR_RANK, embedding_dim)."""

    vectors: Floats
    scalars: Floats
    pair_factors: Floats


class Workspace(NamedTuple):
    """One row's e_f and Σ_f u_rf ∘ e_f, and the gradient and the AdaGrad accumulator of the pair factors."""

    field_vectors: Floats
    sums: Floats
    pair_gradients: Floats
    pair_accumulators: Floats


class StepSettings(NamedTuple):
    """Only the slots from `first_trainable_slot` on are updated. Unless that is 0, the pair factors stay too."""

    is_logistic: bool
    learning_rate: float
    pair_learning_rate: float
    bias_penalty: float
    vector_penalty: float
    first_trainable_slot: int


@inline
def _score_row(design: Design, row: int, parameters: Parameters, workspace: Workspace) -> float:
    vectors, scalars, pair_factors = parameters
    field_vectors, sums = workspace.field_vectors, workspace.sums
    field_count, dim = field_vectors.shape
    score = scalars[0, BIAS]
    later_row = min(row + _PREFETCH_DISTANCE, len(design.id_slots) - 1)
    for field in range(field_count):
        slot, later_slot = design.id_slots[row, field], design.id_slots[later_row, field]
        prefetch(scalars, later_slot * scalars.shape[1])
        score += scalars[np.uint32(slot), BIAS]
        for lane in range(0, dim, LANES):
            prefetch(vectors, later_slot * dim + lane)
            store(field_vectors, field * dim + lane, load(vectors, slot * dim + lane))
    for entry in range(design.indptr[row], design.indptr[row + 1]):
        slot, value = design.feature_slots[entry], design.feature_values[entry]
        score += value * scalars[slot, BIAS]
        add_scaled(field_vectors, design.feature_fields[entry] * dim, vectors, slot * dim, value, dim)

    products = splat(0)
    for lane in range(0, dim, LANES):
        sum_0 = sum_1 = sum_2 = sum_3 = splat(0)
        for field in range(field_count):
            vector, offset = load(field_vectors, field * dim + lane), field * PAIR_RANK * dim + lane
            term_0, term_1 = vector * load(pair_factors, offset), vector * load(pair_factors, offset + dim)
            term_2 = vector * load(pair_factors, offset + 2 * dim)
            term_3 = vector * load(pair_factors, offset + 3 * dim)
            products += term_0 * sum_0 + term_1 * sum_1 + (term_2 * sum_2 + term_3 * sum_3)
            sum_0, sum_1, sum_2, sum_3 = sum_0 + term_0, sum_1 + term_1, sum_2 + term_2, sum_3 + term_3
        store(sums, lane, sum_0)
        store(sums, dim + lane, sum_1)
        store(sums, 2 * dim + lane, sum_2)
        store(sums, 3 * dim + lane, sum_3)
    return score + total(products)


@kernel
def compute_scores(design: Design, parameters: Parameters, workspace: Workspace, scores: Floats) -> None:
    """Write the score of each row of `design`."""
    for row in range(len(scores)):
        scores[row] = _score_row(design, row, parameters, workspace)


@inline
def _backpropagate(error: Scalar, pair_factors: Floats, workspace: Workspace) -> None:
    """Replace each field's vector by the loss's gradient in it, and add to the gradient of the pair factors."""
    field_vectors, sums, pair_gradients, _ = workspace
    field_count, dim = field_vectors.shape
    errors = splat(error)
    for field in range(field_count):
        for lane in range(0, dim, LANES):
            vector, gradient = load(field_vectors, field * dim + lane), splat(0)
            for component in range(PAIR_RANK):
                offset = (field * PAIR_RANK + component) * dim + lane
                factor = load(pair_factors, offset)
                others = errors * (load(sums, component * dim + lane) - factor * vector)
                gradient += factor * others
                store(pair_gradients, offset, load(pair_gradients, offset) + vector * others)
            store(field_vectors, field * dim + lane, gradient)


@inline
def _update_bias(scalars: Floats, slot: int, gradient: Scalar, learning_rate: float) -> None:
    scalars[slot, BIAS_ACCUMULATOR] += gradient * gradient
    scalars[slot, BIAS] -= np.float32(learning_rate) * gradient / math.sqrt(scalars[slot, BIAS_ACCUMULATOR])


@inline
def _update_slot(
    slot: int, field: int, value: Scalar, error: Scalar, parameters: Parameters, gradients: Floats, step: StepSettings
) -> None:
    """Take an AdaGrad step, with one accumulator for the whole vector. An epoch applies each penalty once."""
    if slot < step.first_trainable_slot:
        return
    vectors, scalars, _ = parameters
    dim, inverse_count = vectors.shape[1], scalars[slot, INVERSE_COUNT]
    bias_gradient = value * error + np.float32(step.bias_penalty) * inverse_count * scalars[slot, BIAS]
    _update_bias(scalars, slot, bias_gradient, step.learning_rate)
    values = splat(value)
    penalties = splat(np.float32(step.vector_penalty) * inverse_count)
    rates = splat(np.float32(step.learning_rate) / math.sqrt(scalars[slot, VECTOR_ACCUMULATOR]))
    squares = splat(0)
    for lane in range(0, dim, LANES):
        vector = load(vectors, slot * dim + lane)
        gradient = values * load(gradients, field * dim + lane) + penalties * vector
        squares += gradient * gradient
        store(vectors, slot * dim + lane, vector - rates * gradient)
    scalars[slot, VECTOR_ACCUMULATOR] += total(squares)


@inline
def _update_pair_factors(pair_factors: Floats, workspace: Workspace, learning_rate: float) -> None:
    gradients, accumulators = workspace.pair_gradients, workspace.pair_accumulators
    for field in range(len(pair_factors)):
        for component in range(PAIR_RANK):
            for index in range(pair_factors.shape[2]):
                gradient = gradients[field, component, index]
                accumulators[field, component, index] += gradient * gradient
                rate = np.float32(learning_rate) / math.sqrt(accumulators[field, component, index])
                pair_factors[field, component, index] -= rate * gradient
                gradients[field, component, index] = 0


@kernel
def train_rows(
    design: Design, targets: Floats, weights: Floats, parameters: Parameters, workspace: Workspace, step: StepSettings
) -> None:
    """Take a step on each row in order. The pair factors, which all rows share, take one for each small batch."""
    one = np.float32(1)
    for row in range(len(targets)):
        score = _score_row(design, row, parameters, workspace)
        prediction = one / (one + math.exp(-score)) if step.is_logistic else score
        error = np.float32(weights[row] * (prediction - targets[row]))
        _backpropagate(error, parameters.pair_factors, workspace)
        for field in range(design.id_slots.shape[1]):
            _update_slot(design.id_slots[row, field], field, one, error, parameters, workspace.field_vectors, step)
        for entry in range(design.indptr[row], design.indptr[row + 1]):
            slot, field, value = design.feature_slots[entry], design.feature_fields[entry], design.feature_values[entry]
            _update_slot(slot, field, value, error, parameters, workspace.field_vectors, step)
        if step.first_trainable_slot == 0:
            _update_bias(parameters.scalars, 0, error, step.learning_rate)
            if row % _PAIR_BATCH_SIZE == _PAIR_BATCH_SIZE - 1:
                _update_pair_factors(parameters.pair_factors, workspace, step.pair_learning_rate)
