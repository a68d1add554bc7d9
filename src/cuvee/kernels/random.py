"""Counter-based random numbers: each is a function of a seed and an index, and so independent of thread order."""

from statistics import NormalDist
from typing import Any

import numpy as np

from cuvee.arrays import Floats
from cuvee.kernels.jit import inline, kernel

_QUANTILE_BITS = 12
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 2**_QUANTILE_BITS) for k in range(2**_QUANTILE_BITS)])
_QUANTILES = (_QUANTILES / _QUANTILES.std()).astype(np.float32)


@inline
def bits(seed: int, index: int) -> Any:
    """Return 64 bits of the SplitMix64 generator."""
    state = np.uint64(seed) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@inline
def uniform(seed: int, index: int) -> float:
    """Return a uniform number strictly between 0 and 1."""
    return (np.int64(bits(seed, index) >> np.uint64(12)) + 0.5) * 2.0**-52


@inline
def normal(seed: int, index: int) -> float:
    """Return one of 4,096 equally likely quantiles of the standard normal distribution.

    A table lookup is much faster than an exact draw, and the discretization averages out in sums.
    """
    return _QUANTILES[bits(seed, index) >> np.uint64(64 - _QUANTILE_BITS)]


@kernel
def fill_normal(seed: int, out: Floats) -> None:
    """Fill `out` with standard normal numbers."""
    for index in range(len(out)):
        out[index] = normal(seed, index)
