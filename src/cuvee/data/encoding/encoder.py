"""The encoding of a table as `Features`."""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cuvee.arrays import as_codes, as_longs
from cuvee.data.column_names import find_column
from cuvee.data.dataset import Features
from cuvee.data.encoding.numeric import MAX_VALUE_KNOTS, YEAR_IN_TITLE_PATTERN, Numeric, find_stored_separator
from cuvee.data.encoding.tokens import Tokens
from cuvee.data.encoding.type_inference import (
    FeatureType,
    find_separator,
    has_integer_values,
    has_repeated_values,
    infer_type,
)
from cuvee.data.encoding.vectors import DenseVectors, SparseVectors, is_sparse
from cuvee.data.parsing.numbers import InvalidValueError
from cuvee.data.parsing.options import DecimalSeparator, ParseOptions
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.stored import stored

type ColumnEncoder = Numeric | Tokens | DenseVectors | SparseVectors

FEATURE_TYPES: tuple[FeatureType, ...] = get_args(FeatureType.__value__)
_MAX_LISTED_NAMES = 30


@stored("cuvee.encoder")
class Encoder:
    """A group of features for each informative column. In a group, a row's norm is about 1, or 0 if it is missing."""

    column_encoders: tuple[ColumnEncoder, ...]
    """The encoder of each group."""
    unused: tuple[str, ...] = ()
    """The columns that are ignored, constant, or different in every row."""

    @staticmethod
    def fit(
        table: pl.DataFrame,
        types: Mapping[str, str] | None = None,
        parse_options: ParseOptions | None = None,
        *,
        integer_categories: bool = False,
    ) -> Encoder:
        """Fit an encoder to the columns of a table.

        Parameters
        ----------
        table
            The feature columns.
        types
            The feature type of columns, by name, where it must not be inferred.
        parse_options
            How to parse numbers and dates that have two readings.
        integer_categories
            Whether a column of integers that repeat gets categorical features as well as numeric ones.

        Returns
        -------
        Encoder

        Raises
        ------
        DataError
            If a value is not of its column's type.
        SettingError
            If `types` has an unknown type.
        """
        options = parse_options or ParseOptions()
        declared_types = {
            find_column(table.columns, name): check_feature_type(name, kind) for name, kind in (types or {}).items()
        }
        column_encoders: list[ColumnEncoder] = []
        for column in table:
            kind = declared_types.get(column.name) or infer_type(column, options)
            try:
                column_encoders += filter(None, _fit_column(column, kind, options))
            except InvalidValueError as error:
                option = format_option("types", {column.name: "categorical"})
                advice = f"{error.problem} If the column is not of type {kind}, give its type, such as {option}."
                raise InvalidValueError(column, error.row, advice) from None
            is_inferred_numeric = kind == "numeric" and column.name not in declared_types
            if integer_categories and is_inferred_numeric and _has_integer_categories(column):
                column_encoders += filter(None, [Tokens.fit(column, "categorical", "")])
        used = {encoder.column for encoder in column_encoders}
        return Encoder(
            column_encoders=tuple(column_encoders), unused=tuple(name for name in table.columns if name not in used)
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that have features."""
        return tuple(dict.fromkeys(encoder.column for encoder in self.column_encoders))

    @property
    def decimal(self) -> DecimalSeparator | None:
        """The decimal separator of the numeric columns in training, if they showed one."""
        return find_stored_separator(
            encoder.parse_options for encoder in self.column_encoders if isinstance(encoder, Numeric)
        )

    def encode(self, table: pl.DataFrame, row_count: int | None = None) -> Features:
        """Encode the rows of a table.

        Parameters
        ----------
        table
            The feature columns. A column that is absent counts as missing.
        row_count
            The number of rows, if `table` can be without columns.

        Returns
        -------
        Features
            An empty row 0, for `UNKNOWN`, followed by a row for each row of `table`.
        """
        from scipy.sparse import csr_array, hstack

        row_count = len(table) if row_count is None else row_count
        blocks = [
            encoder.encode(table[name])
            if (name := find_column(table.columns, encoder.column))
            else csr_array((row_count, encoder.feature_count), dtype=np.float32)
            for encoder in self.column_encoders
        ] or [csr_array((row_count, 0))]
        rows = Sparse.from_scipy(blocks[0] if len(blocks) == 1 else hstack(blocks, format="csr"))
        indptr = as_longs(np.append(0, rows.indptr))
        feature_counts = [encoder.feature_count for encoder in self.column_encoders]
        return Features(
            matrix=Sparse(indptr=indptr, indices=rows.indices, values=rows.values, column_count=rows.column_count),
            groups=as_codes(np.repeat(np.arange(len(feature_counts)), feature_counts or 0)),
            names=self._get_group_names(),
        )

    def encode_rows(self, column: pl.Series, rows: NDArray[np.integer]) -> Features:
        """Return the features of `column[rows]`. An error names the row in the whole `column`."""
        try:
            return self.encode(column.gather(rows).to_frame())
        except InvalidValueError as error:
            raise InvalidValueError(column, int(rows[error.row]), error.problem) from None

    def _get_group_names(self) -> tuple[str, ...]:
        numeric_columns = {encoder.column for encoder in self.column_encoders if encoder.kind == "numeric"}

        def get_suffix(encoder: ColumnEncoder) -> str:
            is_second_group = encoder.kind == "year" or (
                encoder.kind == "categorical" and encoder.column in numeric_columns
            )
            return f" ({encoder.kind})" if is_second_group else ""

        return tuple(encoder.column + get_suffix(encoder) for encoder in self.column_encoders)

    def __str__(self) -> str:
        def format_group(encoder: ColumnEncoder) -> str:
            count_suffix = "" if isinstance(encoder, Numeric) else f", {encoder.feature_count:,}"
            return f"{encoder.column} ({encoder.kind}{count_suffix})"

        groups = [format_group(encoder) for encoder in self.column_encoders]
        unused = f"; not used: {_join_names(self.unused)}" if self.unused else ""
        return (_join_names(groups) or "no features") + unused


def check_feature_type(name: str, kind: str) -> FeatureType:
    """Return `kind`, the declared type of column `name`. Raise SettingError if there is no such type."""
    if kind not in FEATURE_TYPES:
        raise SettingError(f"The type of column {name!r} must be one of {', '.join(FEATURE_TYPES)}, got {kind!r}.")
    return kind


def _fit_column(column: pl.Series, kind: FeatureType, options: ParseOptions) -> list[ColumnEncoder | None]:
    match kind:
        case "ignore":
            return []
        case "numeric" | "date":
            return [Numeric.fit(column, kind, options)]
        case "vector":
            return [SparseVectors.fit(column) if is_sparse(column) else DenseVectors.fit(column)]
        case "list":
            return [Tokens.fit(column, kind, find_separator(column) or _find_any_separator(column))]
    is_text = kind == "text" and column.dtype == pl.String
    has_years = is_text and column.str.contains(YEAR_IN_TITLE_PATTERN).sum() > len(column) / 2
    return [Tokens.fit(column, kind, ""), Numeric.fit(column, "year", options) if has_years else None]


def _has_integer_categories(column: pl.Series) -> bool:
    """Return whether `column` has integers that repeat, and too many for `Numeric` to give each one a knot."""
    values = column.drop_nulls()
    if values.dtype.is_float():
        values = values.drop_nans()
    distinct_count = values.n_unique()
    is_repeating = distinct_count > MAX_VALUE_KNOTS and has_repeated_values(distinct_count, len(values))
    return is_repeating and has_integer_values(values)


def _find_any_separator(column: pl.Series) -> str:
    """Return a separator for a column that is declared as a list, although its elements seldom recur."""
    separators = "|;, " if column.dtype == pl.String else ""
    return next((separator for separator in separators if column.str.contains(separator, literal=True).any()), "|")


def _join_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
