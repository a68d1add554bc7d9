"""The covariance of two ratings by one user, from the similarity of their items and the time between them."""

import math

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.simd import dot

_SHORT_TIME_SCALE, _LONG_TIME_SCALE = 200.0, 200_000.0
"""The seconds at which each of the two time kernels is one half."""


@inline
def _compute_covariance(item_vectors: Floats, item: int, other_item: int, time_difference: float) -> float:
    """Return a sum of products of positive definite kernels. The time kernels are 0 if a time is missing."""
    dim = item_vectors.shape[1]
    item_kernel = (0.5 + 0.5 * dot(item_vectors, item * dim, item_vectors, other_item * dim, dim)) ** 4
    if math.isnan(time_difference):
        return 0.05 + 0.45 * item_kernel
    short_term = _SHORT_TIME_SCALE / (_SHORT_TIME_SCALE + abs(time_difference))
    long_term = _LONG_TIME_SCALE / (_LONG_TIME_SCALE + abs(time_difference))
    return 0.05 + 0.04 * (short_term + long_term) + item_kernel * (0.45 + 0.14 * short_term + 0.06 * long_term)


@kernel
def fill_covariances(item_vectors: Floats, items: Codes, times: Doubles, out: Doubles) -> None:
    """Write the covariance matrix of one user's ratings of `items` at `times`."""
    for row in range(len(items)):
        for column in range(row + 1):
            covariance = _compute_covariance(item_vectors, items[row], items[column], times[row] - times[column])
            out[row, column] = out[column, row] = covariance


@kernel
def compute_posterior_means(
    item_vectors: Floats,
    dual_coefficients: tuple[Longs, Codes, Floats],
    rating_times: Doubles,
    users: Codes,
    items: Codes,
    query_times: Doubles,
    out: Floats,
) -> None:
    """Write Σ covariance(query, rating) × coefficient over the ratings of each query's user."""
    indptr, rated_items, coefficients = dual_coefficients
    for query, user in enumerate(users):
        mean = 0.0
        for entry in range(indptr[user], indptr[user + 1]):
            time_difference = query_times[query] - rating_times[entry]
            covariance = _compute_covariance(item_vectors, items[query], rated_items[entry], time_difference)
            mean += coefficients[entry] * covariance
        out[query] = np.float32(mean)
