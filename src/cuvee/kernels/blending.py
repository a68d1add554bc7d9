"""The steps from estimates to a blend's scores. Raw estimates and signals have a row for each name."""

from typing import Any

import numpy as np

from cuvee.arrays import LANES, Codes, Floats
from cuvee.kernels.elementwise import arcsinh
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import load, load_splat, maximum, splat, total

UNIT_TILE = 6 * LANES
"""The hidden units whose sums for two rows fit in the SIMD registers."""


@kernel
def compress_scores(estimates: Floats, offset: Floats, scale: Floats, gain: float, out: Floats) -> None:
    """Write gain × asinh((estimate − offset) / scale), followed by 1, for each query to the flat matrix `out`."""
    name_count, query_count = estimates.shape
    for query in range(query_count):
        row = out[query * (name_count + 1) :]
        for name in range(name_count):
            row[name] = (estimates[name, query] - offset[name]) / scale[name]
        row[name_count] = 0
    for index in range(len(out)):
        out[index] = np.float32(gain) * arcsinh(out[index])
    for query in range(query_count):
        out[query * (name_count + 1) + name_count] = 1


@kernel
def derive_signals(signals: Floats, values: Floats, weights: Floats, out: Floats) -> None:
    """Write each query's score under `weights`, its square, the estimates' RMS deviation from it, and `signals`."""
    name_count = len(weights) - 1
    for query in range(len(out)):
        score, squares = np.float32(0), np.float32(0)
        for name in range(name_count + 1):
            score += values[query, name] * weights[name]
        for name in range(name_count):
            squares += (values[query, name] - score) * (values[query, name] - score)
        out[query, 0], out[query, 1], out[query, 2] = score, score * score, np.sqrt(squares / np.float32(name_count))
        for signal in range(len(signals)):
            out[query, 3 + signal] = signals[signal, query]


@kernel
def scale_signals(
    signals: Floats, columns: Codes, low: Floats, high: Floats, mean: Floats, std: Floats, out: Floats
) -> None:
    """Write the `columns` of `signals`, clipped to [`low`, `high`] and standardized."""
    for query in range(len(out)):
        for index in range(len(columns)):
            out[query, index] = signals[query, np.uint32(columns[index])]
        for index in range(len(columns)):
            out[query, index] = (min(max(out[query, index], low[index]), high[index]) - mean[index]) / std[index]


@inline
def _add_inputs(inputs: Floats, first: int, second: int, count: int, weights: Floats, offset: int, sums: Any) -> Any:
    """Return `sums`, a tile of two rows by `UNIT_TILE` units, plus the terms of `count` inputs."""
    a0, a1, a2, a3, a4, a5, b0, b1, b2, b3, b4, b5 = sums
    for index in range(count):
        a, b, start = load_splat(inputs, first + index), load_splat(inputs, second + index), offset + index * UNIT_TILE
        w0, w1, w2 = load(weights, start), load(weights, start + LANES), load(weights, start + 2 * LANES)
        a0, a1, a2, b0, b1, b2 = a0 + a * w0, a1 + a * w1, a2 + a * w2, b0 + b * w0, b1 + b * w1, b2 + b * w2
        w0, w1, w2 = (
            load(weights, start + 3 * LANES),
            load(weights, start + 4 * LANES),
            load(weights, start + 5 * LANES),
        )
        a3, a4, a5, b3, b4, b5 = a3 + a * w0, a4 + a * w1, a5 + a * w2, b3 + b * w0, b4 + b * w1, b5 + b * w2
    return a0, a1, a2, a3, a4, a5, b0, b1, b2, b3, b4, b5


@kernel
def add_network_outputs(values: Floats, signals: Floats, tiles: Floats, out: Floats) -> None:
    """Add the output of a ReLU network with one hidden layer to `out`, without storing the hidden layer.

    `tiles[t]` has a column for each of `UNIT_TILE` units, and rows for the weights of `values`, whose last column is
    the constant, of `signals`, and of the output.
    """
    value_count, signal_count, zero = values.shape[1], signals.shape[1], splat(0)
    for first in range(0, len(out), 2):
        second, first_total, second_total = min(first + 1, len(out) - 1), zero, zero
        for tile in range(len(tiles)):
            offset = tile * tiles.shape[1] * UNIT_TILE
            sums = zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero
            sums = _add_inputs(values, first * value_count, second * value_count, value_count, tiles, offset, sums)
            offset += value_count * UNIT_TILE
            sums = _add_inputs(signals, first * signal_count, second * signal_count, signal_count, tiles, offset, sums)
            offset += signal_count * UNIT_TILE
            for vector in range(UNIT_TILE // LANES):
                weights = load(tiles, offset + vector * LANES)
                first_total += weights * maximum(sums[vector], zero)
                second_total += weights * maximum(sums[vector + UNIT_TILE // LANES], zero)
        out[first] += total(first_total)
        if second > first:
            out[second] += total(second_total)
