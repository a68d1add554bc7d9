"""One half of an iteration of implicit-feedback ALS.

`confidences` holds c − 1 for each event. Events are processed in batches, first all dot products and then all sums, so
that consecutive instructions do not depend on each other.
"""

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import add_scaled, dot, load, load_splat, prefetch, splat, store, total

BATCH_SIZE = 24
LONG_ROW_LENGTH = 512
"""With more events than this, the vectors no longer fit in the cache, and one preconditioned step is sufficient."""


@inline
def _get_four_offsets(indices: Codes, first: int, padded_dim: int) -> tuple[int, int, int, int]:
    """Return the offsets of the vectors of four consecutive events. Beyond the end, the last event is repeated."""
    last = len(indices) - 1
    a, b = indices[np.uint64(min(first, last))], indices[np.uint64(min(first + 1, last))]
    c, d = indices[np.uint64(min(first + 2, last))], indices[np.uint64(min(first + 3, last))]
    return a * padded_dim, b * padded_dim, c * padded_dim, d * padded_dim


@inline
def _compute_dots(indices: Codes, start: int, count: int, fixed_vectors: Floats, vector: Floats, out: Floats) -> None:
    padded_dim = fixed_vectors.shape[1]
    for row in range(0, count, 4):
        a, b, c, d = _get_four_offsets(indices, start + row, padded_dim)
        e, f, g, h = _get_four_offsets(indices, start + row + BATCH_SIZE, padded_dim)
        sum_a = sum_b = sum_c = sum_d = splat(0)
        for lane in range(0, padded_dim, LANES):
            x = load(vector, lane)
            sum_a += x * load(fixed_vectors, a + lane)
            sum_b += x * load(fixed_vectors, b + lane)
            sum_c += x * load(fixed_vectors, c + lane)
            sum_d += x * load(fixed_vectors, d + lane)
            prefetch(fixed_vectors, (f if lane & LANES else e) + lane)
            prefetch(fixed_vectors, (h if lane & LANES else g) + lane)
        out[row], out[row + 1], out[row + 2], out[row + 3] = total(sum_a), total(sum_b), total(sum_c), total(sum_d)


@inline
def _add_rows(indices: Codes, start: int, count: int, fixed_vectors: Floats, scales: Floats, out: Floats) -> None:
    padded_dim = fixed_vectors.shape[1]
    store(scales, count, splat(0))
    for row in range(0, count, 4):
        a, b, c, d = _get_four_offsets(indices, start + row, padded_dim)
        scale_a, scale_b = load_splat(scales, row), load_splat(scales, row + 1)
        scale_c, scale_d = load_splat(scales, row + 2), load_splat(scales, row + 3)
        for lane in range(0, padded_dim, LANES):
            x = load(out, lane) + scale_a * load(fixed_vectors, a + lane) + scale_b * load(fixed_vectors, b + lane)
            store(out, lane, x + scale_c * load(fixed_vectors, c + lane) + scale_d * load(fixed_vectors, d + lane))


@kernel
def add_event_terms(
    indptr: Longs,
    indices: Codes,
    confidences: Floats,
    fixed_vectors: Floats,
    operands: Floats,
    target: float,
    sums: Floats,
    batch: Floats,
) -> None:
    """Add Σ (confidence · (⟨operand, y⟩ − target) − target) y over each entity's events to `sums`.

    This is the part of a step of `update_vectors` that depends on the events.
    """
    for entity in range(len(operands)):
        for start in range(indptr[entity], indptr[entity + 1], BATCH_SIZE):
            count = min(BATCH_SIZE, indptr[entity + 1] - start)
            _compute_dots(indices, start, count, fixed_vectors, operands[entity], batch)
            for row in range(count):
                batch[row] = confidences[start + row] * (batch[row] - target) - target
            _add_rows(indices, start, count, fixed_vectors, batch, sums[entity])


@kernel
def update_vectors(
    indptr: Longs,
    indices: Codes,
    confidences: Floats,
    fixed_vectors: Floats,
    eigenvalues: Floats,
    regularization: float,
    priors: Floats,
    vectors: Floats,
    max_steps: int,
    limits_long_rows: bool,
    scratch: Floats,
) -> None:
    """Take conjugate-gradient steps on (YᵀY + λ + Σ c y yᵀ) x = Σ (1 + c) y + λ prior for each x in `vectors`.

    `fixed_vectors` is Y in a basis in which YᵀY + λ is the diagonal matrix of `eigenvalues`, which is also the
    preconditioner. `priors` has a row for each vector, or no rows. `scratch` has five rows, each with space for a
    vector and a batch.
    """
    padded_dim = fixed_vectors.shape[1]
    product, direction, residual, preconditioner, batch = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for lane in range(padded_dim):
        preconditioner[lane] = 1 / eigenvalues[lane]
    for entity in range(len(vectors)):
        for lane in range(0, padded_dim, LANES):
            store(direction, lane, load(vectors, entity * padded_dim + lane))
        residual_norm, step_count = np.float32(1), max_steps
        if limits_long_rows and indptr[entity + 1] - indptr[entity] > LONG_ROW_LENGTH:
            step_count = 1
        for step in range(step_count + 1):  # Step 0 computes the residual.
            for lane in range(0, padded_dim, LANES):
                store(product, lane, load(eigenvalues, lane) * load(direction, lane))
            curvature, target = dot(direction, 0, product, 0, padded_dim), np.float32(step == 0)
            for start in range(indptr[entity], indptr[entity + 1], BATCH_SIZE):
                count = min(BATCH_SIZE, indptr[entity + 1] - start)
                _compute_dots(indices, start, count, fixed_vectors, direction, batch)
                batch_confidences = confidences[start:]
                for row in range(count):
                    curvature += batch_confidences[row] * batch[row] * batch[row]
                    batch[row] = batch_confidences[row] * (batch[row] - target) - target
                if step < step_count:
                    _add_rows(indices, start, count, fixed_vectors, batch, product)
            if step == 0:
                if len(priors):
                    add_scaled(product, 0, priors, entity * padded_dim, -regularization, padded_dim)
                carry_factor, step_size = splat(0), np.float32(1)
            else:
                carry_factor, step_size = splat(1), residual_norm / curvature
                add_scaled(vectors, entity * padded_dim, direction, 0, step_size, padded_dim)  # type: ignore[arg-type]
            norm_terms = splat(0)
            for lane in range(0, padded_dim, LANES):
                new_residual = carry_factor * load(residual, lane) - splat(step_size) * load(product, lane)
                store(residual, lane, new_residual)
                norm_terms += new_residual * new_residual * load(preconditioner, lane)
            if total(norm_terms) < 1e-12:
                break
            carry_factor, residual_norm = carry_factor * splat(total(norm_terms) / residual_norm), total(norm_terms)
            for lane in range(0, padded_dim, LANES):
                preconditioned = load(residual, lane) * load(preconditioner, lane)
                store(direction, lane, preconditioned + carry_factor * load(direction, lane))
