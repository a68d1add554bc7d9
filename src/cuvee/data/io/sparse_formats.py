"""Sparse matrices: SciPy objects, `.npz` files, Matrix Market files and svmlight files."""

import io
import re
from typing import Any

import numpy as np
import polars as pl

from cuvee.data.io.list_columns import convert_sparse_rows, split_into_lists
from cuvee.data.io.table import Table
from cuvee.data.limits import check_row_count
from cuvee.errors import DataError

MATRIX_MARKET_START = re.compile(rb"\s*%%MatrixMarket", re.IGNORECASE)
SVMLIGHT_START = re.compile(
    rb"(?:#.*\n)*+(?P<shape>\d+ \d+ \d+[ \r]*\n)?"  # Comments, and the shape line of multi-label collections.
    rb"(?:[-+\d.,]*+[ \t\r]*+\n){0,50}"  # Rows without features.
    rb"(?:[-+]?\d++(?:\.\d*+)?(?:e[-+]?\d++)?|\d++(?:,\d++)++)?"
    rb"(?:[ \t]++qid:\d+)?(?:[ \t]++\d++:[-+\d.eE]++)++[ \t]*+(?:#|\r?\n|$)"
)
_BYTES_PER_FEATURE_ROW = 40


def read_sparse_matrix(matrix: Any, name: str, as_features: bool, index_base: int = 0) -> Table:
    """Return a row for each nonzero of `matrix` or, with `as_features`, for each row. IDs start at `index_base`."""
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise DataError(f"{name} must be a two-dimensional matrix of real numbers.")
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    if not as_features:
        ids = {"user": entries.row.astype(np.int64) + index_base, "item": entries.col.astype(np.int64) + index_base}
        return Table(pl.DataFrame(ids if np.all(entries.data == 1) else ids | {"value": entries.data}), name)
    from scipy.sparse import coo_array

    if index_base:  # A Matrix Market header can claim any row count, so only the nonempty rows are kept.
        row_ids, row_indices = np.unique(entries.row, return_inverse=True)
    else:
        check_row_count(entries.shape[0], _BYTES_PER_FEATURE_ROW, name)
        row_ids, row_indices = np.arange(entries.shape[0]), entries.row
    features = coo_array((entries.data, (row_indices, entries.col)), shape=(len(row_ids), entries.shape[1]))
    columns = {"id": row_ids.astype(np.int64) + index_base, "features": convert_sparse_rows(features)}
    return Table(pl.DataFrame(columns), name)


def read_npz(content: bytes, name: str, as_features: bool) -> Table:
    """Parse a file that `scipy.sparse.save_npz` wrote."""
    from scipy.sparse import load_npz

    matrix = load_npz(io.BytesIO(content))
    if hasattr(matrix, "check_format"):  # SciPy's compiled code does not check the indices.
        matrix.check_format()
    return read_sparse_matrix(matrix, name, as_features)


def read_matrix_market(text: bytes, name: str, as_features: bool) -> Table:
    """Parse a Matrix Market file. The IDs are its row and column numbers, which start at 1."""
    from scipy.io import mminfo, mmread
    from scipy.sparse import coo_array

    text = text.lstrip() + b"\n"
    if (entry_count := mminfo(io.BytesIO(text))[2]) > len(text):
        raise DataError(f"{name} is truncated: its header declares {entry_count:,} entries.")
    return read_sparse_matrix(coo_array(mmread(io.BytesIO(text), spmatrix=False)), name, as_features, index_base=1)


def read_svmlight(text: bytes, name: str) -> Table:
    """Return the columns `label` (`labels` if a row has several or none), `qid` if present, and `features`."""
    from sklearn.datasets import load_svmlight_file

    if (match := SVMLIGHT_START.match(text)) and match["shape"]:
        text = text[match.end("shape") :]
    matrix, row_labels, query_ids = load_svmlight_file(
        io.BytesIO(text), multilabel=True, zero_based=True, query_id=True
    )
    labels = pl.Series([label for row in row_labels for label in row], dtype=pl.Float64)
    if ((labels == labels.floor()) & (labels.abs() <= 2**53)).all():
        labels = labels.cast(pl.Int64)
    label_counts = np.array([len(row) for row in row_labels])
    columns = {"label": labels} if np.all(label_counts == 1) else {"labels": split_into_lists(labels, label_counts)}
    if len(query_ids) not in (0, len(row_labels)):
        raise DataError(f"In {name}, only some lines have a qid. Give one on every line or on none.")
    if len(query_ids):
        columns["qid"] = pl.Series(query_ids)
    return Table(pl.DataFrame(columns | {"features": convert_sparse_rows(matrix)}), name)
