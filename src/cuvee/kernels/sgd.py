"""The SGD loop for every loss and every structure.

It operates on a table with one row for each entity: its vector, followed by one register of scalars.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.losses import Loss, compute_gradient, compute_loss
from cuvee.kernels.random import uniform
from cuvee.kernels.simd import add_scaled, dot, load, prefetch, splat, store
from cuvee.kernels.tucker import CoreSlices, add_core_gradient, score_with_core

BIAS, ACCUMULATOR, INVERSE_ROOT_COUNT = 0, 1, 2
"""The scalars of an entity: its bias, its AdaGrad sum of squared gradients, and 1 / √(its row count)."""
_STEP, _DECAY, _BIAS_STEP, _BIAS_DECAY = 3, 4, 5, 6
"""The scalars that are set for each block: the multipliers of the gradient and of the ID parameters in a step."""
STEP_REDUCTION = 7
"""The scalar that holds the fraction by which an entity's step sizes are reduced."""
MAX_SAMPLED_PAIRS = 8
"""In one epoch a row is compared with at most this many rows of the same user."""
_INITIAL_ACCUMULATOR = 50.0
_PREFETCH_DISTANCE = 6
_ZERO: Any = np.float32(0)


class BlockRows(NamedTuple):
    """The observations of one block."""

    codes: Codes
    """For each observation and mode, a row of the table. Unsigned codes need no check for negative indices."""
    target: Floats
    weight: Floats
    """Negative while the observation is in the validation set."""
    source_rows: Codes
    """The index of each observation in `scores`. It is empty if no scores are requested."""


class JointBuffers(NamedTuple):
    """The buffers for a model with features, contexts or a core."""

    feature_embeddings: Floats
    """The contribution of the features to each row of the table, toward which the penalty shrinks the row."""
    gradients: Floats
    """Receives the gradient of the loss with respect to each row of the table."""
    score_gradients: Floats
    """Scratch space for the gradient of one score with respect to each mode's vector."""
    pairs: Codes


class UserGroups(NamedTuple):
    """All observations and their grouping by user, for a pairwise loss."""

    users: Codes
    indptr: Longs
    rows: Codes
    target: Floats
    weight: Floats
    random_indices: Codes
    """For each observation, the index of the random number that selects its sampled pairs."""


@inline
def _compute_pairwise_term(
    loss: Loss, groups: UserGroups, scores: Floats, row: int, seed: int, is_gradient: bool
) -> float:
    """Return the mean, over sampled rows of the same user, of weight · |target difference| · loss(score difference).

    With `is_gradient`, return its derivative. The other row's score is the one from its last step, because another
    thread may be updating its item.
    """
    first = groups.indptr[groups.users[row]]
    count = groups.indptr[groups.users[row] + 1] - first
    pair_count, result = min(count, MAX_SAMPLED_PAIRS), 0.0
    index = int(uniform(seed, groups.random_indices[row]) * count)
    for _ in range(pair_count):
        index = index + 1 if index + 1 < count else 0
        other_row = groups.rows[first + index]
        margin, target_difference = scores[row] - scores[other_row], groups.target[row] - groups.target[other_row]
        if target_difference != 0:
            label = 1.0 if target_difference > 0 else 0.0
            term = compute_gradient(loss, margin, label) if is_gradient else 0.5 * compute_loss(loss, margin, label)
            result += max(groups.weight[other_row], 0) * abs(target_difference) * term
    return result / pair_count


@kernel
def set_step_sizes(
    table: Floats, entities: Codes | None, learning_rate: float, penalty: float, bias_penalty: float
) -> None:
    """Set the step sizes of the rows `entities` of `table`, or of all rows.

    They are proportional to 1 / √accumulator for a vector, and to 1 / accumulator for a bias.
    """
    padded_dim = table.shape[1] - LANES
    for index in range(len(table) if entities is None else len(entities)):
        entity = index
        if entities is not None:
            entity = entities[index]
            prefetch(
                table, entities[min(index + 4 * _PREFETCH_DISTANCE, len(entities) - 1)] * table.shape[1] + padded_dim
            )
        decay_factor = _INITIAL_ACCUMULATOR / (_INITIAL_ACCUMULATOR + table[entity, padded_dim + ACCUMULATOR])
        inverse_root = table[entity, padded_dim + INVERSE_ROOT_COUNT]
        rate = learning_rate * (1 - table[entity, padded_dim + STEP_REDUCTION])
        for slot, step_size, strength in (
            (padded_dim + _STEP, rate * math.sqrt(decay_factor), penalty * inverse_root),
            (padded_dim + _BIAS_STEP, rate * decay_factor, bias_penalty * inverse_root * inverse_root),
        ):
            # The implicit (proximal) form of the step is stable for any penalty.
            table[entity, slot] = step_size / (1 + step_size * strength)
            table[entity, slot + 1] = step_size * strength / (1 + step_size * strength)


@inline
def _step_scalars(table: Floats, entity: int, padded_dim: int, gradient: float, feature_bias: float) -> None:
    bias = table[entity, padded_dim + BIAS]
    step_size, decay = table[entity, padded_dim + _BIAS_STEP], table[entity, padded_dim + _BIAS_DECAY]
    bias_step = step_size * gradient + decay * (bias - feature_bias)
    table[entity, padded_dim + BIAS] = bias - bias_step
    table[entity, padded_dim + ACCUMULATOR] += gradient * gradient


