"""The conditional draws of the Gibbs sampler.

`observations` has one row for each observation, grouped by entity, with its residual and its weight. Every draw updates
the residuals. Step parameters are a pair (relaxation, noise_scale): a variable x with the conditional N(μ, σ²) becomes
x + relaxation · (μ − x) + noise_scale · σ z. That preserves the distribution if noise_scale² = 1 − (1 − relaxation)².
"""

import math

import numpy as np

from cuvee.arrays import LANES, Codes, Doubles, Floats, Longs
from cuvee.kernels.indexing import lower_bound
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.normal_equations import BATCH, add_gram, factorize, solve_lower, solve_upper
from cuvee.kernels.random import normal
from cuvee.kernels.simd import add_scaled, dot, load, load_splat, prefetch, splat, store

type StepParameters = tuple[float, float]

RESIDUAL, WEIGHT = 0, 1
BLOCK_DIM = 2 * LANES
"""The number of dimensions that `draw_feature_map` processes in one call, which fill one cache line."""
_PREFETCH_DISTANCE = 6
CONDITIONAL_MEAN = 1.0, 0.0
INDEPENDENT_DRAW = 1.0, 1.0


@kernel
def gather_words(source: Longs, rows: Codes, out: Longs) -> None:
    """Set `out = source[rows]`."""
    for index in range(len(out)):
        out[index] = source[np.uint32(rows[index])]


@inline
def add_observations(
    start: int,
    stop: int,
    partner_rows: tuple[Codes, ...],
    observations: Floats,
    table: Floats,
    packed: Floats,
    gram: Floats,
    rhs: Floats,
    padded_dim: int,
) -> None:
    """Add Σ w d dᵀ to `gram` and Σ w e d to `rhs`, where d is 1 followed by the sum of the row's partner vectors."""
    last_row = np.uint64(len(observations) - 1)
    bias_rhs = np.float32(0)
    for batch_start in range(start, stop, BATCH):
        count = min(BATCH, stop - batch_start)
        for slot in range(count):
            row = np.uint64(batch_start + slot)
            weight_root = math.sqrt(observations[row, WEIGHT])
            weight_roots, scaled_residuals = splat(weight_root), splat(weight_root * observations[row, RESIDUAL])
            offset = partner_rows[0][row] * padded_dim
            prefetch_offset = partner_rows[0][min(row + np.uint64(_PREFETCH_DISTANCE), last_row)] * padded_dim
            for lane in range(0, padded_dim, LANES):
                prefetch(table, prefetch_offset + lane)
                values = load(table, offset + lane)
                for partner in range(1, len(partner_rows)):
                    values += load(table, partner_rows[partner][row] * padded_dim + lane)
                values *= weight_roots
                store(packed, slot * padded_dim + lane, values)
                store(rhs, lane, load(rhs, lane) + scaled_residuals * values)
            packed[slot, 0] = weight_root
            bias_rhs += observations[row, WEIGHT] * observations[row, RESIDUAL]
        add_gram(packed, count, gram)
    rhs[0] = bias_rhs


@inline
def draw_step(
    vector: Floats,
    prior: tuple[Floats, Floats, Floats, int],
    seed: int,
    entity: int,
    step_parameters: StepParameters,
    scratch: Floats,
    padded_dim: int,
) -> np.float32:
    """Update `vector`, given Λ + G and Σ w e d in `scratch`, and return the variance of its scores.

    The step is left in `scratch[-3]`.
    """
    mean, precision, second_moments, active_dim = prior
    relaxation = np.float32(step_parameters[0])
    noise_scale = np.float32(step_parameters[1])
    gram = scratch[BATCH : BATCH + padded_dim]
    rhs, step, inverse_diagonal, min_pivots = scratch[-4], scratch[-3], scratch[-2], scratch[-1]
    for column in range(active_dim):
        add_scaled(rhs, 0, precision, column * padded_dim, mean[column] - vector[column], padded_dim)
    factorize(gram, min_pivots, inverse_diagonal)
    solve_lower(gram, inverse_diagonal, rhs, step, padded_dim)
    score_variance = np.float32(0)
    for column in range(padded_dim):
        rhs[column] = relaxation * step[column] + (
            noise_scale * normal(seed, entity * padded_dim + column) if column < active_dim else 0
        )
        score_variance += second_moments[column] * inverse_diagonal[column] * inverse_diagonal[column]
    solve_upper(gram, inverse_diagonal, rhs, step, padded_dim)
    add_scaled(vector, 0, step, 0, 1, padded_dim)
    return score_variance


