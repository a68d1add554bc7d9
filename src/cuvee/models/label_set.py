"""The labels of one table, and how its columns list them."""

from typing import TYPE_CHECKING, Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Longs, as_codes
from cuvee.data.column_names import find_column
from cuvee.data.dataset import UNKNOWN
from cuvee.data.encoding.tokens import as_lists, flatten_lists, fold_case
from cuvee.data.encoding.type_inference import find_separator
from cuvee.data.encoding.vectors import is_sparse
from cuvee.data.io import Table
from cuvee.data.parsing.numbers import is_string_column
from cuvee.data.sparse import expand_indptr
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError
from cuvee.predictors.multilabel.label_matrix import NO_SET, LabelMatrix, build_indicator
from cuvee.stored import stored
from cuvee.utils.progress import log_info

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@stored("cuvee.label_set")
class LabelSet:
    """A vocabulary of labels, with the columns that list the present, the unknown and the absent ones."""

    name: str
    column: str
    unknown_column: str | None
    absent_column: str | None
    separator: str
    labels: Vocabulary

    @classmethod
    def from_table(cls, name: str, table: Table, column: str, unknown: str | None, absent: str | None) -> Self:
        """Return the set of the labels in `column`. The table need not have the columns `unknown` and `absent`."""
        column = table.require_column(column, "the labels")
        separator = find_separator(table[column]) or "|"
        labels = Vocabulary.from_ids(_select_canonical_forms(_flatten_labels(table[column], separator)[0]))
        if labels.size == 1:
            raise DataError(f"Column {column!r} of {table.name} holds no labels.")
        return cls(
            name=name,
            column=column,
            unknown_column=unknown and find_column(table.columns, unknown),
            absent_column=absent and find_column(table.columns, absent),
            separator=separator,
            labels=labels,
        )

    @property
    def columns(self) -> list[str]:
        return [column for column in (self.column, self.unknown_column, self.absent_column) if column]

    @property
    def label_count(self) -> int:
        return self.labels.size - 1

    def decode_labels(self, indices: Codes | Longs) -> pl.Series:
        """Return the labels with these indices, which count from 0."""
        return self.labels.decode(as_codes(indices + 1)).rename("label")

    def read_matrix(self, table: Table) -> LabelMatrix:
        """Return the state of each label in each row of `table`. A label that is listed as present is present."""
        present = self._read_indicator(table, table.require_column(self.column, "the labels"))
        unknown_column, absent_column = (
            column and find_column(table.columns, column) for column in (self.unknown_column, self.absent_column)
        )
        exceptions = self._read_indicator(table, unknown_column)
        if absent_column:
            exceptions = self._read_indicator(table, absent_column) > exceptions
        complete_sets = np.full(table.row_count, NO_SET if absent_column else 0, np.int32)
        exceptions = (exceptions > present).astype(np.float32)
        return LabelMatrix(present, exceptions, complete_sets, np.array([0, self.label_count]))

    def _read_indicator(self, table: Table, column: str | None) -> csr_array:
        shape = table.row_count, self.label_count
        if not column:
            return build_indicator([], [], shape)
        labels, indptr = _flatten_labels(table[column], self.separator)
        codes = self._encode_labels(labels, column)
        return build_indicator(expand_indptr(indptr)[codes != UNKNOWN], codes[codes != UNKNOWN] - 1, shape)

    def _encode_labels(self, labels: pl.Series, column: str) -> Codes:
        """Return the code of each label, ignoring letter case."""
        folded_vocabulary, folded_codes = Vocabulary().extend_and_encode(fold_case(labels))
        all_codes = np.arange(self.labels.size, dtype=np.int32)
        code_by_folded_code = np.zeros(folded_vocabulary.size, np.int32)
        code_by_folded_code[folded_vocabulary.encode(fold_case(self.labels.decode(all_codes)))] = all_codes
        code_by_folded_code[UNKNOWN] = UNKNOWN
        codes: Codes = code_by_folded_code[folded_codes]
        if len(unseen := labels.filter((codes == UNKNOWN) & (folded_codes != UNKNOWN))):
            counts = f"{len(unseen):,} of {np.count_nonzero(folded_codes):,}"
            log_info(
                f"Labels in column {column!r} that are not in the model are ignored: {counts}, such as {unseen[0]!r}."
            )
        return codes


def _select_canonical_forms(labels: pl.Series) -> pl.Series:
    """Return the most frequent form of each label, among forms that differ only in letter case."""
    if not is_string_column(labels):
        return labels
    counts = labels.cast(pl.String).str.strip_chars().str.normalize("NFC").rename("label").value_counts()
    by_frequency = counts.sort("count", "label", descending=[True, False])["label"]
    return by_frequency.filter(fold_case(by_frequency).is_first_distinct())


def _flatten_labels(column: pl.Series, separator: str) -> tuple[pl.Series, Longs]:
    """Return the labels of all rows, and their indptr. The labels of a sparse matrix are its column indices."""
    if is_sparse(column):
        column = column.list.eval(pl.element().filter(pl.element().struct.field("value") != 0).struct.field("index"))
    elif column.dtype.is_numeric():
        return column, np.arange(len(column) + 1)
    return flatten_lists(as_lists(column, separator))
