"""Feature tables as matrices for the competing libraries. This module must also import on Python 3.11."""

import numpy as np
import polars as pl
from scipy import sparse

_BIN_COUNT, _MIN_VALUE_COUNT = 20, 5


def align_features(table: pl.DataFrame | None, ids: pl.Series) -> list[pl.Series]:
    """Return the feature columns of `table`, with a row for each of `ids`."""
    if table is None:
        return []
    return ids.to_frame().join(table, on=ids.name, how="left", maintain_order="left").drop(ids.name).get_columns()


def build_unit_rows(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_matrix:
    """Return the indicator matrix of the entries (`rows`, `columns`), with each nonempty row scaled to unit length."""
    return sparse.csr_matrix((np.bincount(rows)[rows] ** -0.5, (rows, columns)), shape=shape)


def encode_indicators(column: pl.Series) -> sparse.csr_matrix:
    """Return a matrix column for each category, list element or quantile bin that at least five rows have."""
    if column.dtype.is_numeric() or column.dtype.is_temporal():
        column = column.rank("min") * _BIN_COUNT // len(column)
    entries = column.rename("value").to_frame().with_row_index()
    if column.dtype == pl.List:
        entries = entries.explode("value", empty_as_null=False)
    entries = entries.drop_nulls().filter(pl.len().over("value") >= _MIN_VALUE_COUNT)
    values, codes = np.unique(entries["value"].to_numpy(), return_inverse=True)
    return build_unit_rows(entries["index"].to_numpy(), codes, (len(column), len(values)))


def encode_feature_blocks(table: pl.DataFrame | None, ids: pl.Series) -> list[sparse.csr_matrix]:
    """Return the indicator matrix of each feature column that has a frequent value, with a row for each of `ids`."""
    blocks = map(encode_indicators, align_features(table, ids))
    return [block for block in blocks if block.shape[1]]
