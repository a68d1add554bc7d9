"""Feature tables, which have a row for each user, item, task, query or series."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Codes, as_codes
from cuvee.data.column_names import COMMON_NAMES, INDEX_COLUMN_NAMES, find_column
from cuvee.data.dataset import UNKNOWN, Features
from cuvee.data.encoding import Encoder, infer_type
from cuvee.data.id_columns import canonicalize_ids
from cuvee.data.io import Source, Table, open_table
from cuvee.data.parsing.numbers import format_value, is_string_column
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.sparse import Sparse, build_indptr
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError
from cuvee.utils import progress
from cuvee.utils.formatting import format_names

_SUMMARY_ROW_PATTERN = r"(?i)^\s*((grand|sub)[\s-]?)?(totals?|sum|average|mean)\s*:?\s*$"
_ZERO_PADDING_PATTERN = r"^0+([0-9]+)$"
_GROUP_KEY = "\0"
_MAX_NUMPY_ROWS = 1000
"""For up to this many rows, SciPy's validation of the whole matrix would cost more than the selection."""


class FeatureTable(NamedTuple):
    """A table with one row for each ID."""

    ids: pl.Series
    table: Table
    """The other columns."""

    @staticmethod
    def read(
        source: Source, role: str, id_column: str | None, known: Vocabulary, encoder: Encoder | None = None
    ) -> FeatureTable:
        """Read the table that describes the entities named `role`, whose IDs so far are `known`.

        The IDs are in the column `id_column`, or else in one with a common name, or else in the first. Numbers
        have the decimal separator of `encoder`. A `FeatureTable` is returned unchanged.
        """
        if isinstance(source, FeatureTable):
            return source
        options = ParseOptions(decimal=encoder.decimal if encoder else None)
        table = open_table(source, as_features=True, parse_options=options).restore_header_row(known)
        if not table.columns:
            raise DataError(f"There are no columns in {table.name}, which must describe the {role}s.")
        main_names = [id_column] if id_column and not id_column.startswith("column_") else []
        named_key = find_column(table.columns, *main_names, f"{role} id", role, "id", *COMMON_NAMES.get(role, ()))
        key = named_key or table.columns[0]
        ids = _match_zero_padding(_clear_summary_ids(table.frame[key], known), known).alias(key)
        other_names = [name for name in table.columns if name != key and name not in INDEX_COLUMN_NAMES]
        rows = ids.to_frame().hstack([table.frame[name] for name in other_names])
        listed, codes = Vocabulary().extend_and_encode(rows[key])
        if table.has_header and not named_key and listed.size <= np.count_nonzero(codes):
            raise DataError(f"Cannot tell which column of {table.name} holds the {role} IDs. Name it {role!r}.")
        if listed.size <= len(rows):
            rows = _aggregate_rows(rows.filter(codes != UNKNOWN), codes[codes != UNKNOWN], key)
            progress.log_info(
                f"{table.name}: {table.row_count:,} rows describe {len(rows):,} {role}s. Rows without an ID and rows "
                "of totals are dropped. The rows of one ID are aggregated: strings into lists, numbers into their mean."
            )
            table = Table(rows, table.name, types=table.types, encoding=table.encoding)
        return FeatureTable(rows[key], replace(table, rows=rows.drop(key)))

    def check_overlap(self, known: Vocabulary, role: str) -> None:
        """Raise DataError unless the table describes at least one ID in `known`."""
        if self.ids.is_empty():
            raise DataError(f"There are no rows with an ID in {self.table.name}.")
        if not known.encode(self.ids).any():
            raise DataError(
                f"Column {self.ids.name!r} of {self.table.name} holds none of the {role}s: it has IDs such as "
                f"{format_value(self.ids.first())}, and theirs are such as "
                f"{format_value(known.decode(as_codes([1]))[0])}. Name the ID column {role!r}, and use one format."
            )

    def has_features(self, encoder: Encoder) -> bool:
        """Return whether the table has any of the columns of `encoder`."""
        return any(find_column(self.table.columns, name) for name in encoder.columns)

    def check_features(self, encoder: Encoder) -> None:
        """Raise DataError if `encoder` has columns and the table has none of them."""
        if encoder.columns and not self.has_features(encoder):
            raise DataError(
                f"None of the model's features, {format_names(encoder.columns)}, is a column of {self.table.name}."
            )

    def encode(self, encoder: Encoder) -> Features:
        """Return an empty row followed by the features of each row. A column that is absent counts as missing."""
        absent = [name for name in encoder.columns if find_column(self.table.columns, name) is None]
        if 0 < len(absent) < len(encoder.columns):
            progress.log_info(f"There is no column {format_names(absent)} in {self.table.name}.")
        with self.table.locate_errors():
            return encoder.encode(self.table.frame, row_count=len(self.ids))

    def find_rows(self, ids: pl.Series) -> Codes:
        """Return the row of each of `ids` in the result of `encode`, or 0 if the table does not list it."""
        listed = Vocabulary.from_ids(self.ids)
        return self.get_rows_by_code(listed)[listed.encode(ids)]

    def get_rows_by_code(self, vocabulary: Vocabulary) -> Codes:
        """Return `find_rows` of each ID in `vocabulary`, indexed by code."""
        rows = np.zeros(vocabulary.size, np.int32)
        rows[vocabulary.encode(self.ids)] = np.arange(1, len(self.ids) + 1)
        rows[UNKNOWN] = 0
        return rows

    def update_features(self, features: Features, encoder: Encoder, vocabulary: Vocabulary) -> Features:
        """Return `features`, which has a row for each code, with the table's values for its IDs and columns."""
        is_supplied = np.array(
            [
                find_column(self.table.columns, column_encoder.column) is not None
                for column_encoder in encoder.column_encoders
            ]
        )
        if not is_supplied.any():
            return features
        new_features = self.encode(encoder)
        if not is_supplied.all():
            old = take_feature_rows(features, as_codes(np.append(UNKNOWN, vocabulary.encode(self.ids)))).matrix
            retained = old.filter_entries(~is_supplied[features.groups[old.indices]])
            new_features = replace(new_features, matrix=Sparse.from_scipy(new_features.matrix.scipy + retained.scipy))
        return replace_feature_rows(features, new_features, self.get_rows_by_code(vocabulary))


