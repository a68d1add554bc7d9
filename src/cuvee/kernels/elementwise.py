"""Elementary functions without calls or branches, so that a loop over them is vectorized."""

from typing import Any

import numpy as np

from cuvee.kernels.jit import inline

_SQRT_HALF_BITS = 0x3F3504F3
_MANTISSA_BITS = 23
_ONE = np.float32(1)
_MAX_SERIES_ARGUMENT, _MAX_ARGUMENT = np.float32(0.1), np.float32(1e18)


@inline
def _log(value: Any) -> Any:
    """Return the logarithm of a positive float32, as e ln 2 + 2 atanh((m − 1) / (m + 1)) for a mantissa m near 1."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
    mantissa = np.int32(bits - (exponent << _MANTISSA_BITS)).view(np.float32)
    ratio = (mantissa - _ONE) / (mantissa + _ONE)
    square = ratio * ratio
    series = np.float32(2) + square * (np.float32(2 / 3) + square * (np.float32(2 / 5) + square * np.float32(2 / 7)))
    return np.float32(exponent) * np.float32(np.log(2)) + ratio * series


@inline
def arcsinh(value: Any) -> Any:
    """Return asinh of a float32 with a relative error below 2e-6. It is constant beyond ±1e18."""
    magnitude = _MAX_ARGUMENT if abs(value) > _MAX_ARGUMENT else abs(value)
    square = magnitude * magnitude
    large = np.copysign(_log(magnitude + np.sqrt(square + _ONE)), value)
    small = value * (_ONE + square * (np.float32(-1 / 6) + square * np.float32(3 / 40)))
    return large if magnitude >= _MAX_SERIES_ARGUMENT else small
