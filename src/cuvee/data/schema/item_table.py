"""The raw columns of the item table, for filters, caps and display."""

import io
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cuvee.data.column_names import COMMON_NAMES, find_column
from cuvee.data.encoding.tokens import as_lists
from cuvee.data.encoding.type_inference import find_separator
from cuvee.data.id_columns import gather_rows
from cuvee.data.io.table import translate_read_errors
from cuvee.data.parsing.numbers import is_string_column
from cuvee.data.schema.feature_tables import FeatureTable
from cuvee.data.vocabulary import Vocabulary
from cuvee.stored import require, stored

_TITLE_NAMES = tuple(
    f"{stem}{suffix}" for suffix in ("title", "name", "description") for stem in ("", *COMMON_NAMES["item"], "original")
)


@stored("cuvee.item_table")
class ItemTable:
    """Scalar and list-of-string columns with a row for each item code, compressed until they are used."""

    columns: tuple[str, ...]
    parquet: NDArray[np.uint8]
    """The rows as a Parquet file. Items that were added later without a description have no row."""

    @staticmethod
    def from_frame(frame: pl.DataFrame) -> ItemTable:
        """Return the table of `frame`, whose row index is the item code."""
        frame.rechunk().write_parquet(buffer := io.BytesIO(), statistics=False)
        return ItemTable(columns=tuple(frame.columns), parquet=np.frombuffer(buffer.getvalue(), np.uint8).copy())

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The decompressed rows."""
        with translate_read_errors("the model's item table"):
            return pl.read_parquet(self.parquet.tobytes(), columns=list(self.columns))

    def check(self) -> None:
        require(self.parquet.ndim == 1 and len(self.columns) > 0, "ItemTable must have bytes and column names")


def find_title_column(columns: Sequence[str]) -> str | None:
    """Return the one of `columns` that is named like a title, a name or a description."""
    return find_column(columns, *_TITLE_NAMES)


def list_item_columns(stored_table: ItemTable | None, fresh_table: FeatureTable | None) -> list[str]:
    """Return the names of the stored columns, followed by those of the storable columns that only `fresh_table` has."""
    names = list(stored_table.columns) if stored_table else []
    fresh_names = [column.name for column in fresh_table.table.frame if _is_storable(column)] if fresh_table else []
    return names + [name for name in fresh_names if not find_column(names, name)]


def build_item_column(
    name: str, stored_table: ItemTable | None, fresh_table: FeatureTable | None, vocabulary: Vocabulary
) -> pl.Series:
    """Return column `name` by item code, with the value in `fresh_table` for each item that it lists."""
    column = pl.Series(name, [], pl.Null)
    if stored_table and name in stored_table.columns:
        column = stored_table.frame[name].head(vocabulary.size)
    column = column.extend_constant(None, vocabulary.size - len(column))
    fresh_name = fresh_table and find_column(fresh_table.table.columns, name)
    if not (fresh_table and fresh_name and _is_storable(fresh_table.table[fresh_name])):
        return column
    fresh_column = _convert_to_storable(fresh_table.table[fresh_name].rename(name))
    fresh_rows = fresh_table.get_rows_by_code(vocabulary)
    rows = np.where(fresh_rows > 0, fresh_rows - 1 + vocabulary.size, np.arange(vocabulary.size))
    return gather_rows(_concatenate_columns(column, fresh_column), rows)


def update_item_table(
    stored_table: ItemTable | None, fresh_table: FeatureTable, vocabulary: Vocabulary
) -> ItemTable | None:
    """Return `stored_table` with the values of `fresh_table`, or the same object if they change nothing."""
    names = list_item_columns(stored_table, fresh_table)
    frame = pl.DataFrame([build_item_column(name, stored_table, fresh_table, vocabulary) for name in names])
    if not names or (stored_table and frame.equals(stored_table.frame)):
        return stored_table
    return ItemTable.from_frame(frame)


def _is_storable(column: pl.Series) -> bool:
    if isinstance(column.dtype, pl.List | pl.Array):
        return column.dtype.inner in (pl.String, pl.Categorical, pl.Enum)
    return column.dtype not in (pl.Struct, pl.Binary, pl.Object)


def _convert_to_storable(column: pl.Series) -> pl.Series:
    if not column.dtype.is_nested():
        return column.cast(pl.String) if is_string_column(column) else column
    lists = column.cast(pl.List(pl.String))
    # An item that has several rows in the table can have several titles.
    return lists.list.first() if find_title_column([column.name]) else lists


def _concatenate_columns(first: pl.Series, second: pl.Series) -> pl.Series:
    """Return both columns in one, in a type that holds the values of both."""
    columns = [first, second]
    dtypes = [column.dtype for column in columns if column.dtype != pl.Null]
    if any(dtype.is_nested() for dtype in dtypes):
        columns = [as_lists(column, find_separator(column) or "|") for column in columns]
    elif len(set(dtypes)) > 1 and not all(dtype.is_numeric() for dtype in dtypes):
        columns = [column.cast(pl.String) for column in columns]
    return pl.concat([column.to_frame() for column in columns], how="vertical_relaxed").to_series()
