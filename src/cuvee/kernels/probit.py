"""The ordered probit, in which a class is the interval between two thresholds that holds a latent variable."""

import math

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs
from cuvee.kernels.gibbs import RESIDUAL, WEIGHT
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.random import uniform

_MAX_Z = 12.0
"""A threshold more than this many standard deviations away is treated as infinite."""


@inline
def _compute_cdf(z: float) -> float:
    return 0.5 * math.erfc(-z * math.sqrt(0.5)) if z > -_MAX_Z else 0.0


@inline
def _compute_density(z: float) -> float:
    return math.exp(-0.5 * z * z) / math.sqrt(2 * math.pi) if z > -_MAX_Z else 0.0


@inline
def _compute_quantile(probability: float) -> float:
    """Return the standard normal quantile to within 0.0005 (Abramowitz and Stegun, 26.2.23)."""
    t = math.sqrt(-2 * math.log(max(min(probability, 1 - probability), 1e-300)))
    z = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return math.copysign(z, probability - 0.5)


@kernel
def draw_latent(
    indptr: Longs,
    classes: Codes,
    row_weights: Floats,
    thresholds: Floats,
    observations: Floats,
    latent: Floats,
    seed: int,
    noise_scale: float,
    derivatives: Doubles,
) -> None:
    """Draw each row's latent variable between its user's thresholds `class` and `class + 1`.

    The outermost thresholds are infinite. If `noise_scale` is 0, the variable is set to its conditional mean. The
    gradient and the curvature of the log likelihood in each threshold are added to `derivatives[user, threshold]`.
    Unless `row_weights` is empty, it holds the factor of each weight that is a row count and not a precision.
    """
    for user in range(len(thresholds)):
        for row in range(indptr[user], indptr[user + 1]):
            row_weight = row_weights[row] if len(row_weights) else np.float32(1)
            score = latent[row] - observations[row, RESIDUAL]
            inverse_std = math.sqrt(observations[row, WEIGHT] / row_weight)
            low_index, high_index, sign = classes[row], classes[row] + 1, 1.0
            if thresholds[user, low_index] + thresholds[user, high_index] > 2 * score:
                # Reflect into the lower tail, where erfc is precise.
                low_index, high_index, sign = high_index, low_index, -1.0
            low = sign * inverse_std * (thresholds[user, low_index] - score)
            high = sign * inverse_std * (thresholds[user, high_index] - score)
            high = max(high, 1 - _MAX_Z)
            low = max(min(low, high - 1e-3), -_MAX_Z)
            low_cdf = _compute_cdf(low)
            mass = _compute_cdf(high) - low_cdf
            low_ratio, high_ratio = _compute_density(low) / mass, _compute_density(high) / mass
            if noise_scale:
                z = min(max(_compute_quantile(low_cdf + mass * uniform(seed, row)), low), high)
            else:
                z = low_ratio - high_ratio
            observations[row, RESIDUAL] = sign * z / inverse_std
            latent[row] = score + observations[row, RESIDUAL]
            weighted_precision = row_weight * inverse_std * inverse_std
            derivatives[user, high_index, 0] += row_weight * sign * inverse_std * high_ratio
            derivatives[user, high_index, 1] += weighted_precision * high_ratio * (high_ratio + high)
            derivatives[user, low_index, 0] -= row_weight * sign * inverse_std * low_ratio
            derivatives[user, low_index, 1] += weighted_precision * low_ratio * (low_ratio - low)