@inline
def _score_pairs(joint: JointBuffers, table: Floats, padded_dim: int, codes: Codes, row: int) -> float:
    """Return the sum of the pairs' inner products, and add its gradients to `joint.score_gradients`."""
    stride, score = padded_dim + LANES, _ZERO
    for pair in range(len(joint.pairs)):
        left, right = joint.pairs[pair, 0], joint.pairs[pair, 1]
        left_offset, right_offset = codes[row, left] * stride, codes[row, right] * stride
        score += dot(table, left_offset, table, right_offset, padded_dim)
        add_scaled(joint.score_gradients, left * padded_dim, table, right_offset, 1.0, padded_dim)
        add_scaled(joint.score_gradients, right * padded_dim, table, left_offset, 1.0, padded_dim)
    return score


@inline
def _step_entity(joint: JointBuffers, table: Floats, padded_dim: int, entity: int, mode: int, gradient: float) -> None:
    """Update one entity, accumulate its gradient, and clear its score gradient for the next row."""
    offset = entity * (padded_dim + LANES)
    scale, decay = splat(gradient * table[entity, padded_dim + _STEP]), splat(table[entity, padded_dim + _DECAY])
    for lane in range(0, padded_dim, LANES):
        score_gradient, vector = load(joint.score_gradients, mode * padded_dim + lane), load(table, offset + lane)
        store(
            table,
            offset + lane,
            vector - scale * score_gradient - decay * (vector - load(joint.feature_embeddings, offset + lane)),
        )
        store(joint.gradients, offset + lane, load(joint.gradients, offset + lane) + splat(gradient) * score_gradient)
        store(joint.score_gradients, mode * padded_dim + lane, splat(0))
    joint.gradients[entity, padded_dim + BIAS] += gradient
    _step_scalars(table, entity, padded_dim, gradient, joint.feature_embeddings[entity, padded_dim + BIAS])


@inline
def _step_pair(table: Floats, padded_dim: int, user: int, item: int, gradient: float) -> None:
    """Update a user and an item in a model of IDs only, where each vector is the other's score gradient."""
    user_offset, item_offset = user * (padded_dim + LANES), item * (padded_dim + LANES)
    user_scale = splat(gradient * table[user, padded_dim + _STEP])
    user_retention = splat(1) - splat(table[user, padded_dim + _DECAY])
    item_scale = splat(gradient * table[item, padded_dim + _STEP])
    item_retention = splat(1) - splat(table[item, padded_dim + _DECAY])
    for lane in range(0, padded_dim, LANES):
        left, right = load(table, user_offset + lane), load(table, item_offset + lane)
        store(table, user_offset + lane, user_retention * left - user_scale * right)
        store(table, item_offset + lane, item_retention * right - item_scale * left)
    _step_scalars(table, user, padded_dim, gradient, _ZERO)
    _step_scalars(table, item, padded_dim, gradient, _ZERO)


@kernel
def run_sgd_steps(
    loss: Loss,
    rows: BlockRows,
    table: Floats,
    registers: tuple[int, ...],
    mean: float,
    scores: Floats,
    joint: JointBuffers | None,
    core: CoreSlices | None,
    groups: UserGroups | None,
    seed: int,
) -> None:
    """Take one step for each row, in order.

    Numba compiles only the branches that the argument types allow. `registers` has one element for each register of a
    vector: the length of a tuple is part of its type, so the loops over a vector are unrolled.
    """
    codes, padded_dim = rows.codes, len(registers) * LANES
    stride = padded_dim + LANES
    for row in range(len(codes)):
        prefetch_row = min(row + _PREFETCH_DISTANCE, len(codes) - 1)
        for line_offset in range(0, stride, 2 * LANES):
            prefetch(table, codes[prefetch_row, 0] * stride + line_offset)
            prefetch(table, codes[prefetch_row, 1] * stride + line_offset)
            if joint is not None:
                for mode in range(2):
                    prefetch(joint.feature_embeddings, codes[prefetch_row, mode] * stride + line_offset)
                    prefetch(joint.gradients, codes[prefetch_row, mode] * stride + line_offset)

        user, item = codes[row, 0], codes[row, 1]
        score = np.float32(mean) + table[user, padded_dim + BIAS] + table[item, padded_dim + BIAS]
        if joint is None:
            score += dot(table, user * stride, table, item * stride, padded_dim)
        else:
            score += _score_pairs(joint, table, padded_dim, codes, row)
            for mode in range(2, codes.shape[1]):
                score += table[codes[row, mode], padded_dim + BIAS]
            if core is not None:
                score += score_with_core(core, table, codes, row, joint.score_gradients)
        if len(rows.source_rows):
            scores[rows.source_rows[row]] = score

        weight = max(rows.weight[row], _ZERO)
        if groups is None:
            gradient = weight * np.float32(compute_gradient(loss, score, rows.target[row]))
        else:
            gradient = weight * np.float32(
                _compute_pairwise_term(loss, groups, scores, rows.source_rows[row], seed, True)
            )

        if core is not None:
            add_core_gradient(core, table, codes, row, gradient)
        if joint is None:
            _step_pair(table, padded_dim, user, item, gradient)
        else:
            for mode in range(codes.shape[1]):
                _step_entity(joint, table, padded_dim, codes[row, mode], mode, gradient)


@kernel
def sum_losses(
    loss: Loss, scores: Floats, target: Floats, weight: Floats, groups: UserGroups | None
) -> tuple[float, float]:
    """Return the weighted sums of the rows' losses and of their squared gradients."""
    loss_sum = squared_gradient_sum = 0.0
    for row, score in enumerate(scores):
        if groups is None:
            value, gradient = compute_loss(loss, score, target[row]), compute_gradient(loss, score, target[row])
        else:
            value = _compute_pairwise_term(loss, groups, scores, row, 0, False)
            gradient = _compute_pairwise_term(loss, groups, scores, row, 0, True)
        loss_sum += weight[row] * value
        squared_gradient_sum += weight[row] * gradient * gradient
    return loss_sum, squared_gradient_sum