@inline
def set_min_pivots(precision: Floats, scratch: Floats) -> None:
    """Write the lower bounds of the Cholesky pivots to `scratch[-1]`."""
    for column in range(len(precision)):
        scratch[-1, column] = precision[column, column] * np.float32(1e-3)


@inline
def apply_step(
    start: int,
    stop: int,
    partner_rows: tuple[Codes, ...],
    observations: Floats,
    table: Floats,
    step: Floats,
    padded_dim: int,
) -> None:
    """Subtract the effect of an entity's `step` from the residuals of its rows, and zero `step[0]`."""
    bias_step, step[0] = step[0], 0
    for partner in range(len(partner_rows)):
        for row in range(np.uint64(start), np.uint64(stop)):
            observations[row, RESIDUAL] -= bias_step + dot(
                step, 0, table, partner_rows[partner][row] * padded_dim, padded_dim
            )
        bias_step = np.float32(0)


@kernel
def draw_vectors(
    indptr: Longs,
    partner_rows: tuple[Codes, ...],
    observations: Floats,
    table: Floats,
    vectors: Floats,
    means: Floats,
    precision: Floats,
    second_moments: Floats,
    active_dim: int,
    seed: int,
    step_parameters: StepParameters,
    score_variances: Floats,
    scratch: Floats,
    registers: tuple[int, ...],
) -> None:
    """Draw each entity's bias (column 0) and vector from N((Λ + G)⁻¹ (Λ m + Σ w t d), (Λ + G)⁻¹), G = Σ w d dᵀ.

    `partner_rows` index `table`, Λ is `precision`, and m is a row of `means`. Columns from `active_dim` on stay zero.
    `score_variances` receives the pivots' variances weighted by `second_moments`, which approximates the posterior
    variance of the entity's scores. `scratch` has BATCH + padded_dim + 4 rows. `registers` has one element for each
    vector register in a row: the length of a tuple is a compile-time constant, so the short loops are unrolled.
    """
    padded_dim = len(registers) * LANES
    packed, gram, rhs, step = scratch[:BATCH], scratch[BATCH : BATCH + padded_dim], scratch[-4], scratch[-3]
    set_min_pivots(precision, scratch)
    for entity in range(len(vectors)):
        start, stop = indptr[entity], indptr[entity + 1]
        if start == stop:
            continue
        for offset in range(0, padded_dim * padded_dim, LANES):
            store(gram, offset, load(precision, offset))
        for lane in range(0, padded_dim, LANES):
            store(rhs, lane, splat(0))
        add_observations(start, stop, partner_rows, observations, table, packed, gram, rhs, padded_dim)
        prior = means[entity], precision, second_moments, active_dim
        score_variances[entity] = draw_step(vectors[entity], prior, seed, entity, step_parameters, scratch, padded_dim)
        apply_step(start, stop, partner_rows, observations, table, step, padded_dim)


@kernel
def draw_effects(
    indptr: Longs,
    observations: Floats,
    effects: Floats,
    mean_sums: Floats,
    precision: float,
    seed: int,
    step_parameters: StepParameters,
) -> tuple[float, float]:
    """Draw a scalar with the prior N(0, 1/precision) for each run of rows, and add its conditional mean to `mean_sums`.

    Return the effective degrees of freedom and the sum of the squared conditional means.
    """
    relaxation, noise_scale = np.float32(step_parameters[0]), np.float32(step_parameters[1])
    degrees_of_freedom = sum_of_squares = 0.0
    for run in range(len(effects)):
        start, stop = np.uint64(indptr[run]), np.uint64(indptr[run + 1])
        weight = weighted_residual = np.float32(0)
        row = start
        while row < stop:
            weight += observations[row, WEIGHT]
            weighted_residual += observations[row, WEIGHT] * observations[row, RESIDUAL]
            row += np.uint64(1)
        variance = np.float32(1) / (weight + np.float32(precision))
        mean = (weighted_residual + weight * effects[run]) * variance
        step = relaxation * (mean - effects[run]) + noise_scale * normal(seed, run) * math.sqrt(variance)
        effects[run] += step
        mean_sums[run] += mean
        degrees_of_freedom += float(weight * variance)
        sum_of_squares += mean * mean
        row = start
        while row < stop:
            observations[row, RESIDUAL] -= step
            row += np.uint64(1)
    return degrees_of_freedom, sum_of_squares


