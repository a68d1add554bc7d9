"""Explicit feature maps of kernels, which let a linear method learn functions in their spaces."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from cuvee.arrays import Codes, Floats, Mask, as_codes, as_floats
from cuvee.data.column_names import find_column
from cuvee.data.dataset import Features
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.storage.invariants import are_indices_in_range
from cuvee.stored import require, stored
from cuvee.utils.formatting import format_names
from cuvee.utils.memory import check_available_memory
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.validation import check_integer, check_range

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_LANDMARKS = 10_000
_MIN_DENSE_FRACTION = 0.04
"""A column that is nonzero in a larger fraction of the rows is multiplied faster as a dense one."""
_BATCH_SIZE = 512


@stored("cuvee.linear_kernel")
class LinearKernel:
    """The kernel k(a, b) = ⟨a, b⟩.

    Parameters
    ----------
    columns
        The columns whose features the kernel compares. The default is all columns.
    """

    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", (self.columns,) if isinstance(self.columns, str) else tuple(self.columns))


@stored("cuvee.rbf_kernel")
class RBFKernel(LinearKernel):
    """The kernel k(a, b) = exp(−|a − b|² / (width² × the mean squared distance between rows)), by Nyström's method.

    Parameters
    ----------
    columns
        The columns whose features the kernel compares. The default is all columns.
    width
        The length scale, relative to the root mean squared distance between rows.
    landmarks
        The number of sampled rows in the approximation, which is also the number of features.

    Raises
    ------
    SettingError
        If `width` or `landmarks` is out of range.
    """

    width: float = 1.0
    landmarks: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("width", self.width)
        check_integer("landmarks", self.landmarks, 1, MAX_LANDMARKS)


def parse_kernel(specification: LinearKernel | str) -> LinearKernel:
    """Return the kernel of `specification`: "linear" or "rbf", with optional columns, as in "rbf:age,income"."""
    if isinstance(specification, LinearKernel):
        return specification
    kind, _, columns = str(specification).partition(":")
    if kind not in ("linear", "rbf"):
        raise SettingError(
            f"{format_option('kernels')} must be linear or rbf, with optional columns as in rbf:age,income, "
            f"got {specification!r}."
        )
    return (RBFKernel if kind == "rbf" else LinearKernel)(columns=tuple(filter(None, columns.split(","))))


def compute_squared_norms(rows: csr_array) -> Floats:
    """Return the squared Euclidean norm of each row."""
    return as_floats(rows.power(2).sum(axis=1))


@stored("cuvee.landmarks")
class Landmarks:
    """A sample of rows, with which an RBF kernel compares all other rows."""

    rows: Sparse
    gamma: float

    @classmethod
    def fit(cls, rows: csr_array, kernel: RBFKernel, seed: int) -> Self:
        """Return `kernel.landmarks` random rows of `rows`, with the kernel's scale estimated from a larger sample."""
        order = np.random.default_rng(seed).permutation(rows.shape[0])
        sample = rows[np.sort(order[:MAX_LANDMARKS])]
        mean_squared_distance = 2 * float(compute_squared_norms(sample).mean() - np.square(sample.mean(axis=0)).sum())
        gamma = 1 / (kernel.width**2 * max(mean_squared_distance, 1e-3))
        return cls(rows=Sparse.from_scipy(rows[np.sort(order[: kernel.landmarks])]), gamma=gamma)

    def __call__(self, rows: csr_array) -> Floats:
        """Return the kernel between each row and each landmark."""
        is_dense, dense, sparse, norms = self._operands
        result = np.empty((rows.shape[0], len(self.rows)), np.float32)

        def compute_batch(batch: slice) -> None:
            batch_rows, products = rows[batch], result[batch]
            np.matmul(batch_rows[:, is_dense].toarray(), dense, out=products)
            if sparse.nnz:
                products += (batch_rows[:, ~is_dense] @ sparse).toarray()
            products -= compute_squared_norms(batch_rows)[:, None] / 2
            products -= norms / 2
            products *= 2 * self.gamma
            np.exp(np.clip(products, -30, 0, out=products), out=products)

        parallel_map(compute_batch, split_range(len(result), _BATCH_SIZE))
        return result

    def compute_inverse_gram_root(self, gram: Floats | None = None) -> Floats:
        """Return R such that ⟨k(a, landmarks) R, k(b, landmarks) R⟩ ≈ k(a, b). `gram` is k(landmarks, landmarks)."""
        return compute_inverse_root(self(self.rows.scipy) if gram is None else gram, 1e-4 + 2e-6 * len(self.rows))

    @cached_property
    def _operands(self) -> tuple[Mask, Floats, csr_array, Floats]:
        """The mask of dense columns, the transposed dense and sparse columns, and the squared norms."""
        rows = self.rows.scipy
        is_dense = np.bincount(self.rows.indices, minlength=self.rows.column_count) > _MIN_DENSE_FRACTION * len(
            self.rows
        )
        return is_dense, rows[:, is_dense].toarray().T, rows[:, ~is_dense].T.tocsr(), compute_squared_norms(rows)