def fit_table_encoder(
    table: Table, types: Mapping[str, str], options: ParseOptions, integer_categories: bool
) -> Encoder:
    """Return an encoder of the columns of `table`. `types` overrides the declared and the inferred types."""
    with table.locate_errors():
        return Encoder.fit(table.frame, {**table.types, **types}, options, integer_categories=integer_categories)


def gather_with_nulls(column: pl.Series, rows: Codes) -> pl.Series:
    """Return `column[rows - 1]`, with null where `rows` is 0."""
    return column.gather(pl.Series(rows - 1).replace(-1, None))


def _clear_summary_ids(ids: pl.Series, known: Vocabulary) -> pl.Series:
    """Return `ids` with null for a label such as "Total", unless it is a `known` ID."""
    if not is_string_column(ids):
        return ids
    rows = ids.cast(pl.String).str.contains(_SUMMARY_ROW_PATTERN).arg_true()
    rows = rows.filter(known.encode(ids.gather(rows)) == UNKNOWN)
    return ids.cast(pl.String).clone().scatter(rows, None) if len(rows) else ids


def _match_zero_padding(ids: pl.Series, known: Vocabulary) -> pl.Series:
    """Return `ids` in the form of the `known` IDs, if one of the two columns has lost all its leading zeros."""
    is_unknown = known.encode(ids) == UNKNOWN
    if not is_unknown.any() or not (is_string_column(ids) or len(known.zero_padded_ids)):
        return ids
    strings = canonicalize_ids(ids).cast(pl.String)
    unpadded = strings.str.replace(_ZERO_PADDING_PATTERN, "$1")
    has_padding = not unpadded.equals(strings)
    if has_padding == bool(len(known.zero_padded_ids)):
        return ids
    if has_padding:
        is_unambiguous = unpadded.n_unique() == strings.n_unique()
        return unpadded if is_unambiguous and known.encode(unpadded.filter(is_unknown)).any() else ids

    padded = known.zero_padded_ids
    keys = padded.str.replace(_ZERO_PADDING_PATTERN, "$1")
    is_usable = keys.is_unique() & pl.Series(known.encode(keys) == UNKNOWN)
    restored = strings.replace(keys.filter(is_usable), padded.filter(is_usable))
    if restored.equals(strings):
        return ids
    if len(widths := padded.str.len_bytes().unique()) > 1:
        return restored
    # IDs that have no observations get the same width, so that later observations match them.
    is_new_integer = restored.str.contains(r"^[0-9]+$") & pl.Series(known.encode(restored) == UNKNOWN)
    return restored.str.zfill(widths[0]).zip_with(is_new_integer.fill_null(False), restored)


