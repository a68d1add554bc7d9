"""Minibatch steps of a factorization in which a user's vector is a normalized, decayed sum of item vectors."""

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import add_scaled, dot, load, splat, store


@inline
def _scale_row(matrix: Floats, row: int, factor: float) -> None:
    factors, width = splat(factor), matrix.shape[1]
    for offset in range(row * width, (row + 1) * width, LANES):
        store(matrix, offset, load(matrix, offset) * factors)


@kernel
def encode_histories(
    starts: Longs,
    stops: Longs,
    items: Codes,
    lag_weights: Floats,
    vectors: Floats,
    norm: float,
    out: Floats,
    factors: Floats,
) -> None:
    """Set `out[i]` to the weighted sum of the vectors of the last of `items[starts[i]:stops[i]]`, scaled to `norm`.

    `factors[i]` receives the scale factor.
    """
    width = vectors.shape[1]
    for row in range(len(starts)):
        _scale_row(out, row, 0)
        for lag in range(min(stops[row] - starts[row], len(lag_weights))):
            add_scaled(out, row * width, vectors, items[stops[row] - 1 - lag] * width, lag_weights[lag], width)
        factors[row] = norm / (np.sqrt(dot(out, row * width, out, row * width, width)) + 1e-6)
        _scale_row(out, row, factors[row])


@kernel
def compute_softmax_gradients(
    queries: Floats, targets: Codes, negatives: Codes, vectors: Floats, logits: Floats, out: Floats
) -> None:
    """Turn the dot products with `negatives` in `logits` into their gradients, and write the targets' to `out`."""
    width = vectors.shape[1]
    for row in range(len(targets)):
        target, row_logits, total = targets[row], logits[row], np.float32(0)
        target_logit = np.float32(dot(queries, row * width, vectors, target * width, width))
        for column in range(len(negatives)):
            # (1 + x/256)^256 approximates exp(x), and vectorizes.
            odds = np.float32(1) + max(row_logits[column] - target_logit, np.float32(-30)) * np.float32(1 / 256)
            for _ in range(8):
                odds *= odds
            row_logits[column] = odds if negatives[column] != target else np.float32(0)
            total += row_logits[column]
        target_probability = np.float32(1) / (total + np.float32(1))
        out[row] = target_probability - 1
        for column in range(len(negatives)):
            row_logits[column] *= target_probability


@inline
def _step_unit_vector(
    vectors: Floats,
    accumulators: Floats,
    item: int,
    gradients: Floats,
    row: int,
    weight: float,
    squared_norm: float,
    rate: float,
) -> None:
    """Take an AdaGrad step of `weight × gradients[row]`, and project back onto the unit sphere."""
    width = vectors.shape[1]
    accumulators[item] += weight * weight * squared_norm
    add_scaled(vectors, item * width, gradients, row * width, -rate * weight / np.sqrt(accumulators[item]), width)
    _scale_row(vectors, item, 1 / np.sqrt(dot(vectors, item * width, vectors, item * width, width) + 1e-12))


@kernel
def apply_gradients(
    starts: Longs,
    stops: Longs,
    items: Codes,
    lag_weights: Floats,
    queries: Floats,
    factors: Floats,
    query_gradients: Floats,
    target_gradients: Floats,
    negatives: Codes,
    negative_gradients: Floats,
    rate: float,
    vectors: Floats,
    accumulators: Floats,
) -> None:
    """Update the vectors of each example's target (the item at its stop) and history, and those of `negatives`."""
    width = vectors.shape[1]
    for row in range(len(starts)):
        target, offset = items[stops[row]], row * width
        query_norm = dot(queries, offset, queries, offset, width)
        add_scaled(query_gradients, offset, vectors, target * width, target_gradients[row], width)
        radial = dot(query_gradients, offset, queries, offset, width) / (query_norm + 1e-6)
        add_scaled(query_gradients, offset, queries, offset, -radial, width)
        _step_unit_vector(vectors, accumulators, target, queries, row, target_gradients[row], query_norm, rate)
        gradient_norm = dot(query_gradients, offset, query_gradients, offset, width)
        for lag in range(min(stops[row] - starts[row], len(lag_weights))):
            item, weight = items[stops[row] - 1 - lag], lag_weights[lag] * factors[row]
            _step_unit_vector(vectors, accumulators, item, query_gradients, row, weight, gradient_norm, rate)
    for row in range(len(negatives)):
        gradient_norm = dot(negative_gradients, row * width, negative_gradients, row * width, width)
        _step_unit_vector(vectors, accumulators, negatives[row], negative_gradients, row, 1.0, gradient_norm, rate)