def compute_inverse_root(matrix: Floats, regularization: float) -> Floats:
    """Return the upper triangular R with R Rᵀ = (matrix + regularization × I)⁻¹."""
    from scipy.linalg import cholesky, lapack

    regularized = matrix.copy()
    regularized.flat[:: len(regularized) + 1] += regularization
    return lapack.strtri(cholesky(regularized.T, overwrite_a=True, check_finite=False), overwrite_c=True)[0]


@stored("cuvee.kernel_map")
class KernelMap:
    """The feature map of one kernel, with a mean squared norm of about 1."""

    name: str
    columns: Codes
    scale: float = 1.0
    landmarks: Landmarks | None = None
    root: Floats | None = None

    @classmethod
    def fit(cls, kernel: LinearKernel, features: Features, seed: int) -> Self:
        """Return the feature map of `kernel`, fitted to `features`."""
        groups = [find_column(features.names, column) for column in kernel.columns]
        if None in groups:
            unknown = kernel.columns[groups.index(None)]
            raise SettingError(f"A kernel names {unknown!r}, but the features are {format_names(features.names)}.")
        selected_groups = [group for group, name in enumerate(features.names) if name in groups or not groups]
        columns = as_codes(np.flatnonzero(np.isin(features.groups, selected_groups)))
        suffix = ":" * bool(groups) + ",".join(kernel.columns)
        if not isinstance(kernel, RBFKernel):
            return cls(name=f"linear{suffix}", columns=columns, scale=len(selected_groups) ** -0.5)
        landmarks = Landmarks.fit(features.matrix.scipy[1:, columns], kernel, seed)
        name = f"rbf{suffix}" + f" (width {kernel.width:g})" * (kernel.width != 1)
        return cls(name=name, columns=columns, landmarks=landmarks, root=landmarks.compute_inverse_gram_root())

    def __call__(self, rows: csr_array) -> csr_array:
        """Return the kernel's features of `rows`, whose row 0 is that of `UNKNOWN`."""
        if self.landmarks is None or self.root is None:
            return rows[:, self.columns] * np.float32(self.scale)
        check_available_memory(30 * rows.shape[0] * len(self.landmarks.rows), "The RBF kernel", "Reduce landmarks.")
        mapped = self.landmarks(rows[:, self.columns]) @ self.root
        mapped[:1] = 0  # the row of `UNKNOWN`
        return Sparse.from_dense(mapped).scipy

    def check(self) -> None:
        expected_shape = self.landmarks and (len(self.landmarks.rows),) * 2
        require(
            are_indices_in_range(self.columns, 2**31)
            and (None if self.root is None else self.root.shape) == expected_shape,
            "KernelMap must have valid columns and a square root matrix for its landmarks",
        )


def apply_kernel_maps(maps: Sequence[KernelMap], features: Features) -> Features:
    """Return a group of features for each of `maps`, or `features` if there are no maps."""
    from scipy.sparse import hstack

    if not maps:
        return features
    blocks = [kernel(features.matrix.scipy) for kernel in maps]
    groups = as_codes(np.repeat(np.arange(len(maps)), [block.shape[1] for block in blocks]))
    return Features(
        matrix=Sparse.from_scipy(hstack(blocks, "csr")), groups=groups, names=tuple(kernel.name for kernel in maps)
    )
