"""Array invariants that stored classes verify in `check()`, since kernels do not check bounds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def are_indices_in_range(indices: NDArray[Any], size: int) -> bool:
    """Return whether every element of `indices` can index an array of length `size`."""
    return indices.size == 0 or bool(indices.min() >= 0 and indices.max() < size)


def are_parallel_vectors(*arrays: NDArray[Any]) -> bool:
    """Return whether all `arrays` are one-dimensional and have the same length."""
    return all(array.shape == (arrays[0].size,) for array in arrays)


def is_valid_indptr(indptr: NDArray[Any], entry_count: int) -> bool:
    """Return whether `indptr` is one-dimensional, non-decreasing, starts at 0 and ends at `entry_count`."""
    has_valid_ends = indptr.ndim == 1 and len(indptr) > 0 and indptr[0] == 0 and indptr[-1] == entry_count
    return bool(has_valid_ends and np.all(indptr[1:] >= indptr[:-1]))
