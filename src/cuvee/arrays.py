"""The array types of the whole package. Kernels receive only these, so each is compiled once."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Codes = NDArray[np.int32]
type Longs = NDArray[np.int64]
type Mask = NDArray[np.bool_]

LANES = 8
"""The number of floats in a SIMD register. The length of a row that a SIMD kernel reads is a multiple of it."""
_CACHE_LINE_SIZE = 64
_DROPPED_BITS = 13


def _as_kernel_array(values: ArrayLike, dtype: type[np.generic]) -> NDArray[Any]:
    """Return a contiguous, aligned and writable array. `np.require` is too slow for a single-user query."""
    array = np.asarray(values, dtype, order="C")
    return array if array.flags.behaved else array.copy()


def as_floats(values: ArrayLike) -> Floats:
    """Return `values` as a float32 array that a kernel accepts, copying only if necessary."""
    return _as_kernel_array(values, np.float32)


def as_doubles(values: ArrayLike) -> Doubles:
    """Return `values` as a float64 array that a kernel accepts, copying only if necessary."""
    return _as_kernel_array(values, np.float64)


def as_codes(values: ArrayLike) -> Codes:
    """Return `values` as an int32 array that a kernel accepts, copying only if necessary."""
    return _as_kernel_array(values, np.int32)


def as_longs(values: ArrayLike) -> Longs:
    """Return `values` as an int64 array that a kernel accepts, copying only if necessary."""
    return _as_kernel_array(values, np.int64)


def sort_unique[Scalar: np.integer](values: NDArray[Scalar]) -> NDArray[Scalar]:
    """Return the sorted distinct `values`. `np.unique` hashes, which is many times slower if most are distinct."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def round_mantissas(values: Floats) -> Floats:
    """Return finite `values` with the 11 significant bits of float16, so that a model file compresses them well."""
    return ((values.view(np.uint32) + (1 << (_DROPPED_BITS - 1))) >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32)


def concatenate_ranges(starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> Longs:
    """Return the `lengths[i]` consecutive integers from each of `starts`, concatenated."""
    return as_longs(np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths))


def round_up_to_lanes(length: int) -> int:
    """Return the smallest multiple of `LANES` that is at least `length`."""
    return -(-length // LANES) * LANES


def allocate_aligned_bytes(byte_count: int) -> NDArray[np.uint8]:
    """Return `byte_count` zero bytes that start at a cache line, so that no SIMD load spans two cache lines."""
    buffer = np.zeros(byte_count + _CACHE_LINE_SIZE, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_SIZE
    return buffer[offset : offset + byte_count]


def allocate_aligned(*shape: int) -> Floats:
    """Return a float32 array of zeros that starts at a cache line."""
    return allocate_aligned_bytes(4 * math.prod(map(int, shape))).view(np.float32).reshape(shape)


def pad_columns(matrix: NDArray[np.floating]) -> Floats:
    """Return an aligned copy of `matrix`, padded with zeros to a multiple of `LANES` columns."""
    padded = allocate_aligned(len(matrix), round_up_to_lanes(matrix.shape[1]))
    padded[:, : matrix.shape[1]] = matrix
    return padded


def sigmoid(log_odds: Floats, max_log_odds: float = 12) -> Floats:
    """Return the probabilities for `log_odds` clipped to ±`max_log_odds`. By default none is exactly 0 or 1."""
    return as_floats(1 / (1 + np.exp(-np.minimum(np.maximum(log_odds, -max_log_odds), max_log_odds))))