def _aggregate_rows(rows: pl.DataFrame, codes: Codes, key: str) -> pl.DataFrame:
    """Return one row for each code, with strings that vary as lists, and numbers that vary as their mean."""
    rows = rows.select(pl.exclude(pl.Object))
    groups = rows.group_by(pl.Series(_GROUP_KEY, codes), maintain_order=True)
    is_varying = groups.agg(pl.nth(range(rows.width)).drop_nulls().n_unique() > 1)

    def aggregate_column(index: int, column: pl.Series) -> pl.Expr:
        values = pl.nth(index).drop_nulls()
        if column.name == key or not is_varying[column.name].any():
            return values.last()
        if not column.dtype.is_nested() and infer_type(column, ParseOptions()) in ("categorical", "list", "text"):
            return values.unique(maintain_order=True)
        return values.mean() if column.dtype.is_numeric() else values.last()

    return groups.agg(aggregate_column(index, column) for index, column in enumerate(rows)).drop(_GROUP_KEY)


def take_feature_rows(features: Features, rows: Codes) -> Features:
    """Return the rows `rows` of `features`, in that order."""
    matrix = features.matrix
    if len(rows) == len(matrix) and np.array_equal(rows, np.arange(len(rows))):
        return features
    if len(rows) > _MAX_NUMPY_ROWS:
        return replace(features, matrix=Sparse.from_scipy(matrix.scipy[rows]))
    lengths = matrix.indptr[rows + 1] - matrix.indptr[rows]
    indptr = build_indptr(lengths)
    entries = np.arange(indptr[-1]) + np.repeat(matrix.indptr[rows] - indptr[:-1], lengths)
    selected = replace(matrix, indptr=indptr, indices=matrix.indices[entries], values=matrix.values[entries])
    return replace(features, matrix=selected)


def pad_feature_rows(features: Features, row_count: int) -> Features:
    """Return `features` with empty rows appended, so that it has `row_count` rows."""
    indptr = np.pad(features.matrix.indptr, (0, row_count - len(features.matrix)), mode="edge")
    return replace(features, matrix=replace(features.matrix, indptr=indptr))


def append_feature_rows(features: Features, new_features: Features) -> Features:
    """Return `features` followed by the rows of `new_features` other than its empty row 0."""
    old, new = features.matrix, new_features.matrix
    matrix = Sparse(
        indptr=np.concatenate([old.indptr, new.indptr[2:] + old.indptr[-1]]),
        indices=np.concatenate([old.indices, new.indices]),
        values=np.concatenate([old.values, new.values]),
        column_count=old.column_count,
    )
    return replace(features, matrix=matrix)


def replace_feature_rows(features: Features, new_features: Features, new_rows: Codes) -> Features:
    """Return `features` with row `i` replaced by row `new_rows[i]` of `new_features` wherever that is not 0."""
    rows = np.where(new_rows > 0, new_rows - 1 + len(features.matrix), np.arange(len(new_rows)))
    return take_feature_rows(append_feature_rows(features, new_features), as_codes(rows))
