"""Features from vectors: dense ones such as embeddings, and the rows of sparse matrices."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import polars as pl

from cuvee.arrays import Doubles, Longs, Mask, as_codes, as_floats
from cuvee.data.encoding.tokens import as_lists, flatten_lists, is_nested
from cuvee.data.parsing.numbers import InvalidValueError, reject_values
from cuvee.data.vocabulary import Vocabulary
from cuvee.stored import require, stored

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def is_sparse(column: pl.Series) -> bool:
    """Return whether the cells of `column` are lists of (index, value)."""
    inner = column.dtype.inner if isinstance(column.dtype, pl.List) else None
    return isinstance(inner, pl.Struct) and [field.name for field in inner.fields] == ["index", "value"]


@stored("cuvee.dense_vector_encoder")
class DenseVectors:
    """Centered vectors, divided by one `scale` that makes their mean squared norm 1 and preserves angles."""

    column: str
    mean: Doubles
    scale: float
    kind: Literal["vector"] = "vector"

    @staticmethod
    def fit(column: pl.Series) -> DenseVectors | None:
        """Return an encoder of `column`, or None if it is constant."""
        vectors, _ = _parse_dense_vectors(column, None)
        is_known = ~np.isnan(vectors)
        if not (np.fmax.reduce(vectors, initial=-np.inf) > np.fmin.reduce(vectors, initial=np.inf)).any():
            return None
        mean = vectors.sum(axis=0, where=is_known) / np.maximum(is_known.sum(axis=0), 1)
        scale = np.sqrt(np.sum((vectors - mean) ** 2, where=is_known) / len(vectors))
        return DenseVectors(column=column.name, mean=mean, scale=float(scale))

    @property
    def feature_count(self) -> int:
        """The number of feature columns."""
        return len(self.mean)

    def encode(self, column: pl.Series) -> csr_array:
        """Return a row of features for each cell of `column`."""
        from scipy.sparse import csr_array

        vectors, is_present = _parse_dense_vectors(column, self.feature_count)
        entries = np.nan_to_num(as_floats((vectors - self.mean) / self.scale), copy=False)
        columns = np.tile(np.arange(self.feature_count, dtype=np.int32), len(entries))
        indptr = as_codes(np.append(0, np.cumsum(is_present)) * self.feature_count)
        return csr_array((entries.ravel(), columns, indptr), shape=(len(column), self.feature_count))

    def check(self) -> None:
        require(
            self.mean.ndim == 1 and np.isfinite(self.mean).all() and self.scale > 0,
            "DenseVectors must have a finite mean and a positive scale",
        )


@stored("cuvee.sparse_vector_encoder")
class SparseVectors:
    """A feature for each index in use, divided by its maximum magnitude and scaled to a mean squared norm of 1."""

    column: str
    indices: Vocabulary
    scales: Doubles
    kind: Literal["vector"] = "vector"

    @staticmethod
    def fit(column: pl.Series) -> SparseVectors | None:
        """Return an encoder of `column`, or None if it has no nonzero entry."""
        raw_indices, values, indptr = _parse_sparse_vectors(column)
        if not values.any():
            return None
        indices, codes = Vocabulary().extend_and_encode(raw_indices)
        max_magnitudes = np.zeros(indices.size)
        np.maximum.at(max_magnitudes, codes, np.abs(values))
        scales = np.divide(1, max_magnitudes, out=np.zeros_like(max_magnitudes), where=max_magnitudes > 0)
        scales /= np.sqrt(np.sum((values * scales[codes]) ** 2) / np.count_nonzero(np.diff(indptr)))
        return SparseVectors(column=column.name, indices=indices, scales=scales[1:])

    @property
    def feature_count(self) -> int:
        """The number of feature columns."""
        return len(self.scales)

    def encode(self, column: pl.Series) -> csr_array:
        """Return a row of features for each cell of `column`."""
        from scipy.sparse import csr_array

        raw_indices, values, indptr = _parse_sparse_vectors(column)
        codes = self.indices.encode(raw_indices)
        columns = np.maximum(codes - 1, 0)
        entries = as_floats(values * self.scales[columns] * (codes > 0))
        matrix = csr_array((entries, columns, as_codes(indptr)), shape=(len(column), self.feature_count))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def check(self) -> None:
        require(
            self.scales.shape == (self.indices.size - 1,) and self.feature_count,
            "SparseVectors.scales must have one entry for each index",
        )


def _parse_elements(column: pl.Series, elements: pl.Series, indptr: Longs) -> Doubles:
    numbers = None if elements.dtype.is_nested() else elements.cast(pl.Float64, strict=False)
    is_invalid = elements.is_not_null()
    if numbers is not None:
        is_invalid &= numbers.is_null() | numbers.is_infinite()
    if is_invalid.any():
        row = int(np.searchsorted(indptr, is_invalid.arg_true()[0], side="right")) - 1
        raise InvalidValueError(column, row, "is not a vector of finite numbers.")
    return np.full(len(elements), np.nan) if numbers is None else numbers.to_numpy()


def _parse_dense_vectors(column: pl.Series, feature_count: int | None) -> tuple[Doubles, Mask]:
    """Return the vectors of the rows that have one, and a mask of those rows. `feature_count` None infers it."""
    lists = as_lists(column, "") if is_nested(column) else column.cast(pl.String).str.extract_all(r"[^\s,;|\[\]{}()]+")
    elements, indptr = flatten_lists(lists)
    lengths = np.diff(indptr)
    feature_count = feature_count or int(np.bincount(lengths[lengths > 0], minlength=2)[1:].argmax()) + 1
    reject_values(
        column,
        (lengths > 0) & (lengths != feature_count),
        f"is not a vector of {feature_count} numbers like the others.",
    )
    return _parse_elements(column, elements, indptr).reshape(-1, feature_count), lengths > 0


def _parse_sparse_vectors(column: pl.Series) -> tuple[pl.Series, Doubles, Longs]:
    """Return the indices, the values and the row offsets of a column of sparse vectors."""
    if not is_sparse(column):
        reject_values(column, column.is_not_null(), "is not a sparse vector, as this column held in training.")
        return pl.Series(dtype=pl.Int64), np.zeros(0), np.zeros(len(column) + 1, np.int64)
    entries, indptr = flatten_lists(column)
    return (
        entries.struct.field("index"),
        np.nan_to_num(_parse_elements(column, entries.struct.field("value"), indptr)),
        indptr,
    )
