"""Sums over a user's ratings, weighted by their proximity to a time."""

import math

import numpy as np

from cuvee.arrays import LANES, Codes, Doubles, Floats, Longs
from cuvee.kernels.indexing import lower_bound
from cuvee.kernels.jit import kernel
from cuvee.kernels.simd import load, load_splat, splat, store

WINDOW_RADIUS = 16
"""The number of ratings that are used on each side of a query's time."""


@kernel
def sum_nearby_ratings(
    indptr: Longs,
    times: Doubles,
    values: Floats,
    users: Codes,
    query_times: Doubles,
    decay_rates: Floats,
    sums: Floats,
    distances: Floats,
) -> None:
    """Add Σ w · values[row, column] to `sums[query, column, lane]`, with w = 1 / (1 + decay_rates[lane] · |Δt|)².

    The two rows of `distances` receive the seconds to the previous and to the next rating, where there is one.
    """
    for query in range(len(users)):
        start, stop, query_time = indptr[users[query]], indptr[users[query] + 1], query_times[query]
        if math.isnan(query_time):
            continue
        next_row = lower_bound(times, start, stop, query_time)
        if next_row > start:
            distances[0, query] = query_time - times[next_row - 1]
        if next_row < stop:
            distances[1, query] = times[next_row] - query_time
        for row in range(max(start, next_row - WINDOW_RADIUS), min(stop, next_row + WINDOW_RADIUS)):
            proximity = splat(1) / (splat(1) + load(decay_rates, 0) * splat(np.float32(abs(times[row] - query_time))))
            weights = proximity * proximity
            for column in range(values.shape[1]):
                offset = (query * values.shape[1] + column) * LANES
                store(sums, offset, load(sums, offset) + weights * load_splat(values, row * values.shape[1] + column))