@kernel
def sum_squares(indptr: Longs, observations: Floats, out: Doubles) -> None:
    """Write each entity's weighted sum of squared residuals to `out`."""
    for entity in range(len(out)):
        sum_of_squares = np.float32(0)
        for row in range(np.uint64(indptr[entity]), np.uint64(indptr[entity + 1])):
            sum_of_squares += observations[row, WEIGHT] * observations[row, RESIDUAL] * observations[row, RESIDUAL]
        out[entity] = sum_of_squares


@kernel
def scale_weights(indptr: Longs, observations: Floats, factors: Floats) -> None:
    """Multiply the weights of each entity's rows by its element of `factors`."""
    for entity in range(len(factors)):
        for row in range(np.uint64(indptr[entity]), np.uint64(indptr[entity + 1])):
            observations[row, WEIGHT] *= factors[entity]


@kernel
def draw_feature_map(
    indptr: Longs,
    entities: Codes,
    values: Floats,
    norms: Floats,
    groups: Codes,
    shrinkage: Floats,
    residuals: Floats,
    matrix: Floats,
    seed: int,
    step_parameters: StepParameters,
    statistics: Floats,
    conditional_means: Floats,
    scratch: Floats,
) -> None:
    """Draw each feature's row of `matrix`, where vectors = features @ matrix + `residuals` of unit variance.

    Arrays have BLOCK_DIM columns, and a row has the prior N(0, 1/shrinkage[group]). For each group, the effective
    degrees of freedom are added to `statistics[0]` and the squared `conditional_means` to `statistics[1]`.
    """
    relaxation, noise_scale = np.float32(step_parameters[0]), np.float32(step_parameters[1])
    for feature in range(len(groups)):
        start, stop = np.uint64(indptr[feature]), np.uint64(indptr[feature + 1])
        low_lanes = high_lanes = splat(0)
        for index in range(start, stop):
            value, offset = load_splat(values, index), entities[index] * BLOCK_DIM
            low_lanes += value * load(residuals, offset)
            high_lanes += value * load(residuals, offset + LANES)
        store(scratch, 0, low_lanes)
        store(scratch, LANES, high_lanes)
        group, norm = np.uint32(groups[feature]), norms[feature]
        for column in range(BLOCK_DIM):
            variance = np.float32(1) / (norm + shrinkage[group, column])
            mean = (scratch[column] + norm * matrix[feature, column]) * variance
            noise = normal(seed, feature * BLOCK_DIM + column) * math.sqrt(variance)
            scratch[column] = relaxation * (mean - matrix[feature, column]) + noise_scale * noise
            matrix[feature, column] += scratch[column]
            conditional_means[feature, column] = mean
            statistics[0, group, column] += norm * variance
            statistics[1, group, column] += mean * mean
        low_lanes, high_lanes = load(scratch, 0), load(scratch, LANES)
        for index in range(start, stop):
            value, offset = load_splat(values, index), entities[index] * BLOCK_DIM
            store(residuals, offset, load(residuals, offset) - value * low_lanes)
            store(residuals, offset + LANES, load(residuals, offset + LANES) - value * high_lanes)


@kernel
def find_effects(indptr: Longs, keys: Longs, values: Floats, entities: Codes, query_keys: Longs, out: Floats) -> None:
    """Write the value of each query's key among its entity's sorted `keys` to `out`, or NaN if it is absent."""
    for query in range(len(out)):
        stop = indptr[entities[query] + 1]
        index = lower_bound(keys, indptr[entities[query]], stop, query_keys[query])
        out[query] = values[index] if index < stop and keys[index] == query_keys[query] else np.nan
