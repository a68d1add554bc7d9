"""Dense linear algebra that runs on cuvee's threads."""

import numpy as np

from cuvee.arrays import Floats
from cuvee.utils.parallel import parallel_map, split_range

_MIN_RECURSIVE_SIZE = 64
_ROWS_PER_BATCH = 512


def invert_positive_definite(matrix: Floats) -> None:
    """Invert in place a positive definite matrix that is given by its lower triangle.

    Recursive halving turns the work into matrix products, which unlike LAPACK's routine can be split among threads.
    """
    if len(matrix) < _MIN_RECURSIVE_SIZE:
        matrix[:] = np.linalg.inv(np.tril(matrix) + np.tril(matrix, -1).T)
        return
    half = len(matrix) // 2
    first, cross, last = matrix[:half, :half], matrix[half:, :half], matrix[half:, half:]
    invert_positive_definite(first)
    solved = multiply_dense(cross, first)
    last -= multiply_dense(solved, cross.T)
    invert_positive_definite(last)
    np.negative(multiply_dense(last, solved), out=cross)
    first -= multiply_dense(solved.T, cross)
    matrix[:half, half:] = cross.T


def multiply_dense(left: Floats, right: Floats) -> Floats:
    """Return `left @ right`, computed in parallel batches of rows."""
    out = np.empty((len(left), right.shape[1]), np.float32)
    parallel_map(lambda rows: np.matmul(left[rows], right, out=out[rows]), split_range(len(left), _ROWS_PER_BATCH))
    return out
