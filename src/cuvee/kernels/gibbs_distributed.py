"""`draw_vectors` and `draw_effects` in stages, so that the sums of other partitions can be added before the draw.

An entity's normal equations are one row: Σ w e d, followed by the tiles of Σ w d dᵀ on and above the diagonal.
"""

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.gibbs import (
    RESIDUAL,
    WEIGHT,
    StepParameters,
    add_observations,
    apply_step,
    draw_step,
    set_min_pivots,
)
from cuvee.kernels.jit import kernel
from cuvee.kernels.normal_equations import BATCH
from cuvee.kernels.simd import load, splat, store


@kernel
def sum_equations(
    indptr: Longs,
    partner_rows: tuple[Codes, ...],
    observations: Floats,
    table: Floats,
    equations: Floats,
    scratch: Floats,
    registers: tuple[int, ...],
) -> None:
    """Write each entity's normal equations over the local rows to `equations`."""
    padded_dim = len(registers) * LANES
    packed, gram = scratch[:BATCH], scratch[BATCH : BATCH + padded_dim]
    for entity in range(len(equations)):
        out, offset = equations[entity], padded_dim
        for lane in range(0, padded_dim, LANES):
            store(out, lane, splat(0))
        add_observations(
            indptr[entity], indptr[entity + 1], partner_rows, observations, table, packed, gram, out, padded_dim
        )
        for row in range(padded_dim):
            for column in range(row & -LANES, padded_dim, LANES):
                store(out, offset, load(gram, row * padded_dim + column))
                store(gram, row * padded_dim + column, splat(0))
                offset += LANES


@kernel
def draw_from_sums(
    first_code: int,
    counts: Longs,
    equations: Floats,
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
    """Draw `vectors` from their summed `equations`. `first_code`, the code of the first, selects the random numbers."""
    padded_dim = len(registers) * LANES
    gram, rhs = scratch[BATCH : BATCH + padded_dim], scratch[-4]
    set_min_pivots(precision, scratch)
    for entity in range(len(vectors)):
        if counts[entity] == 0:
            continue
        sums, offset = equations[entity], padded_dim
        for lane in range(0, padded_dim, LANES):
            store(rhs, lane, load(sums, lane))
        for row in range(padded_dim):
            for column in range(row & -LANES, padded_dim, LANES):
                store(gram, row * padded_dim + column, load(precision, row * padded_dim + column) + load(sums, offset))
                offset += LANES
        prior = means[entity], precision, second_moments, active_dim
        score_variances[entity] = draw_step(
            vectors[entity], prior, seed, first_code + entity, step_parameters, scratch, padded_dim
        )


@kernel
def apply_steps(
    indptr: Longs,
    partner_rows: tuple[Codes, ...],
    observations: Floats,
    table: Floats,
    steps: Floats,
    registers: tuple[int, ...],
) -> None:
    """Subtract the effect of each entity's step from the residuals. This overwrites column 0 of `steps`."""
    for entity in range(len(steps)):
        apply_step(
            indptr[entity], indptr[entity + 1], partner_rows, observations, table, steps[entity], len(registers) * LANES
        )


@kernel
def sum_runs(indptr: Longs, global_runs: Longs, observations: Floats, sums: Floats) -> None:
    """Write Σ w e and Σ w of each local run to the row of `sums` that `global_runs` names."""
    for run in range(len(global_runs)):
        weight = weighted_residual = np.float32(0)
        for row in range(np.uint64(indptr[run]), np.uint64(indptr[run + 1])):
            weight += observations[row, WEIGHT]
            weighted_residual += observations[row, WEIGHT] * observations[row, RESIDUAL]
        sums[global_runs[run], RESIDUAL], sums[global_runs[run], WEIGHT] = weighted_residual, weight


@kernel
def apply_run_steps(indptr: Longs, global_runs: Longs, steps: Floats, observations: Floats) -> None:
    """Subtract `steps[global_runs[run]]` from the residuals of each local run."""
    for run in range(len(global_runs)):
        step = steps[global_runs[run]]
        for row in range(np.uint64(indptr[run]), np.uint64(indptr[run + 1])):
            observations[row, RESIDUAL] -= step
